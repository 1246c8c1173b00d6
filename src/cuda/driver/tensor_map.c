// The descriptions of tensors that the tensor memory accelerator reads.
#include "cuda/driver/gpu.h"

enum { MAX_MAP_RANK = 5 };

// A TensorLayout in the driver's types.
typedef struct {
    CUtensorMapDataType type;
    CUtensorMapSwizzle swizzle;
    uint64_t sizes[MAX_MAP_RANK], strides[MAX_MAP_RANK];
    uint32_t steps[MAX_MAP_RANK];
} DriverLayout;

// Copies need only the size; the floats are named for copies that add.
static CUtensorMapDataType map_type(DType dtype) {
    switch (dtype) {
    case KILN_FLOAT16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case KILN_BFLOAT16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case KILN_FLOAT32: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    default: break;
    }
    switch (dtype_size(dtype)) {
    case sizeof(uint8_t): return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case sizeof(uint16_t): return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case sizeof(uint32_t): return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    }
}

static CUtensorMapSwizzle map_swizzle(int bytes) {
    switch (bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: assert(bytes == 0); return CU_TENSOR_MAP_SWIZZLE_NONE;
    }
}

static DriverLayout convert(const TensorLayout *layout) {
    assert(layout->rank >= 1 && layout->rank <= MAX_MAP_RANK);
    DriverLayout converted = {layout->round_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : map_type(layout->dtype),
                              map_swizzle(layout->swizzle)};
    for (int i = 0; i < layout->rank; i++) {
        converted.sizes[i] = (uint64_t)layout->sizes[i];
        converted.strides[i] = i + 1 < layout->rank ? (uint64_t)layout->strides[i] : 0;
        converted.steps[i] = (uint32_t)max_i64(layout->steps[i], 1);
    }
    return converted;
}

TensorMap gpu_tiled_map(const Device *device, const TensorLayout *layout, const int *box) {
    gpu_require_real(device);
    const DriverLayout tensor = convert(layout);
    TensorMap map;
    driver_check(driver.cuTensorMapEncodeTiled(
                     (CUtensorMap *)&map, tensor.type, (uint32_t)layout->rank, (void *)layout->data, tensor.sizes,
                     tensor.strides, (const uint32_t *)box, tensor.steps, CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "make a tiled tensor map");
    return map;
}

TensorMap gpu_im2col_map(const Device *device, const TensorLayout *layout, const int *lower, const int *upper,
                         int channels, int pixels) {
    gpu_require_real(device);
    const DriverLayout tensor = convert(layout);
    TensorMap map;
    driver_check(driver.cuTensorMapEncodeIm2col((CUtensorMap *)&map, tensor.type, (uint32_t)layout->rank,
                                                (void *)layout->data, tensor.sizes, tensor.strides, lower, upper,
                                                (uint32_t)channels, (uint32_t)pixels, tensor.steps,
                                                CU_TENSOR_MAP_INTERLEAVE_NONE, tensor.swizzle,
                                                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "make an im2col tensor map");
    return map;
}
