// Tensor maps, held to the limits that cuda.h documents. Like the driver, it lets strides overlap.
#include "double.h"

#include <string.h>

enum { MAP_BYTES = 128, MAP_ALIGNMENT = 64, GRAIN = 16, MAX_BOX = 256, MAX_STEP = 8, MAX_PIXELS = 1024 };

_Static_assert(sizeof(EmulatedTensorMap) <= MAP_BYTES, "it takes the place of a CUtensorMap");

static unsigned element_size(CUtensorMapDataType type) {
    switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64: return 8;
    default: return 4;
    }
}

static CUresult encode_common(EmulatedTensorMap *map, CUtensorMapDataType type, uint32_t rank, void *data,
                              const uint64_t *sizes, const uint64_t *strides, const uint32_t *steps,
                              CUtensorMapSwizzle swizzle, uint32_t inner_elements) {
    REQUIRE(settings.sm >= SM_HOPPER);
    REQUIRE((uintptr_t)map % MAP_ALIGNMENT == 0);
    REQUIRE(rank >= 1 && rank <= 5);
    REQUIRE(data && (uintptr_t)data % GRAIN == 0);
    memset(map, 0, MAP_BYTES);
    *map =
        (EmulatedTensorMap){.data = data, .rank = rank, .data_type = type, .swizzle = swizzle ? GRAIN << swizzle : 0};
    for (uint32_t i = 0; i < rank; i++) {
        REQUIRE(sizes[i] > 0 && sizes[i] <= 1ULL << 32);
        REQUIRE(i == 0 || (strides[i - 1] % GRAIN == 0 && strides[i - 1] < 1ULL << 40));
        REQUIRE(steps[i] > 0 && steps[i] <= MAX_STEP);
        map->sizes[i] = sizes[i];
        map->strides[i] = i ? strides[i - 1] : element_size(type);
        map->steps[i] = i ? steps[i] : 1;
    }
    const unsigned inner_bytes = inner_elements * element_size(type);
    REQUIRE(inner_elements > 0 && inner_elements <= MAX_BOX && inner_bytes % GRAIN == 0);
    REQUIRE(!map->swizzle || inner_bytes <= map->swizzle);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, uint32_t rank, void *data,
                                const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                                const uint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    BEGIN_CALL(NEEDS_CONTEXT);
    (void)promotion;
    REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    EmulatedTensorMap *fields = (EmulatedTensorMap *)map;
    const CUresult result = encode_common(fields, type, rank, data, sizes, strides, steps, swizzle, box[0]);
    if (result)
        return result;
    fields->kind = EMULATED_TILED_MAP;
    for (uint32_t i = 0; i < rank; i++) {
        REQUIRE(box[i] > 0 && box[i] <= MAX_BOX);
        fields->box[i] = box[i];
    }
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, uint32_t rank, void *data,
                                 const uint64_t *sizes, const uint64_t *strides, const int *lower, const int *upper,
                                 uint32_t channels, uint32_t pixels, const uint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    BEGIN_CALL(NEEDS_CONTEXT);
    (void)promotion;
    REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    REQUIRE(rank >= 3 && pixels > 0 && pixels <= MAX_PIXELS);
    EmulatedTensorMap *fields = (EmulatedTensorMap *)map;
    const CUresult result = encode_common(fields, type, rank, data, sizes, strides, steps, swizzle, channels);
    if (result)
        return result;
    fields->kind = EMULATED_IM2COL_MAP;
    fields->channels = channels;
    fields->pixels = pixels;
    const int spatial_rank = (int)rank - 2, corner_limit = 1 << (16 / spatial_rank - 1);
    for (int i = 0; i < spatial_rank; i++) {
        REQUIRE(lower[i] >= -corner_limit && lower[i] < corner_limit);
        REQUIRE(upper[i] >= -corner_limit && upper[i] < corner_limit);
        REQUIRE((int64_t)sizes[i + 1] + upper[i] - lower[i] > 0);
        fields->lower[i] = (short)lower[i];
        fields->upper[i] = (short)upper[i];
    }
    return CUDA_SUCCESS;
}
