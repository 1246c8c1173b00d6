// What the emulated GPU offers to kernels, and to the twins of the PTX headers in ptx/. Valid as C and as C++.
//
// Each GPU thread is a fiber, and only one runs at a time: it keeps running until it calls something here that waits.
// The blocks of a cluster or of a cooperative launch run together, and other blocks one after another.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { EMULATED_WARP = 32, EMULATED_WARPGROUP = 128, EMULATED_STATE_BYTES = 1024 };

typedef struct {
    unsigned x, y, z;
} EmulatedIndex;

typedef struct {
    EmulatedIndex thread, block, block_size, grid_size;
    unsigned cluster_rank, cluster_size;
    char *dynamic_shared; // aligned to 1024 bytes; it starts as NaN, and ends near a guard page
    unsigned dynamic_shared_bytes;
    // EMULATED_STATE_BYTES each, zeroed at the start, for twins to keep things in, such as copies still in flight.
    void *thread_state, *block_state;
} EmulatedThread;

// The thread that is running.
extern const EmulatedThread *emulated;

// Prints the message with the kernel, block and thread, and ends the launch as a device fault.
__attribute__((noreturn, format(printf, 1, 2))) void emulator_fail(const char *format, ...);
__attribute__((noreturn)) void emulator_misaligned(const char *file, unsigned line, const void *address,
                                                   unsigned alignment);
// Zeroed memory that lasts until the block ends.
void *emulator_allocate(unsigned long bytes);

// ---- Waiting. It is reported as a deadlock if all threads wait for long and none of them gets further. ----

// Lets the other threads run. Call it in every turn of a loop that polls; `waiting_for` goes into a deadlock's report.
void emulator_yield(const char *waiting_for);
// Says that such a loop has ended.
void emulator_progress(void);

// Waits for the lanes in `mask`, or for the whole warpgroup, to bring a record each. Then `combine` runs once, and may
// read and write all the records, which it gets by lane. Those of threads that are left out or have ended are NULL.
typedef void (*EmulatedCombine)(void *const *records);
void emulator_warp_collective(unsigned mask, void *record, EmulatedCombine combine);
void emulator_warpgroup_collective(void *record, EmulatedCombine combine);

// bar.sync, for barriers 0 to 15. With 0 `threads`, it takes all of the block that have not ended.
// Returns how many of the threads gave a nonzero `vote`.
int emulator_barrier_sync(int barrier, int threads, int vote);
// barrier.cluster.arrive and barrier.cluster.wait
void emulator_cluster_arrive(void);
void emulator_cluster_wait(void);
// griddepcontrol.wait. A block of a dependent launch that ends without it is a fault.
void emulator_pdl_wait(void);

// ---- Shared memory, static or dynamic ----

// The 32-bit address of a pointer into this block's shared memory. Its low 10 bits are the pointer's own.
unsigned emulator_shared_address(const void *pointer);
// mapa: the same place in the block of the cluster that has this rank.
unsigned emulator_peer_address(unsigned address, unsigned rank);
// The memory at an address from either call. It faults if the bytes are out of range, or if their block has ended.
// Only the thread that asked may use the pointer.
void *emulator_shared_pointer(unsigned address, unsigned bytes);

// ---- Tensor maps: what the 128 bytes hold here. Sizes run innermost first. ----

enum { EMULATED_TILED_MAP = 0x71, EMULATED_IM2COL_MAP = 0x12 };

typedef struct {
    char *data;
    unsigned long long sizes[5];
    unsigned long long strides[5]; // bytes; the first is the element's size
    unsigned short box[5];         // tiled
    short lower[3], upper[3];      // im2col: the corners, innermost spatial axis first
    unsigned short channels, pixels;
    unsigned char steps[5];
    unsigned char kind, rank;
    unsigned char data_type; // a CUtensorMapDataType
    unsigned char swizzle;   // bytes: 0, 32, 64 or 128
} EmulatedTensorMap;

// ---- How a compiled module describes each of its kernels, as the symbol <name>_description. ----

enum { EMULATED_MAX_PARAMETERS = 32 };

typedef struct {
    void (*call)(void *const *parameters);
    int max_threads; // from __launch_bounds__
    int n_parameters;
    unsigned sizes[EMULATED_MAX_PARAMETERS];
} EmulatedKernel;

#pragma GCC visibility pop
#ifdef __cplusplus
}

template <typename Condition> inline void wait_until(const char *waiting_for, Condition holds) {
    while (!holds())
        emulator_yield(waiting_for);
    emulator_progress();
}

// The collectives with their types: warp_collective<Record, combine>(record), for void combine(Record *const *lanes).
template <typename Record, void (*combine)(Record *const *)> inline void combine_records(void *const *records) {
    combine(reinterpret_cast<Record *const *>(records));
}
template <typename Record, void (*combine)(Record *const *)>
inline void warp_collective(Record &record, unsigned mask = ~0U) {
    emulator_warp_collective(mask, &record, combine_records<Record, combine>);
}
template <typename Record, void (*combine)(Record *const *)> inline void warpgroup_collective(Record &record) {
    emulator_warpgroup_collective(&record, combine_records<Record, combine>);
}
#endif
