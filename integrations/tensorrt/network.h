// A network of TensorRT's layers. A layer may change after it is added, so it is lowered to ONNX nodes only when a
// shape is asked for or the engine is built, and again if it or a layer before it has changed. Kiln drops the earlier
// nodes.
#pragma once

#include "object.h"

#include <kiln/network.h>

enum { LAYER_OPSET = 23 };
enum { EXPLICIT_BATCH = 1 << 0, STRONGLY_TYPED = 1 << 1 };

typedef struct Network Network;
typedef struct Layer Layer;
typedef struct Lowering Lowering;

typedef struct {
    Object object;
    Network *network;
    Layer *producer; // NULL for an input, or for a constant of a parsed model
    bool is_input, is_output;
    kiln_dtype declared; // of an input
    kiln_value *value;   // NULL until its layer is lowered
    // Of a parsed output, from the import of the whole model. That can settle a rank that no single node shows.
    const kiln_tensor_info *imported;
    int64_t stamp; // the network's `edits` when its value or shape last changed
} Tensor;

typedef VEC(Tensor *) TensorList;

// One of TensorRT's LayerTypes.
typedef struct {
    Class class;
    int type;
    struct {
        int min, max;
    } inputs;
    kiln_value *(*lower)(Lowering *l); // returns the first output
    bool has_second_output;
    bool needs_explicit_batch;
} LayerKind;

// The constant that was made of one of a layer's properties.
typedef struct {
    const char *property;
    kiln_value *value;
} LayerWeights;

struct Layer {
    Object object;
    Network *network;
    const LayerKind *kind;
    int type;
    TensorList inputs, outputs;
    kiln_node *node;           // if it was parsed
    VEC(LayerWeights) weights; // as of its last lowering
    // Values of the network's `edits`.
    int64_t changed, lowered, checked;
    int64_t visit;
    bool has_warned;
};

struct Network {
    Object object;
    Log log;
    uint32_t flags;
    kiln_network *onnx;
    TensorList inputs, outputs, tensors;
    VEC(Layer *) layers;
    bool is_parsed;
    bool is_reshaped, is_rewired; // since then: an input has another shape, or a parsed layer another input
    // With an implicit batch, each ONNX value has an axis in front that TensorRT's calls do not see.
    bool is_implicit;
    int64_t edits;           // counts the changes to what has been lowered
    int64_t visits;          // counts the walks over the layers
    VEC(const char *) notes; // the keys of the metadata that builds have set
};

extern const Class network_class, tensor_class, layer_class;

static inline kiln_graph *graph_of(const Network *network) { return kiln_network_graph(network->onnx); }
static inline const char *name_of(const void *object) { return text_of((void *)object, "name"); }

// ---- network.c ----

// Takes over `onnx`, in which all the inputs and layers so far have to be made again.
void network_replace_onnx(Network *network, kiln_network *onnx);
// Whether nothing in it rules out an implicit batch, which TensorRT 8 gives a network without flags and 10 does not.
bool network_may_be_implicit(const Network *network);
void network_make_implicit(Network *network);
// Makes every layer out of date.
void network_touch_layers(Network *network);

// ---- tensor.c ----

Tensor *tensor_create(Network *network, Layer *producer, const char *name);
// Makes the input's value, or gives it the input's present shape.
void tensor_declare(Tensor *input);
void tensor_mark_output(Tensor *tensor, bool is_output);
// Of its value, which it brings up to date.
const kiln_tensor_info *tensor_info(Tensor *tensor);
// Before any conversion that was asked for it as an input or output.
kiln_dtype tensor_own_dtype(Tensor *tensor);

// ---- shape_tensors.c ----

// Whether it is an input of a few integers, whose values decide some tensor's sizes.
bool tensor_is_shape_input(Tensor *input);
// For each output, whether its sizes follow from the inputs' shapes and from the values that the profile, which may be
// NULL, has bounds for. All false if it has none. The list ends with the CATCH.
const bool *outputs_sized_by_shape_inputs(Network *network, const Object *profile);

// ---- layer.c ----

Layer *layer_create(Network *network, const LayerKind *kind, const char *name);
// Brings the layer and those before it up to date.
void layer_update(Layer *layer);
// The type that was asked for one of its outputs, or 0.
kiln_dtype layer_output_type(const Layer *layer, int index);
