// A stream of work on the GPU, and what a context's runs reuse.
#pragma once

#include "cuda/driver/gpu.h"

// One launch of one of Kiln's own kernels, as the driver takes it.
typedef struct {
    CUfunction function;
    GpuGrid grid;
    void **parameters;
    CUlaunchConfig config;
} Launch;

struct Stream {
    Device *device;
    Arena *arena;
    CUstream native;   // where work goes now
    CUstream own;      // it keeps order with the default stream, as callers of a blocking run expect
    CUstream recorder; // graphs are captured here, since the default stream cannot be
    // Marks the end of the work on the stream before, which the next work must wait for if `is_behind`.
    CUevent handover;
    bool is_behind, has_work, is_capturing;
    // The last work was a kernel that the next may overlap, as gpu_launch describes.
    bool may_overlap;
    // Counts all work other than gpu_launch's, whose nodes in a graph cannot be patched.
    int64_t n_foreign;
    // If set, gpu_launch hands its launches to this instead of issuing them.
    void (*intercept)(Stream *stream, const Launch *launch);

    Bytes weight_prefetch; // while a call is recorded or patched

    // Each is made when it is first needed.
    Table *graph_caches;            // by site
    struct GraphCache *graph_cache; // of the list in hand
    struct Timer *timer;
    struct RunCounter *run_counter;
    CUevent marks[2]; // the last, and the one before
    struct TestKernels *test_kernels;
};

// The driver's stream, for gpu_launch.
CUstream stream_for_work(Stream *stream);
// The same, for queueing something other than Kiln's own kernels.
CUstream stream_for_foreign_work(Stream *stream);
// Fails if the GPU has faulted: for when a library reports a failure without its cause.
void stream_check_fault(Stream *stream);
// Hands a launch to the driver, bypassing `intercept`.
void launch_issue(const Launch *launch);

// The int64 on the device that stream_set_run_number sets.
void *stream_run_counter(Stream *stream);

// It lasts as long as the stream.
CUevent stream_create_event(Stream *stream, unsigned flags);

typedef struct {
    CUgraph graph;
    CUgraphExec executable;
} Recorded;

// Captures the work as a graph that lasts as long as the arena. If the driver refuses, as it does when another thread
// synchronises the whole GPU meanwhile, the members are NULL, and the work can still be issued directly.
Recorded stream_record(Stream *stream, Arena *arena, Work work);
// `recorded` must have an executable.
void stream_replay(Stream *stream, Recorded recorded);

// Has each call queued. While the stream is being captured, a call follows only its predecessors.
typedef void (*CallEnqueuer)(Stream *stream, const LaunchList *list, int index);
void stream_enqueue_list(Stream *stream, const LaunchList *list, CallEnqueuer enqueue);

// ---- The DeviceOps of the same names ----

Stream *stream_create(Device *device, Arena *arena);
void stream_redirect(Stream *stream, bool own, void *native);
bool stream_is_capturing(Stream *stream);
void stream_copy(Stream *stream, void *to, const void *from, size_t size);
void stream_fill(Stream *stream, void *data, uint8_t byte, size_t size);
void stream_set_word(Stream *stream, uint32_t *word, uint32_t value);
void stream_synchronize(Stream *stream);
void stream_wait_for_previous_mark(Stream *stream);
// run_counter.c
void stream_set_run_number(Stream *stream, int64_t number);
// replay.c
void stream_launch(Stream *stream, const LaunchList *list);
// timing.c
double stream_time(Stream *stream, Work work);
double stream_time_repeated(Stream *stream, Work work, double budget_us);
// test_data.c
void stream_randomize(Stream *stream, void *data, DType dtype, int64_t count, int64_t channels, double middle,
                      double amplitude, uint64_t seed);
Difference stream_compare(Stream *stream, const void *data, const void *reference, DType dtype, int64_t count);
