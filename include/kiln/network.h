/* Building a model node by node, and reading or changing one that was loaded. A network is an ONNX model.
 *
 * Graphs, nodes and values belong to their network, and so does all that these calls return. A network serves one
 * thread at a time. A call that fails changes nothing. Nodes that no output needs are left out of the model. */
#ifndef KILN_NETWORK_H
#define KILN_NETWORK_H

#include <kiln/precision.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_network kiln_network;
typedef struct kiln_graph kiln_graph; /* the network's main graph, or the body of an If, Loop or Scan */
typedef struct kiln_node kiln_node;
typedef struct kiln_value kiln_value; /* an input, a constant, or an output of a node */

/* ---- Networks ---- */

/* An empty network with this version of ONNX's own operators. Of the options, which may be NULL, these three calls
 * use only the plugins. */
KILN_API kiln_status kiln_network_create(int opset, const kiln_options *options, kiln_network **network);
/* Reads an ONNX model, of which the network keeps its own copy. Fails if it has operators that Kiln lacks. */
KILN_API kiln_status kiln_network_load(const char *model_path, const kiln_options *options, kiln_network **network);
/* External data is looked for beside `model_path`, which may be NULL. */
KILN_API kiln_status kiln_network_load_from_memory(const void *model, size_t size, const char *model_path,
                                                   const kiln_options *options, kiln_network **network);
KILN_API void kiln_network_destroy(kiln_network *network);

KILN_API kiln_graph *kiln_network_graph(kiln_network *network);
KILN_API int kiln_network_opset(const kiln_network *network);

/* As kiln_engine_build. The engine needs neither the network nor its borrowed constants afterwards. */
KILN_API kiln_status kiln_network_build(kiln_network *network, const kiln_options *options, kiln_engine **engine);
/* Hands the ONNX model to `write`, piece by piece. The external data of a loaded model stays external. */
KILN_API kiln_status kiln_network_serialize(kiln_network *network, kiln_write_fn write, void *user);

/* Sets an entry of the model's metadata_props, which its engines keep. */
KILN_API kiln_status kiln_network_set_metadata(kiln_network *network, const char *key, const char *value);
/* Reads such an entry from an engine. `*value` has `*size` bytes and no terminator, or is NULL if there is none. */
KILN_API kiln_status kiln_engine_metadata(const kiln_engine *engine, const char *key, const char **value, size_t *size);

/* ---- Describing a node. Callers fill these two structures, so they will never gain a field. ---- */

/* Numbered as in ONNX. */
typedef enum {
    KILN_ATTRIBUTE_FLOAT = 1,
    KILN_ATTRIBUTE_INT = 2,
    KILN_ATTRIBUTE_STRING = 3,
    KILN_ATTRIBUTE_TENSOR = 4,
    KILN_ATTRIBUTE_GRAPH = 5,
    KILN_ATTRIBUTE_FLOATS = 6,
    KILN_ATTRIBUTE_INTS = 7,
    KILN_ATTRIBUTE_STRINGS = 8
} kiln_attribute_kind;

typedef struct {
    const char *name;
    kiln_attribute_kind kind;
    int64_t count; /* the items of a list, or the bytes of a STRING; unused for the other kinds */
    /* By kind: floats, int64_t values, characters, a kiln_tensor, the kiln_graph itself, or for STRINGS an array of
     * pointers to terminated strings. */
    const void *data;
} kiln_attribute;

typedef struct {
    const char *op_type;
    const char *domain; /* NULL or "" for ONNX's own */
    int opset;          /* of ONNX's own operators; 0 for the network's. A node of another is written as a function. */
    const char *name;   /* for reports and "layer-precision"; may be NULL */
    int input_count;
    kiln_value *const *inputs; /* of this graph or of one around it; NULL for one that is left out */
    int output_count;
    const char *const *output_names; /* "" for one that is left out. Without a name or the array, Kiln chooses. */
    int attribute_count;
    const kiln_attribute *attributes;
} kiln_node_spec;

/* Succeeds if Kiln has the operator with these attributes, and otherwise says why not. It looks at neither the inputs
 * nor attributes' values: to check those too, add the node and call kiln_node_check. */
KILN_API kiln_status kiln_network_supports(kiln_network *network, const kiln_node_spec *spec);

/* ---- Graphs ---- */

/* A body that may read the values of `outer`, for one attribute of one node there. After that it cannot change. */
KILN_API kiln_status kiln_graph_create(kiln_graph *outer, kiln_graph **body);

/* A size of -1 is dynamic. `size_names`, or any of its items, may be NULL; it names dynamic sizes as ONNX's dim_param
 * does. A rank of -1 leaves the shape unstated. In a body, a `dtype` of 0 leaves the type unstated. */
KILN_API kiln_status kiln_graph_add_input(kiln_graph *graph, const char *name, kiln_dtype dtype, int rank,
                                          const int64_t *shape, const char *const *size_names, kiln_value **value);

typedef enum {
    KILN_COPY = 0,
    KILN_BORROW = 1 /* the caller keeps the data, unchanged, for as long as it makes calls on the network */
} kiln_ownership;

/* The name may be NULL. Here and in an attribute, elements narrower than a byte are packed, as in ONNX's files. */
KILN_API kiln_status kiln_graph_add_constant(kiln_graph *graph, const kiln_tensor *tensor, kiln_ownership ownership,
                                             kiln_value **value);
/* Copies the description. Fails as kiln_network_supports does. */
KILN_API kiln_status kiln_graph_add_node(kiln_graph *graph, const kiln_node_spec *spec, kiln_node **node);
/* Replaces the list of outputs. */
KILN_API kiln_status kiln_graph_set_outputs(kiln_graph *graph, int count, kiln_value *const *outputs);

/* In the order in which they were added; NULL if `index` is out of range. */
KILN_API kiln_value *kiln_graph_input(const kiln_graph *graph, int index);
KILN_API kiln_value *kiln_graph_output(const kiln_graph *graph, int index);
KILN_API kiln_node *kiln_graph_node(const kiln_graph *graph, int index);

/* ---- Nodes ---- */

/* The node as it is now. Attributes of kinds that are not listed above are left out. */
KILN_API kiln_status kiln_node_describe(kiln_node *node, const kiln_node_spec **spec);
/* NULL if `index` is out of range, or the output is left out. */
KILN_API kiln_value *kiln_node_output(const kiln_node *node, int index);
/* Succeeds if Kiln can compute the node, with its inputs' types and shapes, and otherwise says why not. */
KILN_API kiln_status kiln_node_check(kiln_node *node);
KILN_API kiln_status kiln_node_set_name(kiln_node *node, const char *name);
KILN_API kiln_status kiln_node_set_input(kiln_node *node, int index, kiln_value *value);

/* ---- Values ---- */

/* Its name, type and shape, which are inferred when they are first asked for. Fails if a node on the way is invalid,
 * or reads an input whose shape is unstated; or if the value is no tensor. */
KILN_API kiln_status kiln_value_info(kiln_value *value, const kiln_tensor_info **info);
KILN_API const char *kiln_value_name(const kiln_value *value);
/* The main graph's inputs and outputs need distinct names. Any other value whose name is taken gets a suffix. */
KILN_API kiln_status kiln_value_set_name(kiln_value *value, const char *name);
/* Gives an input another type and shape, as in kiln_graph_add_input. */
KILN_API kiln_status kiln_value_set_type(kiln_value *input, kiln_dtype dtype, int rank, const int64_t *shape,
                                         const char *const *size_names);
/* Puts `with` in the place of `value` wherever that is read, in bodies too, or is an output. Both belong to the main
 * graph. An input that is replaced is no longer among the graph's. */
KILN_API kiln_status kiln_value_replace(kiln_value *value, kiln_value *with);
/* NULL for an input or a constant. */
KILN_API kiln_node *kiln_value_producer(const kiln_value *value);
/* The data of a constant, packed as it is given; `*tensor` is NULL for any other value. */
KILN_API kiln_status kiln_value_constant(kiln_value *value, const kiln_tensor **tensor);

#ifdef __cplusplus
}
#endif
#endif
