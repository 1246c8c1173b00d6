#include "cli/statistics.h"

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static const double *sorted(Series series) {
    double *copy = memcpy(ALLOCATE(double, series.count), series.items, (size_t)series.count * sizeof *copy);
    qsort(copy, (size_t)series.count, sizeof *copy, compare_doubles);
    return copy;
}

Statistics statistics(Series series) {
    const double *values = sorted(series);
    int count = series.count;
    double total = 0;
    for (int i = 0; i < count; i++)
        total += values[i];
    return (Statistics){values[0], values[count - 1], total / count, (values[(count - 1) / 2] + values[count / 2]) / 2,
                        total};
}

// By trtexec's rule.
double percentile(Series series, double percent) {
    int index = series.count - 1 - (int)((1 - percent / 100) * series.count);
    return sorted(series)[index > 0 ? index : 0];
}
