// What TensorRT's C++ classes are made of: a handle on an object of kiln/tensorrt.h, which reports its failures.
#pragma once

#include "tensorrt.h"
#include <NvInferRuntimeBase.h>

#include <type_traits>

namespace kiln_trt {

// ---- Between C++ types and kiln_trt_value ----

inline kiln_trt_value valueOfKind(kiln_trt_kind kind, void const *data = nullptr, int64_t count = 0) {
    kiln_trt_value value = kiln_trt_value();
    value.kind = kind;
    value.data = data;
    value.count = count;
    return value;
}

template <typename T>
using IfIntegral = typename std::enable_if<std::is_integral<T>::value || std::is_enum<T>::value>::type;

template <typename T, typename = IfIntegral<T>> kiln_trt_value toValue(T integer) {
    kiln_trt_value value = valueOfKind(KILN_TRT_INT);
    value.integer = static_cast<int64_t>(integer);
    return value;
}

inline kiln_trt_value toValue(double real) {
    kiln_trt_value value = valueOfKind(KILN_TRT_FLOAT);
    value.real = real;
    return value;
}

// A count beyond `room` is passed on as one that the library refuses.
template <typename T> kiln_trt_value listValue(T const *items, int32_t count, int32_t room) {
    kiln_trt_value value = valueOfKind(KILN_TRT_DIMS, nullptr, count <= room && (items || !count) ? count : -1);
    for (int64_t i = 0; i < value.count; i++)
        value.dims[i] = items[i];
    return value;
}

inline kiln_trt_value toValue(kiln_trt_value const &value) { return value; }
inline kiln_trt_value toValue(char const *text) { return valueOfKind(text ? KILN_TRT_TEXT : KILN_TRT_NONE, text); }
inline kiln_trt_value toValue(nvinfer1::Dims const &dims) { return listValue(dims.d, dims.nbDims, dims.MAX_DIMS); }

inline kiln_trt_value toValue(nvinfer1::Permutation const &permutation) {
    return listValue(permutation.order, nvinfer1::Dims::MAX_DIMS, nvinfer1::Dims::MAX_DIMS);
}

inline kiln_trt_value toValue(nvinfer1::Weights const &weights) {
    kiln_trt_value value = valueOfKind(KILN_TRT_WEIGHTS, weights.values, weights.count);
    value.integer = static_cast<int64_t>(weights.type);
    return value;
}

inline kiln_trt_value addressValue(void const *address) { return toValue(reinterpret_cast<intptr_t>(address)); }

// A value that is not set, as after a failure, gives zeros, a null pointer, or Dims with nbDims of -1.
template <typename T, typename = IfIntegral<T>> void read(kiln_trt_value const &value, T &integer) {
    integer = static_cast<T>(value.integer);
}

inline void read(kiln_trt_value const &value, double &real) { real = value.real; }
inline void read(kiln_trt_value const &value, float &real) { real = static_cast<float>(value.real); }
inline void read(kiln_trt_value const &value, char const *&text) { text = static_cast<char const *>(value.data); }
inline void read(kiln_trt_value const &value, void *&address) { address = reinterpret_cast<void *>(value.integer); }

inline void read(kiln_trt_value const &value, kiln_trt_object *&object) {
    object = static_cast<kiln_trt_object *>(const_cast<void *>(value.data));
}

inline void read(kiln_trt_value const &value, nvinfer1::Dims &dims) {
    dims.nbDims = value.kind == KILN_TRT_DIMS && value.count <= dims.MAX_DIMS ? static_cast<int32_t>(value.count) : -1;
    for (int32_t i = 0; i < dims.nbDims; i++)
        dims.d[i] = static_cast<nvinfer1::KilnSize>(value.dims[i]);
}

inline void read(kiln_trt_value const &value, nvinfer1::Permutation &permutation) {
    for (int32_t i = 0; i < value.count && i < nvinfer1::Dims::MAX_DIMS; i++)
        permutation.order[i] = static_cast<int32_t>(value.dims[i]);
}

inline void read(kiln_trt_value const &value, nvinfer1::Weights &weights) {
    weights = {static_cast<nvinfer1::DataType>(value.integer), value.data, value.count};
}

template <typename Flag> uint32_t bitOf(Flag flag) { return 1U << static_cast<uint32_t>(flag); }

// ---- Reporting ----

// A failure goes to the error recorder if there is one, and otherwise to the logger.
class Reporter {
  public:
    explicit Reporter(nvinfer1::ILogger &logger) : mLogger(logger) {}
    Reporter(Reporter const &other) : mLogger(other.mLogger) { setRecorder(other.mRecorder); }
    Reporter &operator=(Reporter const &) = delete;
    ~Reporter() { setRecorder(nullptr); }

    nvinfer1::ILogger &logger() const { return mLogger; }
    kiln_trt_logger libraryLogger() const { return {KILN_LOG_VERBOSE, forward, &mLogger}; }
    nvinfer1::IErrorRecorder *recorder() const { return mRecorder; }

    void setRecorder(nvinfer1::IErrorRecorder *recorder) {
        if (recorder)
            recorder->incRefCount();
        if (mRecorder)
            mRecorder->decRefCount();
        mRecorder = recorder;
    }

    // Both return false if there is a failure.
    bool refuse(char const *message, nvinfer1::ErrorCode code = nvinfer1::ErrorCode::kUNSUPPORTED_STATE) const {
        if (mRecorder)
            mRecorder->reportError(code, message);
        else
            mLogger.log(nvinfer1::ILogger::Severity::kERROR, message);
        return false;
    }

    bool check(kiln_status status) const {
        if (!status)
            return true;
        refuse(kiln_status_message(status), codeOf(kiln_status_code(status)));
        kiln_status_free(status);
        return false;
    }

  private:
    static void forward(void *logger, kiln_log_level level, char const *message) noexcept {
        static_cast<nvinfer1::ILogger *>(logger)->log(static_cast<nvinfer1::ILogger::Severity>(level + 1), message);
    }

    static nvinfer1::ErrorCode codeOf(kiln_code code) {
        using nvinfer1::ErrorCode;
        switch (code) {
        case KILN_UNSUPPORTED: return ErrorCode::kUNSUPPORTED_STATE;
        case KILN_OUT_OF_MEMORY: return ErrorCode::kFAILED_ALLOCATION;
        case KILN_NO_DEVICE: return ErrorCode::kFAILED_INITIALIZATION;
        case KILN_DEVICE_FAULT: return ErrorCode::kFAILED_EXECUTION;
        case KILN_BAD_DATA: return ErrorCode::kFAILED_COMPUTATION;
        case KILN_CANCELLED: return ErrorCode::kUNSPECIFIED_ERROR;
        case KILN_INTERNAL: return ErrorCode::kINTERNAL_ERROR;
        default: return ErrorCode::kINVALID_ARGUMENT;
        }
    }

    nvinfer1::ILogger &mLogger;
    nvinfer1::IErrorRecorder *mRecorder = nullptr;
};

// ---- Handles ----

// It owns nothing. The members are public for the sake of the other classes, and are no part of TensorRT's API.
class Handle {
  public:
    Handle(kiln_trt_object *object, Reporter const &reporter) : mObject(object), mReporter(reporter) {}
    Handle(Handle const &) = delete;
    Handle &operator=(Handle const &) = delete;
    virtual ~Handle() = default;

    kiln_trt_value fetch(char const *property, char const *key = nullptr, int32_t index = 0) const {
        kiln_trt_value value;
        mReporter.check(kiln_trt_get(mObject, property, key, index, &value));
        return value;
    }

    template <typename T> T get(char const *property, char const *key = nullptr, int32_t index = 0) const {
        T result = T();
        read(fetch(property, key, index), result);
        return result;
    }

    template <typename T>
    bool set(char const *property, T const &to, char const *key = nullptr, int32_t index = 0) const {
        kiln_trt_value const value = toValue(to);
        return mReporter.check(kiln_trt_set(mObject, property, key, index, &value));
    }

    bool has(char const *property, int32_t index = 0) const { return fetch(property, nullptr, index).kind; }
    void clear(char const *property, int32_t index = 0) const {
        set(property, valueOfKind(KILN_TRT_NONE), nullptr, index);
    }

    // For a property that is a mask.
    template <typename Flag> bool getBit(char const *property, Flag flag) const {
        return get<uint32_t>(property) & bitOf(flag);
    }

    template <typename Flag> void setBit(char const *property, Flag flag, bool isOn) const {
        uint32_t const others = get<uint32_t>(property) & ~bitOf(flag);
        set(property, isOn ? others | bitOf(flag) : others);
    }

    kiln_trt_object *const mObject;
    Reporter const &mReporter;
};

// Something that the program deletes, and that has its own error recorder.
class Root {
  public:
    explicit Root(Reporter const &reporter) : mOwnReporter(reporter) {}
    Root(Root const &) = delete;
    virtual ~Root() = default;
    void destroy() noexcept { delete this; }
    void setErrorRecorder(nvinfer1::IErrorRecorder *recorder) noexcept { mOwnReporter.setRecorder(recorder); }
    nvinfer1::IErrorRecorder *getErrorRecorder() const noexcept { return mOwnReporter.recorder(); }

  protected:
    Reporter mOwnReporter;
};

class Owner : public Root, public Handle {
  public:
    Owner(kiln_trt_object *object, Reporter const &reporter) : Root(reporter), Handle(object, mOwnReporter) {}
    ~Owner() override { kiln_trt_release(mObject); }
};

} // namespace kiln_trt

#define KILN_TRT_GETTER(Type, function, property) \
    Type function() const noexcept { return get<Type>(property); }

// setName and getName
#define KILN_TRT_PROPERTY(Type, Name, property)                   \
    void set##Name(Type value) noexcept { set(property, value); } \
    KILN_TRT_GETTER(Type, get##Name, property)

// The same, for a setter that says whether it succeeded.
#define KILN_TRT_CHECKED_PROPERTY(Type, Name, property)                  \
    bool set##Name(Type value) noexcept { return set(property, value); } \
    KILN_TRT_GETTER(Type, get##Name, property)
