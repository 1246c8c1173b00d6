// Prints one core's peak of float32 multiply-adds, in GFLOP/s, on the widest vectors that it is compiled for.
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#else
enum { LANES = 4, CHAINS = 16 };
#endif
enum { STEPS = 1 << 20, TRIES = 40 };

typedef float Floats __attribute__((vector_size(LANES * sizeof(float))));

static volatile float opaque = 0.999F;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static double time_chains(void) {
    const Floats factor = (Floats){0} + opaque;
    Floats sums[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        sums[i] = (Floats){0} + opaque;
    const double start = seconds();
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 32
        for (int i = 0; i < CHAINS; i++)
            sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < CHAINS; i++)
        opaque += 0 * sums[i][i % LANES];
    return seconds() - start;
}

int main(void) {
    double shortest = time_chains();
    for (int i = 1; i < TRIES; i++) {
        double took = time_chains();
        shortest = took < shortest ? took : shortest;
    }
    printf("%f\n", 2.0 * LANES * CHAINS * STEPS / shortest / 1e9);
    return 0;
}
