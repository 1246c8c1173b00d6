// The table of operators. Each family, in ops/, lists its own rows.
#pragma once

#include "onnx/call.h"

enum { ANY_NUMBER = INT32_MAX };

// A node takes the newest row for its operator that is not above the model's opset.
struct OnnxRule {
    const char *name;
    int since;
    struct {
        int min, max;
    } inputs;
    // Returns the first output, or NULL if it has set that itself. Others are set with call_give.
    Node *(*lower)(const OnnxCall *c);
    int variant;            // for a function that serves several operators
    const char *note;       // a limit or a choice, for docs/operators.md
    const char *attributes; // outside ONNX's own operators: those that it has, with spaces between; NULL for none
};

typedef struct {
    const char *title;
    const OnnxRule *rules;
    int count;
    const char *domain; // NULL for ONNX's own operators; the others take no notice of opsets
} OnnxFamily;

// TensorRT finds a plugin by its name alone, so exporters put one in whatever domain they like.
#define ANY_DOMAIN "*"
#define ANY_ATTRIBUTES "*"

#define ONNX_FAMILIES(X) \
    X(arithmetic)        \
    X(activations)       \
    X(conversions)       \
    X(sources)           \
    X(shapes)            \
    X(slices)            \
    X(indexing)          \
    X(reductions)        \
    X(norms)             \
    X(matmuls)           \
    X(convolutions)      \
    X(pools)             \
    X(resizing)          \
    X(attention)         \
    X(recurrent)         \
    X(control)           \
    X(sequences)         \
    X(einsum)            \
    X(algebra)           \
    X(sampling)          \
    X(nms)               \
    X(counting)          \
    X(signals)           \
    X(random)            \
    X(stateful)          \
    X(bit_packing)       \
    X(blocks)            \
    X(unlisted)          \
    X(ms_attention)      \
    X(ms_group_query)    \
    X(ms_fusions)        \
    X(ms_quantized)      \
    X(ms_low_bit)        \
    X(trt_quantization)  \
    X(trt_nms)           \
    X(trt_sampling)

#define DECLARE_FAMILY(name) extern const OnnxFamily onnx_##name;
ONNX_FAMILIES(DECLARE_FAMILY)

// Fills im->rules and im->functions.
void onnx_index_operators(Import *im, const OnnxModel *onnx);
// Fails with a list of all the operators in the model that are in neither.
void onnx_check_operators(Import *im, const OnnxModel *onnx);

// What lowers a node. One member at most is set.
typedef struct {
    const kiln_plugin_operator *custom;
    const OnnxFunction *function;
    const OnnxRule *rule;
} OnnxMeaning;

// NULL if Kiln has no such operator.
const OnnxRule *onnx_find_rule(const Import *im, const OnnxNode *node, int64_t opset);
OnnxMeaning onnx_find_meaning(const Import *im, const OnnxNode *node, int64_t opset);
