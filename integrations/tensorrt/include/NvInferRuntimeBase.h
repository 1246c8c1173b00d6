// TensorRT's basic types, and the interfaces that a program implements. These headers need C++11.
#pragma once

#include "NvInferVersion.h"

#include <cstddef>
#include <cstdint>

// As with TensorRT's headers, a program gets the CUDA runtime's. One that runs on the CPU needs none.
#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

#define TENSORRTAPI
#define TRTNOEXCEPT
#define TRT_DEPRECATED
#define TRT_DEPRECATED_API
#define TRT_DEPRECATED_ENUM

// The number of an enumeration's values, given the last.
#define KILN_TRT_LAST(Enum, last) \
    template <> constexpr int32_t EnumMax<Enum>() noexcept { return static_cast<int32_t>(Enum::last) + 1; }

namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;

template <typename Enum> constexpr int32_t EnumMax() noexcept = delete;

enum class DataType : int32_t {
    kFLOAT,
    kHALF,
    kINT8,
    kINT32,
    kBOOL,
    kUINT8,
    kFP8,
#if NV_TENSORRT_MAJOR >= 10
    kBF16,
    kINT64,
    kINT4,
    kFP4,
    kE8M0
#endif
};
enum class TensorIOMode : int32_t { kNONE, kINPUT, kOUTPUT };
enum class TensorLocation : int32_t { kDEVICE, kHOST };
enum class TensorFormat : int32_t {
    kLINEAR,
    kCHW2,
    kHWC8,
    kCHW4,
    kCHW16,
    kCHW32,
    kDHWC8,
    kCDHW32,
    kHWC,
    kDLA_LINEAR,
    kDLA_HWC4,
    kHWC16,
    kDHWC
};
enum class ErrorCode : int32_t {
    kSUCCESS,
    kUNSPECIFIED_ERROR,
    kINTERNAL_ERROR,
    kINVALID_ARGUMENT,
    kINVALID_CONFIG,
    kFAILED_ALLOCATION,
    kFAILED_INITIALIZATION,
    kFAILED_EXECUTION,
    kFAILED_COMPUTATION,
    kINVALID_STATE,
    kUNSUPPORTED_STATE
};
enum class AllocatorFlag : int32_t { kRESIZABLE };
enum class APILanguage : int32_t { kCPP, kPYTHON };
enum class SeekPosition : int32_t { kSET, kCUR, kEND };
using TensorFormats = uint32_t;
using AllocatorFlags = uint32_t;

template <> constexpr int32_t EnumMax<DataType>() noexcept { return NV_TENSORRT_MAJOR >= 10 ? 12 : 7; }
KILN_TRT_LAST(TensorIOMode, kOUTPUT)
KILN_TRT_LAST(TensorLocation, kHOST)
KILN_TRT_LAST(TensorFormat, kDHWC)
KILN_TRT_LAST(ErrorCode, kUNSUPPORTED_STATE)

// ---- Shapes and weights ----

class Dims32 {
  public:
    static constexpr int32_t MAX_DIMS = 8;
    int32_t nbDims;
    int32_t d[MAX_DIMS];
};

class Dims64 {
  public:
    static constexpr int32_t MAX_DIMS = 8;
    int32_t nbDims;
    int64_t d[MAX_DIMS];
};

#if NV_TENSORRT_MAJOR >= 10
using Dims = Dims64;
using KilnSize = int64_t;
#else
using Dims = Dims32;
using KilnSize = int32_t;
#endif

class Dims2 : public Dims {
  public:
    Dims2() : Dims2(0, 0) {}
    Dims2(KilnSize d0, KilnSize d1) : Dims{2, {d0, d1}} {}
};

class DimsHW : public Dims2 {
  public:
    using Dims2::Dims2;
    KilnSize &h() { return d[0]; }
    KilnSize &w() { return d[1]; }
    KilnSize h() const { return d[0]; }
    KilnSize w() const { return d[1]; }
};

class Dims3 : public Dims2 {
  public:
    Dims3() : Dims3(0, 0, 0) {}
    Dims3(KilnSize d0, KilnSize d1, KilnSize d2) : Dims2(d0, d1) { d[nbDims++] = d2; }
};

class Dims4 : public Dims3 {
  public:
    Dims4() : Dims4(0, 0, 0, 0) {}
    Dims4(KilnSize d0, KilnSize d1, KilnSize d2, KilnSize d3) : Dims3(d0, d1, d2) { d[nbDims++] = d3; }
};

struct Permutation {
    int32_t order[Dims::MAX_DIMS];
};

// The values are not copied until the engine is built.
class Weights {
  public:
    DataType type;
    void const *values;
    int64_t count;
};

// ---- Interfaces that a program implements. Their calls must not throw. ----

class ILogger {
  public:
    enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
    virtual void log(Severity severity, char const *message) = 0;
    virtual ~ILogger() = default;
};

KILN_TRT_LAST(ILogger::Severity, kVERBOSE)

using InterfaceKind = char const *;

class InterfaceInfo {
  public:
    InterfaceKind kind;
    int32_t major, minor;
};

class IVersionedInterface {
  public:
    virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
    virtual InterfaceInfo getInterfaceInfo() const { return {"", 1, 0}; }
    virtual ~IVersionedInterface() = default;
};

class IErrorRecorder : public IVersionedInterface {
  public:
    using ErrorDesc = char const *;
    using RefCount = int32_t;
    static constexpr size_t kMAX_DESC_LENGTH = 127;
    virtual int32_t getNbErrors() const = 0;
    virtual ErrorCode getErrorCode(int32_t index) const = 0;
    virtual ErrorDesc getErrorDesc(int32_t index) const = 0;
    virtual bool hasOverflowed() const = 0;
    virtual void clear() = 0;
    virtual bool reportError(ErrorCode code, ErrorDesc description) = 0;
    virtual RefCount incRefCount() = 0;
    virtual RefCount decRefCount() = 0;
};

class IProfiler {
  public:
    virtual void reportLayerTime(char const *layer, float milliseconds) = 0;
    virtual ~IProfiler() = default;
};

class IOutputAllocator : public IVersionedInterface {
  public:
    virtual void *reallocateOutput(char const *, void *, uint64_t, uint64_t) { return nullptr; }
    virtual void *reallocateOutputAsync(char const *tensor, void *memory, uint64_t size, uint64_t alignment,
                                        cudaStream_t) {
        return reallocateOutput(tensor, memory, size, alignment);
    }
    virtual void notifyShape(char const *tensor, Dims const &shape) = 0;
};

class IStreamReader : public IVersionedInterface {
  public:
    virtual int64_t read(void *destination, int64_t size) = 0;
};

class IStreamReaderV2 : public IVersionedInterface {
  public:
    virtual int64_t read(void *destination, int64_t size, cudaStream_t stream) = 0;
    virtual bool seek(int64_t offset, SeekPosition from) = 0;
};

class IStreamWriter : public IVersionedInterface {
  public:
    virtual int64_t write(void const *data, int64_t size) = 0;
};

// Kiln refuses these two where they are set. They are declared because programs' shared helpers often define one.

class IGpuAllocator : public IVersionedInterface {
  public:
    virtual void *allocate(uint64_t, uint64_t, AllocatorFlags) { return nullptr; }
    virtual void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t) {
        return allocate(size, alignment, flags);
    }
    virtual void *reallocate(void *, uint64_t, uint64_t) { return nullptr; }
    virtual bool deallocate(void *) { return false; }
    virtual bool deallocateAsync(void *memory, cudaStream_t) { return deallocate(memory); }
#if NV_TENSORRT_MAJOR < 10
    virtual void free(void *) {}
#endif
};

class IGpuAsyncAllocator : public IGpuAllocator {};

class IDebugListener : public IVersionedInterface {
  public:
    virtual bool processDebugTensor(void const *address, TensorLocation location, DataType type, Dims const &shape,
                                    char const *name, cudaStream_t stream) = 0;
};

} // namespace nvinfer1

inline int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
inline int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
inline int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
inline int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
inline int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }
