// Timing work with the GPU's own clock.
#include "cuda/driver/stream.h"

// A round is several repeats of the work, back to back, and the median round counts.
enum { MIN_REPEATS = 4, MAX_REPEATS = 20, MIN_ROUNDS = 3, MAX_ROUNDS = 15 };

// From here on, what a launch adds to a single run hardly shows.
static const double long_work_us = 1000;

typedef struct Timer {
    CUevent marks[MAX_ROUNDS + 1];
} Timer;

static void mark(Stream *stream, int index) {
    if (!stream->timer)
        stream->timer = NEW(stream->arena, Timer);
    CUevent *event = &stream->timer->marks[index];
    if (!*event)
        *event = stream_create_event(stream, CU_EVENT_DEFAULT);
    driver_check(driver.cuEventRecord(*event, stream_for_foreign_work(stream)), "record an event");
}

static double microseconds_after(const Stream *stream, int index) {
    float milliseconds = 0;
    driver_check(driver.cuEventElapsedTime(&milliseconds, stream->timer->marks[index], stream->timer->marks[index + 1]),
                 "read the GPU's clock");
    return milliseconds * 1e3;
}

double stream_time(Stream *stream, Work work) {
    mark(stream, 0);
    work.enqueue(work.argument, stream);
    mark(stream, 1);
    stream_synchronize(stream);
    return microseconds_after(stream, 0);
}

typedef struct {
    Work work;
    int repeats;
} Round;

static void enqueue_round(void *argument, Stream *stream) {
    const Round *round = argument;
    for (int i = 0; i < round->repeats; i++)
        round->work.enqueue(round->work.argument, stream);
}

static int clamp(double value, int low, int high) { return (int)fmin(fmax(value, low), high); }

static int compare_doubles(const void *a, const void *b) {
    const double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

double stream_time_repeated(Stream *stream, Work work, double budget_us) {
    // A first run may include loading the code, so a long one is not believed at once.
    double once_us = stream_time(stream, work);
    if (once_us > long_work_us)
        once_us = fmin(once_us, stream_time(stream, work));
    const bool is_long = once_us > long_work_us;
    if (is_long && once_us * MIN_ROUNDS > budget_us)
        return once_us;

    const double runs = budget_us / fmax(once_us, 1);
    Round round = {work, is_long ? 1 : clamp(runs / MIN_ROUNDS, MIN_REPEATS, MAX_REPEATS)};
    const int n_rounds = clamp(runs / round.repeats, 1, MAX_ROUNDS);
    Arena *scratch = arena_scratch();
    const Recorded recorded = stream_record(stream, scratch, (Work){enqueue_round, &round});
    // The round before the first mark uploads the graph, and lets the host get ahead of the GPU.
    for (int i = 0; i <= n_rounds; i++) {
        if (recorded.executable)
            stream_replay(stream, recorded);
        else
            enqueue_round(&round, stream);
        mark(stream, i);
    }
    stream_synchronize(stream);
    arena_destroy(scratch);

    double times[MAX_ROUNDS];
    for (int i = 0; i < n_rounds; i++)
        times[i] = microseconds_after(stream, i) / round.repeats;
    qsort(times, (size_t)n_rounds, sizeof *times, compare_doubles);
    return times[(n_rounds - 1) / 2];
}
