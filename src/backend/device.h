// What the compiler and the runtime need from a back end. Calls fail as usual, except those that release something.
#pragma once

#include "backend/tactic.h"

// Something that queues work on a stream, and can be called again to queue the same work.
typedef struct {
    void (*enqueue)(void *argument, Stream *stream);
    void *argument;
} Work;

enum { LAUNCH_LANES = 4 };

// The calls that one must follow, where that is not simply the one before it. It is in one of several lanes.
typedef struct {
    int lane;
    int distances[LAUNCH_LANES]; // back to the call that it follows in each lane; 0 for none
} Predecessors;

// The launches of a whole run, or of a stretch between host layers, as the device replays them.
typedef struct {
    int n_calls;
    const Kernel *const *kernels;
    const KernelArgs *calls;
    Digest shape_key;     // equal when all but the arguments of the calls that may vary are equal
    Digest address_key;   // covers those: the addresses of the user's buffers, or the number of a loop's trip
    const bool *may_vary; // for each call
    bool is_passing;      // it is not worth recording
    int site;             // 0 for the start of a run, or else the same for lists from one place in a program
    const Predecessors *predecessors; // for each call, or NULL. The device may still run them one after another.
} LaunchList;

// How far one buffer's values are from another's.
typedef struct {
    double error_squares, reference_squares, largest_error, largest_reference;
    int64_t mismatches; // elements that differ at all, if not floats; else those where just one side is NaN or infinite
} Difference;

typedef struct {
    // A thread brackets its use of the device with these, which nest. The caller's own CUDA context is put back.
    void (*enter)(Device *device);
    void (*leave)(Device *device);

    void *(*allocate)(Device *device, size_t size); // aligned to 256 bytes; NULL if there is not enough
    void (*release)(Device *device, void *data);
    size_t (*free_memory)(Device *device);
    // Fails, with the cause, if the device cannot use `size` bytes at `data`, as far as can be known.
    void (*check_pointer)(Device *device, const void *data, size_t size);
    // The bytes from `data` to the end of its allocation; SIZE_MAX if that is not known. May be NULL.
    size_t (*extent)(Device *device, const void *data);

    // A stream belongs to one context, and holds what its runs reuse: library handles and recorded graphs.
    Stream *(*stream_create)(Device *device, Arena *arena);
    // Sends later work to the caller's native stream, or with `own` back to the stream's own. Later work
    // follows earlier work. Once back on its own, the stream must not touch the native one, which may be destroyed.
    void (*stream_redirect)(Stream *stream, bool own, void *native);
    bool (*stream_is_capturing)(Stream *stream);
    // The native stream, for a plugin to queue its work on now. NULL on the host.
    void *(*stream_native)(Stream *stream);
    // Between any two of host and device memory, in stream order.
    void (*copy)(Stream *stream, void *to, const void *from, size_t size);
    void (*fill)(Stream *stream, void *data, uint8_t byte, size_t size);
    void (*synchronize)(Stream *stream);
    // Queues every call, from a recorded graph where that pays.
    void (*launch)(Stream *stream, const LaunchList *list);
    // Marks the end of the work so far, and waits for the work before the last such mark. NULL on the host.
    void (*wait_for_previous_mark)(Stream *stream);
    // Queues setting a word of device memory. NULL on the host.
    void (*set_word)(Stream *stream, uint32_t *word, uint32_t value);
    // Queues setting the symbol that counts runs. A captured stream counts its replays instead. NULL on the host.
    void (*set_run_number)(Stream *stream, int64_t number);
    // Zeroed words that both the host and kernels can reach, at the same address.
    uint32_t *(*allocate_flags)(Device *device, Arena *arena, int count);

    // The device's time for the work, in microseconds, as it is queued now.
    double (*time)(Stream *stream, Work work);
    // The typical time for work that is repeated back to back without the host's overhead, spending about `budget_us`.
    double (*time_repeated)(Stream *stream, Work work, double budget_us);
    // Seeded. Floats lie in -amplitude .. amplitude, and integers in 0 .. amplitude. Floats of 16 bits or more are
    // moved by `middle`, and have their own mean for each of the `channels`, which take turns.
    void (*randomize)(Stream *stream, void *data, DType dtype, int64_t count, int64_t channels, double middle,
                      double amplitude, uint64_t seed);
    // Waits for the result.
    Difference (*compare)(Stream *stream, const void *data, const void *reference, DType dtype, int64_t count);

    // Says that up to this many threads build tactics side by side, until `arena` ends. May be NULL.
    void (*expect_builds)(Device *device, Arena *arena, int threads);
    // Rewrites that suit this back end, such as padding channels, just before fusion. May be NULL.
    void (*prepare)(Device *device, Graph *graph);
} DeviceOps;

struct Device {
    const DeviceOps *ops;
    const char *name;        // "cpu" or "cuda:0"
    const char *description; // for people
    // Names the hardware and the libraries' versions. Saved choices and code hold only where this is equal.
    const char *target;
    // The target of an absent device of this kind, whose choices and code hold here too. May be NULL.
    const char *absent_target;
    int code_version;    // of the code that it builds, if it has built any: CUDA's major version, or 0
    int loads_version;   // the newest code that it loads
    bool is_host;        // its memory is the host's, and its work is done when enqueue returns
    bool is_absent;      // it stands for a GPU that is not here: tactics can be proposed and built, but not loaded
    bool times_tactics;  // if not, the lowest estimate wins
    int64_t cache_bytes; // of the last level, if tactics are timed
    int threads;         // host threads, for compiling too
    unsigned lacking_precisions; // bit n: the hardware has no Precision n
    bool adds_gemms;             // a kernel can add one product to the sums of another
    int widest_head;             // of attention in 16-bit floats that it fuses well, if that is above 256
    bool joins_columns;          // a product's epilogue can join nearby columns of a row
    const Tactic *const *tactics;
    int n_tactics;
    // They mark a stretch of work for a profiler. NULL unless one is attached.
    int (*push_range)(const char *label);
    int (*pop_range)(void);
    const Log *log;
    struct Cache *cache; // see backend/disk_cache.h
};

// What a back end is opened with. `log` and `cache` outlive the device.
typedef struct {
    int ordinal;
    int threads;
    int absent_sm; // 75 builds for an sm_75 GPU without needing one; 0 uses a real GPU
    const Log *log;
    struct Cache *cache;
} DeviceOptions;
