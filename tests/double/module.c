// Modules, their kernels, and the limits on a launch.
#include "double.h"
#include "image.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_THREADS = 1024,
    MAX_THREADS_PER_MULTIPROCESSOR = 2048,
    MAX_BLOCKS_PER_MULTIPROCESSOR = 32,
    MAX_BLOCKS_Y_Z = 65535,
    SHARED_WITHOUT_OPT_IN = 48 * 1024,
    PORTABLE_CLUSTER = 8,
    LARGEST_CLUSTER = 16,
    PARAMETER_ALIGNMENT = 64,
};

// A module's __shared__ variables are its thread-local storage.
struct CUmod_st {
    void *handle;
    void (*touch_static_shared)(void);
    size_t static_shared_bytes;
    int n_kernels;
    CUfunction functions;
};

static void *open_shared_object(const void *data, size_t size) {
    // The loader knows a library by its path, so none is used twice.
    static int n_opened;
    char *path = NULL;
    if (asprintf(&path, "%s/kiln-double-%d-XXXXXX", temporary_folder(), n_opened++) < 0)
        return NULL;
    const int file = mkstemp(path);
    const bool written = file >= 0 && write(file, data, size) == (ssize_t)size;
    close(file);
    void *handle = written ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    unlink(path);
    free(path);
    return handle;
}

static int find_storage_size(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    CUmodule module = argument;
    const struct link_map *map = NULL;
    dlinfo(module->handle, RTLD_DI_LINKMAP, (void *)&map);
    for (int i = 0; i < info->dlpi_phnum && info->dlpi_addr == map->l_addr; i++)
        if (info->dlpi_phdr[i].p_type == PT_TLS)
            module->static_shared_bytes = info->dlpi_phdr[i].p_memsz;
    return info->dlpi_addr == map->l_addr;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    BEGIN_CALL(NEEDS_CONTEXT);
    const ImageHeader *header = image;
    if (strncmp(header->magic, IMAGE_MAGIC, sizeof header->magic) != 0)
        return CUDA_ERROR_INVALID_IMAGE;
    if (header->sm != settings.sm)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    void *handle = open_shared_object(header + 1, header->size);
    if (!handle)
        return refuse(CUDA_ERROR_INVALID_IMAGE, "a module does not load: %s", dlerror());
    *module = allocate_zeroed(sizeof **module);
    (*module)->handle = handle;
    *(void **)&(*module)->touch_static_shared = dlsym(handle, "touch_static_shared");
    (*module)->n_kernels = *(const int *)dlsym(handle, "n_kernels");
    dl_iterate_phdr(find_storage_size, *module);
    n_resources++;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    BEGIN_CALL(RELEASES);
    for (CUfunction function = module->functions, next; function; function = next) {
        next = function->next;
        free(function->name);
        free(function);
    }
    dlclose(module->handle);
    free(module);
    n_resources--;
    return CUDA_SUCCESS;
}

// Where a module has several kernels, there is no telling which of them a variable belongs to.
static int static_shared_of(CUfunction function) {
    const int marker_bytes = 16; // touch_static_shared's own variable, with padding
    const CUmodule module = function->module;
    return module->n_kernels > 1 ? 0 : (int)max_i64((int64_t)module->static_shared_bytes - marker_bytes, 0);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    BEGIN_CALL(NEEDS_CONTEXT);
    for (*function = module->functions; *function; *function = (*function)->next)
        if (strcmp((*function)->name, name) == 0)
            return CUDA_SUCCESS;
    char symbol[256];
    (void)snprintf(symbol, sizeof symbol, "%s_description", name);
    const EmulatedKernel *kernel = dlsym(module->handle, symbol);
    if (!kernel)
        return CUDA_ERROR_NOT_FOUND;
    *function = allocate_zeroed(sizeof **function);
    **function =
        (struct CUfunc_st){.name = strdup(name), .module = module, .kernel = kernel, .next = module->functions};
    module->functions = *function;
    (*function)->max_dynamic_shared = SHARED_WITHOUT_OPT_IN - static_shared_of(*function);
    REQUIRE(static_shared_of(*function) <= SHARED_WITHOUT_OPT_IN);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    BEGIN_CALL(NEEDS_CONTEXT);
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        REQUIRE(value + static_shared_of(function) <= settings.shared_per_block);
        function->max_dynamic_shared = value;
    }
    if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
        function->allows_large_clusters = value;
    return CUDA_SUCCESS;
}

// Registers are not counted.
static int blocks_per_multiprocessor(CUfunction function, int threads, size_t shared_bytes) {
    const int reserved = settings.sm >= 80 ? 1024 : 0;
    if (shared_bytes > (size_t)function->max_dynamic_shared || threads > function->kernel->max_threads)
        return 0;
    const int64_t shared = max_i64((int64_t)shared_bytes + static_shared_of(function) + reserved, 1);
    return (int)min_i64(min_i64(settings.shared_per_multiprocessor / shared, MAX_BLOCKS_PER_MULTIPROCESSOR),
                        MAX_THREADS_PER_MULTIPROCESSOR / round_up(threads, EMULATED_WARP));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
    BEGIN_CALL(NEEDS_CONTEXT);
    REQUIRE(threads > 0);
    *blocks = blocks_per_multiprocessor(function, threads, shared_bytes);
    return CUDA_SUCCESS;
}

static CUresult read_attributes(KernelLaunch *launch, const CUlaunchConfig *config) {
    launch->cluster = 1;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttributeValue *value = &config->attrs[i].value;
        switch (config->attrs[i].id) {
        case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: launch->cooperative = value->cooperative; break;
        case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            REQUIRE(settings.sm >= SM_HOPPER && value->clusterDim.y == 1 && value->clusterDim.z == 1);
            launch->cluster = value->clusterDim.x;
            break;
        case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
            REQUIRE(settings.sm >= SM_HOPPER);
            launch->dependent = value->programmaticStreamSerializationAllowed;
            break;
        }
    }
    if (launch->cluster > (launch->function->allows_large_clusters ? LARGEST_CLUSTER : PORTABLE_CLUSTER))
        return refuse(CUDA_ERROR_INVALID_CLUSTER_SIZE, "a cluster of %u blocks is too large", launch->cluster);
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *clusters, CUfunction function, const CUlaunchConfig *config) {
    BEGIN_CALL(NEEDS_CONTEXT);
    KernelLaunch launch = {.function = function};
    const CUresult result = read_attributes(&launch, config);
    const int blocks = blocks_per_multiprocessor(function, (int)config->blockDimX, config->sharedMemBytes);
    *clusters = blocks * settings.multiprocessors / (int)launch.cluster;
    return result;
}

static size_t parameter_offset(const EmulatedKernel *kernel, int index) {
    size_t offset = 0;
    for (int i = 0; i < index; i++)
        offset += (size_t)round_up(kernel->sizes[i], PARAMETER_ALIGNMENT);
    return offset;
}

CUresult launch_set_parameters(KernelLaunch *launch, const CUDA_KERNEL_NODE_PARAMS *parameters) {
    const CUfunction function = launch->function = parameters->func;
    const EmulatedIndex grid = launch->grid =
        (EmulatedIndex){parameters->gridDimX, parameters->gridDimY, parameters->gridDimZ};
    launch->block = (EmulatedIndex){parameters->blockDimX, parameters->blockDimY, parameters->blockDimZ};
    launch->shared_bytes = parameters->sharedMemBytes;
    const int threads = (int)launch->block.x;
    const int64_t blocks = (int64_t)grid.x * grid.y * grid.z;
    REQUIRE(launch->block.y == 1 && launch->block.z == 1);
    REQUIRE(threads > 0 && threads <= MAX_THREADS && threads <= function->kernel->max_threads);
    REQUIRE(blocks > 0 && grid.x <= INT32_MAX && grid.y <= MAX_BLOCKS_Y_Z && grid.z <= MAX_BLOCKS_Y_Z);
    REQUIRE(launch->shared_bytes <= (unsigned)function->max_dynamic_shared);
    REQUIRE(grid.x % launch->cluster == 0);
    if (launch->cooperative &&
        blocks > blocks_per_multiprocessor(function, threads, launch->shared_bytes) * settings.multiprocessors)
        return refuse(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, "not all blocks of %s fit at once", function->name);

    size_t parameter_bytes = 0;
    for (int i = 0; i < function->kernel->n_parameters; i++) {
        parameter_bytes += function->kernel->sizes[i];
        REQUIRE(parameter_bytes <= MAX_PARAMETER_BYTES);
        memcpy(launch->parameters + parameter_offset(function->kernel, i), parameters->kernelParams[i],
               function->kernel->sizes[i]);
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    BEGIN_CALL(NEEDS_CONTEXT);
    REQUIRE(function && !extra);
    KernelLaunch launch = {.function = function};
    CUresult result = read_attributes(&launch, config);
    if (!result)
        result = launch_set_parameters(&launch, &(CUDA_KERNEL_NODE_PARAMS){function, config->gridDimX, config->gridDimY,
                                                                           config->gridDimZ, config->blockDimX,
                                                                           config->blockDimY, config->blockDimZ,
                                                                           config->sharedMemBytes, parameters});
    return result ? result : stream_add_kernel(config->hStream, &launch);
}

void launch_run(const KernelLaunch *launch) {
    const CUfunction function = launch->function;
    void *parameters[EMULATED_MAX_PARAMETERS];
    for (int i = 0; i < function->kernel->n_parameters; i++)
        parameters[i] = (char *)launch->parameters + parameter_offset(function->kernel, i);
    StaticShared static_shared = {.size = function->module->static_shared_bytes};
    function->module->touch_static_shared();
    dlinfo(function->module->handle, RTLD_DI_TLS_DATA, (void *)&static_shared.data);
    set_fault(emulator_run(launch, parameters, static_shared));
    memory_after_kernel(function->name);
}
