// The test double must compute what a GPU does, and catch what a GPU would fault on.
#include "gpu_check.h"

#include "cuda/vendor/nvrtc_api.h"

#include <sys/wait.h>

enum { THREADS = 128, BLOCKS = 4, RESULTS = THREADS * BLOCKS, SHARED_BYTES = 1000 };

static const char source[] =
    "#define KERNEL(name) extern \"C\" __global__ void __launch_bounds__(128) name(int *out)\n"
    "#define OWN out[blockIdx.x * 128 + threadIdx.x]\n"
    "KERNEL(reverse) { __shared__ int tile[128]; tile[threadIdx.x] = threadIdx.x; __syncthreads();\n"
    "                  OWN = tile[127 - threadIdx.x]; }\n"
    "KERNEL(warp_sum) { int x = threadIdx.x; for (int i = 16; i; i /= 2) x += __shfl_xor_sync(~0u, x, i); OWN = x; }\n"
    "KERNEL(votes) { OWN = 0; if (threadIdx.x % 32 >= 8) return;\n"
    "                OWN = __ballot_sync(~0u, threadIdx.x % 2) & __match_any_sync(0xff, threadIdx.x / 4); }\n"
    "KERNEL(poisoned) { __shared__ int tile[128]; OWN = tile[threadIdx.x]; tile[threadIdx.x] = 0; }\n"
    "KERNEL(from_peer) { __shared__ int mine; mine = blockIdx.x; emulator_cluster_arrive(); emulator_cluster_wait();\n"
    "    unsigned peer = emulator_peer_address(emulator_shared_address(&mine), (blockIdx.x + 1) % 2);\n"
    "    OWN = *(int *)emulator_shared_pointer(peer, 4); emulator_cluster_arrive(); emulator_cluster_wait(); }\n"
    "KERNEL(grid_barrier) { if (threadIdx.x == 0) { atomicAdd(out, 1); while (atomicAdd(out, 0) < 3) {} }\n"
    "                       __syncthreads(); if (blockIdx.x + threadIdx.x) OWN = *out; }\n"
    "KERNEL(past_the_end) { out[512 + threadIdx.x] = 0; }\n"
    "KERNEL(past_shared) { emulated->dynamic_shared[1000] = 0; }\n"
    "KERNEL(misaligned) { struct alignas(16) Four { int at[4]; }; Four x = *(Four *)(out + 1); *(Four *)out = x; }\n"
    "KERNEL(waits) { emulator_pdl_wait(); OWN = 1; }\n"
    "KERNEL(one_waits) { if (threadIdx.x == 0) emulator_pdl_wait(); OWN = 1; }\n"
    "KERNEL(none_waits) {}\n"
    "KERNEL(deadlock) { emulator_barrier_sync(1 + threadIdx.x / 64, 128, 0); }\n";

static CUmodule module;
static int *results;

static void load_module(void) {
    struct {
        NVRTC_CALLS(AS_MEMBER)
    } nvrtc;
#define BIND(result, name, suffix, parameters) *(void **)&nvrtc.name = double_symbol(#name);
    NVRTC_CALLS(BIND)
    nvrtcProgram program;
    size_t size = 0;
    CHECK(nvrtc.nvrtcCreateProgram(&program, source, "test.cu", 0, NULL, NULL) == NVRTC_SUCCESS);
    CHECK(nvrtc.nvrtcCompileProgram(program, 1, (const char *[]){"--gpu-architecture=sm_90a"}) == NVRTC_SUCCESS);
    nvrtc.nvrtcGetCUBINSize(program, &size);
    char *image = arena_alloc(arena_scratch(), size, 1);
    nvrtc.nvrtcGetCUBIN(program, image);
    nvrtc.nvrtcDestroyProgram(&program);
    CHECK(driver.cuModuleLoadData(&module, image) == CUDA_SUCCESS);
}

static CUresult run(const char *name, CUlaunchAttribute attribute) {
    CUfunction function;
    CHECK(driver.cuModuleGetFunction(&function, module, name) == CUDA_SUCCESS);
    memset(results, 0xff, RESULTS * sizeof *results);
    const CUlaunchConfig config = {BLOCKS, 1, 1, THREADS, 1, 1, SHARED_BYTES, NULL, &attribute, attribute.id != 0};
    CHECK(driver.cuLaunchKernelEx(&config, function, (void *[]){(void *)&results}, NULL) == CUDA_SUCCESS);
    return driver.cuStreamSynchronize(NULL);
}

static const CUlaunchAttribute plain = {0};

#define CHECK_KERNEL(name, attribute, expected)      \
    do {                                             \
        CHECK(run(name, attribute) == CUDA_SUCCESS); \
        for (int i = 0; i < RESULTS; i++)            \
            CHECK(results[i] == (expected));         \
    } while (0)

// A fault lasts as long as the process, so each gets its own.
static void check_faults(const char *name, CUlaunchAttribute attribute, CUresult expected) {
    const pid_t child = fork();
    if (child == 0)
        _exit(run(name, attribute) != expected);
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void test_kernels(void) {
    Arena *arena = arena_scratch();
    Device *device = open_gpu(arena);
    results = allocate_on_gpu(device, arena, RESULTS * sizeof *results);
    load_module();
    const CUlaunchAttribute pairs = {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {.clusterDim = {2, 1, 1}}};
    const CUlaunchAttribute cooperative = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, {.cooperative = 1}};
    const CUlaunchAttribute dependent = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                         {.programmaticStreamSerializationAllowed = 1}};
    CHECK_KERNEL("reverse", plain, THREADS - 1 - i % THREADS);
    CHECK_KERNEL("warp_sum", plain, i % THREADS / 32 * 32 * 32 + 31 * 16);
    CHECK_KERNEL("votes", plain, i % 32 < 4 ? 0x0a : i % 32 < 8 ? 0xa0 : 0);
    CHECK_KERNEL("waits", dependent, 1);
    CHECK_KERNEL("poisoned", plain, -1);
    CHECK_KERNEL("from_peer", pairs, (i / THREADS) ^ 1);
    CHECK_KERNEL("grid_barrier", cooperative, BLOCKS - 1);

    check_faults("past_the_end", plain, CUDA_ERROR_ILLEGAL_ADDRESS);
    check_faults("past_shared", plain, CUDA_ERROR_ILLEGAL_ADDRESS);
    check_faults("misaligned", plain, CUDA_ERROR_MISALIGNED_ADDRESS);
    check_faults("deadlock", plain, CUDA_ERROR_LAUNCH_TIMEOUT);
    check_faults("grid_barrier", plain, CUDA_ERROR_LAUNCH_TIMEOUT);
    check_faults("one_waits", dependent, CUDA_ERROR_ILLEGAL_ADDRESS);
    check_faults("none_waits", dependent, CUDA_ERROR_LAUNCH_FAILED);
}

int main(void) {
    if (use_double())
        RUN(test_kernels);
    return 0;
}
