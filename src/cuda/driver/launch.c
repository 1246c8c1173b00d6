// Loading and launching Kiln's own kernels.
#include "base/scalar.h"
#include "cuda/driver/stream.h"

#include <inttypes.h>

struct GpuModule {
    Device *device;
    Arena *arena;
    CUmodule handle;
};

struct GpuFunction {
    Device *device;
    CUfunction handle;
};

enum {
    MAX_PARAMETER_WORDS = 4096 / sizeof(uint64_t),
    MAX_EXTRA_PARAMETERS = 31,
    MAX_ATTRIBUTES = 3,
    MAX_BLOCKS_Y_Z = 65535,
};

static void unload_module(void *handle) { (void)driver.cuModuleUnload(handle); }

GpuModule *gpu_load_module(Device *device, Arena *arena, Bytes image) {
    gpu_require_real(device);
    if (image.size == 0)
        fail(KILN_BAD_ENGINE, "a kernel's code is missing");
    GpuModule *module = NEW(arena, GpuModule);
    *module = (GpuModule){device, arena};
    // The driver wants it aligned. It keeps its own copy.
    Arena *scratch = arena_scratch();
    const char *copy = memcpy(arena_alloc(scratch, image.size, 1), image.data, image.size);
    gpu_enter_for(device, scratch);
    driver_check(driver.cuModuleLoadData(&module->handle, copy), "load a kernel");
    gpu_defer(device, arena, unload_module, module->handle);
    arena_destroy(scratch);
    return module;
}

GpuModule *gpu_load(Kernel *kernel, Bytes image) { return gpu_load_module(kernel->device, kernel->arena, image); }

GpuFunction *gpu_function(GpuModule *module, const char *name, int shared_bytes) {
    const GpuTarget *target = gpu_target(module->device);
    if (shared_bytes > target->shared_per_block)
        fail(KILN_UNSUPPORTED, "the kernel %s needs %d bytes of shared memory, and a block has %d", name, shared_bytes,
             target->shared_per_block);
    GpuFunction *function = NEW(module->arena, GpuFunction);
    function->device = module->device;
    Arena *scratch = arena_scratch();
    gpu_enter_for(module->device, scratch);
    driver_check(driver.cuModuleGetFunction(&function->handle, module->handle, name),
                 arena_format(scratch, "find the kernel %s", name));
    if (shared_bytes)
        driver_check(
            driver.cuFuncSetAttribute(function->handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
            arena_format(scratch, "give the kernel %s %d bytes of shared memory", name, shared_bytes));
    if (target_has(target, GPU_CLUSTERS)) // where clusters of more than 8 do not exist, their launch says so
        (void)driver.cuFuncSetAttribute(function->handle, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    arena_destroy(scratch);
    return function;
}

static CUlaunchConfig configure(GpuGrid grid, CUlaunchAttribute attributes[MAX_ATTRIBUTES]) {
    if (grid.blocks[0] > INT32_MAX || grid.blocks[1] > MAX_BLOCKS_Y_Z || grid.blocks[2] > MAX_BLOCKS_Y_Z)
        fail(KILN_UNSUPPORTED, "a grid of %" PRId64 " x %" PRId64 " x %" PRId64 " blocks is more than a GPU can launch",
             grid.blocks[0], grid.blocks[1], grid.blocks[2]);
    CUlaunchConfig config = {.gridDimX = (unsigned)grid.blocks[0],
                             .gridDimY = (unsigned)max_i64(grid.blocks[1], 1),
                             .gridDimZ = (unsigned)max_i64(grid.blocks[2], 1),
                             .blockDimX = (unsigned)grid.threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)grid.shared_bytes,
                             .attrs = attributes};
    memset(attributes, 0, MAX_ATTRIBUTES * sizeof *attributes);
    if (grid.cluster > 1) {
        CUlaunchAttribute *cluster = &attributes[config.numAttrs++];
        cluster->id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        cluster->value.clusterDim.x = (unsigned)grid.cluster;
        cluster->value.clusterDim.y = cluster->value.clusterDim.z = 1;
    }
    if (grid.cooperative) {
        attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        attributes[config.numAttrs++].value.cooperative = 1;
    }
    return config;
}

int gpu_resident_blocks(const GpuFunction *function, int threads, int shared_bytes, int cluster) {
    CUlaunchAttribute attributes[MAX_ATTRIBUTES];
    const CUlaunchConfig config = configure((GpuGrid){{cluster}, threads, shared_bytes, cluster}, attributes);
    int count = 0;
    gpu_enter(function->device);
    const CUresult result = cluster > 1 ? driver.cuOccupancyMaxActiveClusters(&count, function->handle, &config)
                                        : driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                                              &count, function->handle, threads, (size_t)shared_bytes);
    gpu_leave(function->device);
    driver_check(result, "find a kernel's occupancy");
    return count * (cluster > 1 ? cluster : gpu_target(function->device)->multiprocessors);
}

Bytes gpu_weight_prefetch(const KernelArgs *call) { return call->stream->weight_prefetch; }

void gpu_launch_alone(Stream *stream, const GpuFunction *function, GpuGrid grid, void **parameters) {
    CUlaunchAttribute attributes[MAX_ATTRIBUTES];
    Launch launch = {function->handle, grid, parameters, configure(grid, attributes)};
    launch.config.hStream = stream_for_foreign_work(stream);
    launch_issue(&launch);
}

// A length that lies on the device is given as its address, negated: see read_length() in cuda/codegen/formula.cuh.
static uint64_t symbol_word(const Group *group, const KernelArgs *call, int index) {
    if (group->symbols[index]->counts_runs)
        return device_address(stream_run_counter(call->stream));
    return call->lengths && call->lengths[index] ? -device_address(call->lengths[index])
                                                 : (uint64_t)call->symbols[group->symbols[index]->id];
}

static void pack_arguments(const Group *group, const KernelArgs *call, uint64_t words[MAX_PARAMETER_WORDS]) {
    int count = 0;
    words[count++] = device_address(call->workspace);
    words[count++] = device_address(call->fault);
    const float overflow_limit = call->overflow_limit ? call->overflow_limit : INFINITY;
    words[count++] = call->fault_base | (uint64_t)bits_of_float(overflow_limit) << 32;
    if (count + group->n_ports + group->n_symbols >= MAX_PARAMETER_WORDS)
        fail(KILN_UNSUPPORTED, "a layer with %d tensors and %d dynamic sizes is more than one kernel can take",
             group->n_ports, group->n_symbols);
    for (int i = 0; i < group->n_ports; i++)
        words[count++] = device_address(call->ports[i]);
    for (int i = 0; i < group->n_symbols; i++)
        words[count++] = symbol_word(group, call, i);
    words[count] = 0; // an array of no symbols still takes a word
}

void gpu_launch(const Kernel *kernel, const KernelArgs *call, const GpuFunction *function, GpuGrid grid,
                void *const *extra, int n_extra) {
    assert(n_extra <= MAX_EXTRA_PARAMETERS);
    if (grid.blocks[0] == 0)
        return;
    uint64_t arguments[MAX_PARAMETER_WORDS];
    pack_arguments(kernel->group, call, arguments);
    void *parameters[1 + MAX_EXTRA_PARAMETERS] = {arguments};
    for (int i = 0; i < n_extra; i++)
        parameters[1 + i] = extra[i];

    Stream *stream = call->stream;
    CUlaunchAttribute attributes[MAX_ATTRIBUTES];
    Launch launch = {function->handle, grid, parameters, configure(grid, attributes)};
    launch.config.hStream = stream_for_work(stream);
    const bool can_overlap = gpu_of(kernel->device)->has_dependent_launch && !grid.cooperative;
    if (can_overlap && stream->may_overlap) {
        attributes[launch.config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[launch.config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
    }
    stream->may_overlap = can_overlap;
    if (stream->intercept)
        stream->intercept(stream, &launch);
    else
        launch_issue(&launch);
}
