// The number of the run, from which random operators draw. It lies in device memory, so that a graph can be replayed.
#include "cuda/driver/stream.h"

#include "backend/resources.h"

// Runs in a caller's graph count from here, and so never repeat the numbers of the context's own.
static const int64_t FIRST_CAPTURED_RUN = (int64_t)1 << 48;

typedef struct RunCounter {
    uint32_t *device_words;
    int64_t *captured_runs; // pinned
} RunCounter;

void *stream_run_counter(Stream *stream) {
    if (!stream->run_counter) {
        RunCounter *counter = NEW(stream->arena, RunCounter);
        counter->device_words = device_allocate(stream->arena, stream->device, sizeof(int64_t), "the run counter");
        counter->captured_runs = gpu_allocate_pinned(stream->device, stream->arena, sizeof(int64_t));
        *counter->captured_runs = FIRST_CAPTURED_RUN;
        stream->run_counter = counter;
    }
    return stream->run_counter->device_words;
}

static void count_run(void *runs) { ++*(int64_t *)runs; }

void stream_set_run_number(Stream *stream, int64_t number) {
    uint32_t *words = stream_run_counter(stream);
    if (stream->is_capturing) {
        int64_t *runs = stream->run_counter->captured_runs;
        driver_check(driver.cuLaunchHostFunc(stream_for_foreign_work(stream), count_run, runs), "count the runs");
        stream_copy(stream, words, runs, sizeof *runs);
        return;
    }
    for (int i = 0; i < 2; i++)
        stream_set_word(stream, words + i, (uint32_t)(number >> 32 * i));
}
