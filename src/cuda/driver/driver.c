#include "cuda/driver/driver.h"

#include "base/error.h"

Driver driver;

typedef Driver Calls;
static const LibrarySymbol symbols[] = {DRIVER_CALLS(AS_SYMBOL)};
static Library library = LIBRARY("libcuda.so.1", &driver, symbols, .comes_with_driver = true);

static const char *result_name(CUresult result) {
    const char *name = NULL;
    return driver.cuGetErrorName(result, &name) == CUDA_SUCCESS && name ? name : "an unknown CUDA error";
}

static const char *result_text(CUresult result) {
    const char *text = NULL;
    return driver.cuGetErrorString(result, &text) == CUDA_SUCCESS && text ? text : "the driver gives no reason";
}

static const char *start_remedy(CUresult result) {
    switch (result) {
    case CUDA_ERROR_NO_DEVICE: return "check CUDA_VISIBLE_DEVICES and, in a container, that it was started with --gpus";
    case CUDA_ERROR_STUB_LIBRARY: return "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: return "the driver was updated while its old module was in use, so reboot";
    case CUDA_ERROR_NOT_INITIALIZED:
        return "a process that was forked after CUDA started cannot use it, so start workers with spawn";
    default: return "see whether nvidia-smi works";
    }
}

int driver_start(void) {
    if (!library_load(&library))
        fail(KILN_NO_DEVICE,
             "no usable NVIDIA driver: %s. A GPU needs driver 525 or newer; without one, use the device \"cpu\"",
             library.problem);
    int count = 0;
    CUresult result = driver.cuInit(0);
    if (result == CUDA_SUCCESS)
        result = driver.cuDeviceGetCount(&count);
    if (result == CUDA_SUCCESS && count == 0)
        result = CUDA_ERROR_NO_DEVICE;
    if (result != CUDA_SUCCESS)
        fail(KILN_NO_DEVICE, "the NVIDIA driver offers no GPU: %s (%s); %s", result_text(result), result_name(result),
             start_remedy(result));
    return count;
}

bool driver_sees_gpu(void) {
    if (!library_load(&library))
        return library.path[0] != '\0'; // a driver that is too old
    const CUresult result = driver.cuInit(0);
    return result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY;
}

int driver_version(void) {
    int version = 0;
    driver_check(driver.cuDriverGetVersion(&version), "ask for the driver's version");
    return version;
}

const char *driver_path(void) { return library.path; }

bool driver_result_is_fault(CUresult result) {
    switch (result) {
    case CUDA_ERROR_ECC_UNCORRECTABLE:
    case CUDA_ERROR_NVLINK_UNCORRECTABLE:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED: return true;
    default: return false;
    }
}

void driver_check(CUresult result, const char *action) {
    if (result == CUDA_SUCCESS)
        return;
    const char *text = result_text(result), *name = result_name(result);
    // The driver itself repeats a fault from every later call.
    if (driver_result_is_fault(result))
        fail(KILN_DEVICE_FAULT,
             "the GPU has faulted: %s (%s). It is unusable until this process ends. To find the layer at fault, run "
             "again in checked mode (`kiln run --check`); to rule out bad GPU memory, run `kiln doctor --memtest`",
             text, name);
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY: fail(KILN_OUT_OF_MEMORY, "could not %s: the GPU is out of memory", action);
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
        fail(KILN_NO_DEVICE, "could not %s: another process has it in exclusive mode (%s)", action, name);
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
        fail(KILN_UNSUPPORTED, "could not %s: %s (%s); it may have been compiled by a CUDA newer than the driver's",
             action, text, name);
    default: fail(KILN_INTERNAL, "could not %s: %s (%s)", action, text, name);
    }
}
