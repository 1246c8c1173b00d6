// TensorRT's ONNX parser, over Kiln. Each node becomes one layer, and keeps its meaning in ONNX.
#pragma once

#include "NvInfer.h"

#include <deque>

#define NV_ONNX_PARSER_MAJOR 0
#define NV_ONNX_PARSER_MINOR 1
#define NV_ONNX_PARSER_PATCH 0
static constexpr int32_t NV_ONNX_PARSER_VERSION = 100;
inline int getNvOnnxParserVersion() noexcept { return NV_ONNX_PARSER_VERSION; }

using SubGraph_t = std::pair<std::vector<size_t>, bool>;
using SubGraphCollection_t = std::vector<SubGraph_t>;

namespace nvonnxparser {

enum class ErrorCode : int {
    kSUCCESS,
    kINTERNAL_ERROR,
    kMEM_ALLOC_FAILED,
    kMODEL_DESERIALIZE_FAILED,
    kINVALID_VALUE,
    kINVALID_GRAPH,
    kINVALID_NODE,
    kUNSUPPORTED_GRAPH,
    kUNSUPPORTED_NODE,
    kUNSUPPORTED_NODE_ATTR,
    kUNSUPPORTED_NODE_INPUT,
    kUNSUPPORTED_NODE_DATATYPE,
    kUNSUPPORTED_NODE_DYNAMIC,
    kUNSUPPORTED_NODE_SHAPE,
    kREFIT_FAILED
};
// They choose among TensorRT's ways to run a node, which changes nothing here.
enum class OnnxParserFlag : int32_t { kNATIVE_INSTANCENORM, kENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA };
using OnnxParserFlags = uint32_t;

// The description names the nodes at fault.
class IParserError {
  public:
    explicit IParserError(kiln_status status)
        : mCode(kiln_status_code(status)), mDescription(kiln_status_message(status)) {}

    ErrorCode code() const noexcept {
        switch (mCode) {
        case KILN_IO_ERROR: return ErrorCode::kMODEL_DESERIALIZE_FAILED;
        case KILN_OUT_OF_MEMORY: return ErrorCode::kMEM_ALLOC_FAILED;
        case KILN_UNSUPPORTED: return ErrorCode::kUNSUPPORTED_NODE;
        default: return ErrorCode::kINVALID_GRAPH;
        }
    }

    char const *desc() const noexcept { return mDescription.c_str(); }
    char const *file() const noexcept { return ""; }
    char const *func() const noexcept { return ""; }
    int line() const noexcept { return 0; }
    int node() const noexcept { return -1; }
    char const *nodeName() const noexcept { return ""; }
    char const *nodeOperator() const noexcept { return ""; }
    char const *const *localFunctionStack() const noexcept { return nullptr; }
    int32_t localFunctionStackSize() const noexcept { return 0; }

  private:
    kiln_code mCode;
    std::string mDescription;
};

// What the two readers of models have in common.
class KilnReader {
  public:
    explicit KilnReader(nvinfer1::ILogger &logger) : mReporter(logger) {}
    virtual ~KilnReader() = default;
    void destroy() noexcept { delete this; }

    int getNbErrors() const noexcept { return static_cast<int>(mErrors.size()); }
    IParserError const *getError(int index) const noexcept {
        return index >= 0 && index < getNbErrors() ? &mErrors[static_cast<size_t>(index)] : nullptr;
    }
    void clearErrors() noexcept { mErrors.clear(); }

  protected:
    bool check(kiln_status status) {
        if (status)
            mErrors.emplace_back(status);
        return mReporter.check(status);
    }

  private:
    kiln_trt::Reporter mReporter;
    std::deque<IParserError> mErrors;
};

// The network keeps its own copy of the model, so the parser may go first.
class IParser : public KilnReader {
  public:
    IParser(nvinfer1::INetworkDefinition &network, nvinfer1::ILogger &logger) : KilnReader(logger), mNetwork(network) {}

    bool parse(void const *model, size_t size, char const *path = nullptr) noexcept {
        return load(model ? model : "", model ? size : 0, path);
    }

    bool parseFromFile(char const *path, int /* verbosity */) noexcept { return load(nullptr, 0, path); }
    bool parseWithWeightDescriptors(void const *model, size_t size) noexcept { return parse(model, size); }
    bool supportsOperator(char const *name) const noexcept { return kiln_trt_supports_operator(name); }

    // A model is taken whole or not at all, so it has one subgraph or none.
    bool supportsModelV2(void const *model, size_t size, char const *path = nullptr) noexcept {
        return parse(model, size, path);
    }
    int64_t getNbSubgraphs() noexcept { return !mNodes.empty(); }
    bool isSubgraphSupported(int64_t index) noexcept { return index >= 0 && index < getNbSubgraphs(); }

    int64_t *getSubgraphNodes(int64_t index, int64_t &count) noexcept {
        count = isSubgraphSupported(index) ? static_cast<int64_t>(mNodes.size()) : 0;
        return mNodes.data();
    }

    bool supportsModel(void const *model, size_t size, SubGraphCollection_t &subgraphs,
                       char const *path = nullptr) noexcept {
        if (!parse(model, size, path))
            return false;
        subgraphs.emplace_back(std::vector<size_t>(mNodes.begin(), mNodes.end()), true);
        return true;
    }

    void setFlags(OnnxParserFlags flags) noexcept { mFlags = flags; }
    OnnxParserFlags getFlags() const noexcept { return mFlags; }
    void setFlag(OnnxParserFlag flag) noexcept { mFlags |= kiln_trt::bitOf(flag); }
    void clearFlag(OnnxParserFlag flag) noexcept { mFlags &= ~kiln_trt::bitOf(flag); }
    bool getFlag(OnnxParserFlag flag) const noexcept { return mFlags & kiln_trt::bitOf(flag); }

    char const *const *getUsedVCPluginLibraries(int64_t &count) const noexcept {
        count = 0;
        return nullptr;
    }

    nvinfer1::ITensor const *getLayerOutputTensor(char const *node, int64_t index) noexcept {
        for (int32_t i = 0; node && i < mNetwork.getNbLayers(); i++)
            if (!std::strcmp(mNetwork.getLayer(i)->getName(), node))
                return mNetwork.getLayer(i)->getOutput(static_cast<int32_t>(index));
        return nullptr;
    }

  private:
    bool load(void const *model, size_t size, char const *path) {
        int32_t const before = mNetwork.getNbLayers();
        bool const isParsed = check(kiln_trt_parse(mNetwork.mObject, model, size, path));
        mNodes.clear();
        while (static_cast<int32_t>(mNodes.size()) < mNetwork.getNbLayers() - before)
            mNodes.push_back(static_cast<int64_t>(mNodes.size()));
        return isParsed;
    }

    nvinfer1::INetworkDefinition &mNetwork;
    std::vector<int64_t> mNodes; // the numbers of the last model's
    OnnxParserFlags mFlags = 1;
};

inline IParser *createParser(nvinfer1::INetworkDefinition &network, nvinfer1::ILogger &logger) noexcept {
    return new IParser(network, logger);
}

// It gives the refitter all the weights of a model with the engine's graph. refitCudaEngine then applies them.
class IParserRefitter : public KilnReader {
  public:
    IParserRefitter(nvinfer1::IRefitter &refitter, nvinfer1::ILogger &logger)
        : KilnReader(logger), mRefitter(refitter) {}

    bool refitFromBytes(void const *model, size_t size, char const *path = nullptr) noexcept {
        return check(kiln_trt_take_model(mRefitter.mObject, model ? model : "", model ? size : 0, path));
    }
    bool refitFromFile(char const *path) noexcept {
        return check(kiln_trt_take_model(mRefitter.mObject, nullptr, 0, path));
    }

  private:
    nvinfer1::IRefitter &mRefitter;
};

inline IParserRefitter *createParserRefitter(nvinfer1::IRefitter &refitter, nvinfer1::ILogger &logger) noexcept {
    return new IParserRefitter(refitter, logger);
}

} // namespace nvonnxparser
