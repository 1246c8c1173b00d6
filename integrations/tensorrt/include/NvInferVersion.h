// The version of TensorRT's API that Kiln answers to. Kiln is not NVIDIA's, and holds none of TensorRT's code.
//
// The calls of TensorRT 8.6 are always there too. -DKILN_TENSORRT_MAJOR=8 is for a program that also needs that
// version's 32-bit sizes, or its int32 in the place of a model's int64.
#pragma once

#if !defined(KILN_TENSORRT_MAJOR) || KILN_TENSORRT_MAJOR == 10
#define NV_TENSORRT_MAJOR 10
#define NV_TENSORRT_MINOR 13
#define NV_TENSORRT_PATCH 0
#define NV_TENSORRT_VERSION NV_TENSORRT_VERSION_INT(NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, NV_TENSORRT_PATCH)
#elif KILN_TENSORRT_MAJOR == 8
#define NV_TENSORRT_MAJOR 8
#define NV_TENSORRT_MINOR 6
#define NV_TENSORRT_PATCH 1
#define NV_TENSORRT_VERSION 8601
#else
#error "KILN_TENSORRT_MAJOR must be 8 or 10"
#endif
#define NV_TENSORRT_BUILD 0
#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major)*10000L + (minor)*100L + (patch))
