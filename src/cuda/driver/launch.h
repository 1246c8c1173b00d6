// What Kiln's own GPU tactics are made of: compiling a kernel's source, loading it and launching it.
#pragma once

#include "backend/device.h"
#include "cuda/driver/target.h"

const GpuTarget *gpu_target(const Device *device);

// Compiles `file` of src/cuda, which sees `prelude` as "prelude.cuh" and can include that folder's .cuh files and
// "base/scalar.h". Results are cached on disk. Safe from any thread.
Bytes gpu_compile(Device *device, Arena *arena, const char *file, const char *prelude);

typedef struct GpuModule GpuModule;
typedef struct GpuFunction GpuFunction;

// Both last as long as kernel->arena. `shared_bytes` is the most dynamic shared memory that a launch will ask for.
GpuModule *gpu_load(Kernel *kernel, Bytes image);
GpuFunction *gpu_function(GpuModule *module, const char *name, int shared_bytes);
// How many blocks the whole GPU holds at once, in clusters of `cluster` blocks.
int gpu_resident_blocks(const GpuFunction *function, int threads, int shared_bytes, int cluster);

typedef struct {
    int64_t blocks[3]; // 0 counts as 1 in the last two; no launch is made if the first is 0
    int threads;
    int shared_bytes;
    int cluster; // blocks along x; 0 or 1 for none
    bool cooperative;
} GpuGrid;

// Launches function(Args, extra...), where `extra` points to each further parameter and Args is made from the call:
//     struct Args { char *workspace; u32 *fault; u32 fault_base; float overflow_limit;
//                   void *ports[n_ports]; i64 symbols[n_symbols]; }
// Where the GPU can, the launch may begin before the previous kernel ends. So every thread must call
// pdl_wait() before it touches anything but constants, and every block must call it before it ends. A
// convolution's kernel calls it before pdl_trigger(), which conv/repair.cu counts on.
void gpu_launch(const Kernel *kernel, const KernelArgs *call, const GpuFunction *function, GpuGrid grid,
                void *const *extra, int n_extra);

// gpu_launch, with the addresses of the further parameters as the last arguments.
#define LAUNCH_WITH(kernel, call, function, grid, ...) \
    gpu_launch(kernel, call, function, grid, (void *[]){__VA_ARGS__}, COUNT(((void *[]){__VA_ARGS__})))

// The value of a size in this call.
static inline int64_t size_in(const KernelArgs *call, Dim size) { return dim_eval(size, call->symbols, NULL); }

// Takes `bytes` from the end of a workspace, and returns where they start.
static inline Dim workspace_take(Dim *workspace, Dim bytes) {
    const Dim start = *workspace;
    *workspace = dim_add(start, dim_times(dim_div_up(bytes, dim_of(BUFFER_ALIGNMENT)), BUFFER_ALIGNMENT));
    return start;
}

static inline void *workspace_at(const KernelArgs *call, Dim offset) {
    return (char *)call->workspace + size_in(call, offset);
}

enum { WEIGHT_PREFETCH_ALIGNMENT = 16 };

// The next large weights that the run will read, for this call's kernel to prefetch into the L2 cache once it has
// asked for its own. The address and size are multiples of WEIGHT_PREFETCH_ALIGNMENT. It is empty where that would not
// pay.
Bytes gpu_weight_prefetch(const KernelArgs *call);

// ---- Tensor maps for TMA. Sizes run innermost first; strides are in bytes, and omit the innermost. ----

typedef struct {
    _Alignas(64) uint64_t opaque[16];
} TensorMap;

typedef struct {
    const void *data;
    DType dtype;
    int rank;
    int64_t sizes[5], strides[4];
    int steps[5];       // element strides; 0 counts as 1
    int swizzle;        // bytes: 0, 32, 64 or 128
    bool round_to_tf32; // float32 elements, as they are loaded
} TensorLayout;

// For loads of a `box`, which has a size for each axis.
TensorMap gpu_tiled_map(const Device *device, const TensorLayout *layout, const int *box);
// For loads of `channels` from each of `pixels` windows. Along each spatial axis, the windows' first pixels run from
// `lower` to the image's last pixel plus `upper`.
TensorMap gpu_im2col_map(const Device *device, const TensorLayout *layout, const int *lower, const int *upper,
                         int channels, int pixels);
