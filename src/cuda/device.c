// Opening a GPU, real or absent.
#include "cuda/cuda.h"

#include "cuda/attention/attention.h"
#include "cuda/codegen/compile_workers.h"
#include "cuda/driver/profiler.h"
#include "cuda/driver/stream.h"
#include "cuda/driver/target.h"
#include "cuda/tactics.h"
#include "passes/passes.h"

#include <stdatomic.h>

enum { NAME_SIZE = 256 };
// From this version on, a graph keeps the overlap of the kernels that it captures.
enum { CUDA_WITH_PROGRAMMATIC_EDGES = 12030 };

const GpuTarget *gpu_target(const Device *device) { return &gpu_of(device)->target; }

bool cuda_is_present(void) { return driver_sees_gpu(); }

// A context takes long to start, so it is kept until the process ends, as the CUDA runtime does.
static CUcontext primary_context(const Gpu *gpu) {
    static _Atomic(CUcontext) contexts[MAX_GPUS];
    CUcontext context = contexts[gpu->ordinal];
    if (!context) {
        driver_check(driver.cuDevicePrimaryCtxRetain(&context, gpu->handle), "open the GPU");
        contexts[gpu->ordinal] = context;
    }
    return context;
}

static int attribute(const Gpu *gpu, CUdevice_attribute which) {
    int value = 0;
    driver_check(driver.cuDeviceGetAttribute(&value, which, gpu->handle), "ask for the GPU's properties");
    return value;
}

static GpuTarget measure_target(const Gpu *gpu) {
    const double clocks_per_us = attribute(gpu, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e3;
    const double bytes_per_clock = 2 * (attribute(gpu, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8.0);
    const double unreported_bytes_per_us = 200e3; // some integrated GPUs give no clock
    GpuTarget target = target_nearest(10 * attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                      attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    target.multiprocessors = attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    target.shared_per_block = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    target.shared_per_multiprocessor = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    target.l2_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    target.bytes_per_us =
        clocks_per_us * bytes_per_clock > 0 ? clocks_per_us * bytes_per_clock : unreported_bytes_per_us;
    return target;
}

// KILN_CUDA_AS=sm_75 has a newer GPU run what an sm_75 one would, within that one's limits.
static void pose_as_older(Gpu *gpu) {
    const char *setting = secure_getenv("KILN_CUDA_AS");
    if (!setting || !*setting)
        return;
    const char *prefix = "sm_";
    char *end = NULL;
    const long sm = strncmp(setting, prefix, strlen(prefix)) == 0 ? strtol(setting + strlen(prefix), &end, 10) : 0;
    if (sm <= 0 || *end || sm > gpu->target.sm)
        fail(KILN_INVALID_ARGUMENT, "KILN_CUDA_AS is \"%s\", but must name sm_%d or an older architecture", setting,
             gpu->target.sm);
    if (sm == gpu->target.sm)
        return;
    const GpuTarget older = target_typical((int)sm);
    GpuTarget *target = &gpu->target;
    gpu->real_sm = target->sm;
    target->sm = older.sm;
    target->shared_per_block = (int)min_i64(target->shared_per_block, older.shared_per_block);
    target->shared_per_multiprocessor =
        (int)min_i64(target->shared_per_multiprocessor, older.shared_per_multiprocessor);
    // Code for "sm_90a" runs on no later GPU.
    target->features = older.features & ~(GPU_WGMMA | GPU_LARGE_CLUSTERS);
    target->lanes = older.lanes;
    target->mma_bytes_per_cycle = older.mma_bytes_per_cycle;
}

static void open_real(Gpu *gpu, Arena *arena, int ordinal) {
    const int count = (int)min_i64(driver_start(), MAX_GPUS);
    if (ordinal < 0 || ordinal >= count)
        fail(KILN_NO_DEVICE, "there is no GPU cuda:%d: the driver reports %d, numbered from 0", ordinal, count);
    gpu->ordinal = ordinal;
    char name[NAME_SIZE] = "";
    driver_check(driver.cuDeviceGet(&gpu->handle, ordinal), "find the GPU");
    driver_check(driver.cuDeviceGetName(name, sizeof name - 1, gpu->handle), "ask for the GPU's name");
    gpu->target = measure_target(gpu);
    if (gpu->target.sm < OLDEST_SM)
        fail(KILN_NO_DEVICE, "the %s is an sm_%d GPU, and Kiln needs sm_%d (Pascal) or newer; use the device \"cpu\"",
             name, gpu->target.sm, OLDEST_SM);
    pose_as_older(gpu);
    gpu->context = primary_context(gpu);
    gpu->driver_version = driver_version();
    gpu->has_dependent_launch =
        target_has(&gpu->target, GPU_CLUSTERS) && gpu->driver_version >= CUDA_WITH_PROGRAMMATIC_EDGES;

    // No library's version is part of the target, so that naming it loads none. Their plans check that themselves.
    Device *device = &gpu->device;
    device->description = arena_format(arena, "%s (%s%s, %d multiprocessors)", name, gpu->real_sm ? "posing as " : "",
                                       target_architecture(arena, &gpu->target), gpu->target.multiprocessors);
    device->target = device->description;
    device->absent_target = target_architecture(arena, &gpu->target);
    device->loads_version = cuda_major(gpu->driver_version);
    device->times_tactics = true;
    device->cache_bytes = gpu->target.l2_bytes;
    profiler_attach(device);
}

static void open_absent(Gpu *gpu, Arena *arena, int sm) {
    gpu->target = target_typical(sm);
    Device *device = &gpu->device;
    device->is_absent = true;
    device->target = target_architecture(arena, &gpu->target);
    device->description = arena_format(arena, "any %s GPU", device->target);
}

static unsigned lacking_precisions(const GpuTarget *target) {
    return (target_multiplies(target, KILN_FLOAT32) ? 0 : 1U << PRECISION_TF32) |
           (target_multiplies(target, KILN_BFLOAT16) ? 0 : 1U << PRECISION_BF16) |
           (target_multiplies(target, KILN_FLOAT8_E4M3FN) ? 0 : 1U << PRECISION_FP8);
}

static void *stream_native(Stream *stream) { return stream_for_foreign_work(stream); }

static const DeviceOps gpu_ops = {
    .enter = gpu_enter,
    .leave = gpu_leave,
    .allocate = gpu_allocate,
    .release = gpu_release,
    .free_memory = gpu_free_memory,
    .check_pointer = gpu_check_pointer,
    .extent = gpu_extent,
    .stream_create = stream_create,
    .stream_redirect = stream_redirect,
    .stream_is_capturing = stream_is_capturing,
    .stream_native = stream_native,
    .copy = stream_copy,
    .fill = stream_fill,
    .synchronize = stream_synchronize,
    .launch = stream_launch,
    .wait_for_previous_mark = stream_wait_for_previous_mark,
    .set_word = stream_set_word,
    .set_run_number = stream_set_run_number,
    .allocate_flags = gpu_allocate_flags,
    .time = stream_time,
    .time_repeated = stream_time_repeated,
    .randomize = stream_randomize,
    .compare = stream_compare,
    .expect_builds = compile_workers_open,
    .prepare = cuda_prepare,
};

void cuda_list_tactics(Device *device) {
    static const Tactic *const tactics[] = {&cuda_map,
                                            &cuda_map_bundle,
                                            &cuda_reduce,
                                            &cuda_reduce_moments,
                                            &cuda_conv_depthwise,
                                            &cuda_gemm_wgmma,
                                            &cuda_gemm_back_to_back,
                                            &cuda_gemm_mma,
                                            &cuda_gemm_streaming,
                                            &cuda_gemm_expanding,
                                            &cuda_gemm_gemv,
                                            &cuda_gemm_simt,
                                            &cuda_conv_repair,
                                            &cuda_attention_simt,
                                            &cuda_attention_flash_mma,
                                            &cuda_attention_flash_wgmma,
                                            &cuda_attention_flash_split,
                                            &cuda_attention_decode,
                                            &cuda_scatter,
                                            &cuda_scan,
                                            &cuda_nms,
                                            &cuda_sort_generic,
                                            &cuda_sort_tuned,
                                            &cuda_rnn_stepwise,
                                            &cuda_rnn_resident,
                                            &cuda_conv_squeeze_excite,
                                            &cuda_conv_halo,
                                            &cuda_conv_direct,
                                            &cuda_conv_resident,
                                            &cuda_cublaslt,
                                            &cuda_cudnn_conv,
                                            &cuda_cudnn_attention};
    device->tactics = tactics;
    device->n_tactics = COUNT(tactics);
}

Device *cuda_open(Arena *arena, const DeviceOptions *options) {
    Gpu *gpu = NEW(arena, Gpu);
    gpu->device = (Device){.ops = &gpu_ops,
                           .name = arena_format(arena, "cuda:%d", options->ordinal),
                           .threads = options->threads,
                           .log = options->log,
                           .cache = options->cache};
    if (options->absent_sm)
        open_absent(gpu, arena, options->absent_sm);
    else
        open_real(gpu, arena, options->ordinal);
    cuda_list_tactics(&gpu->device);
    gpu->device.lacking_precisions = lacking_precisions(&gpu->target);
    gpu->device.widest_head = target_has(&gpu->target, GPU_WGMMA) ? WIDEST_CLUSTER_HEAD : 0;
    gpu->device.adds_gemms = target_has(&gpu->target, GPU_MMA);
    gpu->device.joins_columns = target_has(&gpu->target, GPU_MMA);
    return &gpu->device;
}
