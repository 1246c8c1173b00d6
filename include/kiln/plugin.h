/* Custom operators. A plugin is a shared library that defines kiln_plugin_entry, and is loaded with the option
 * "plugin". It needs only this header, and does not link with Kiln.
 *
 * An operator is a pure function of its inputs and attributes, and may be called from several threads at once.
 * Its calls return NULL on success, and otherwise a message, which must stay valid until the thread's next call. They
 * must not throw. All that they are passed, sizes included, belongs to Kiln and lasts until they return. */
#ifndef KILN_PLUGIN_H
#define KILN_PLUGIN_H

#include <kiln/kiln.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A plugin that was compiled for an earlier version keeps working: later ones only add fields, at the ends of
 * kiln_plugin_node, kiln_plugin_call, kiln_plugin_operator and kiln_plugin. */
#define KILN_PLUGIN_VERSION 1

/* An attribute of the ONNX node. Only the pointer for its kind is set, and a single value is a list of one. */
typedef struct {
    const char *name;
    int64_t count;
    const int64_t *integers;
    const float *floats;
    const char *text; /* `count` bytes, then a zero */
} kiln_plugin_attribute;

/* ---- While an engine is built or loaded ---- */

/* A size that may depend on the shapes that the engine is run with. It is just `value` if `expression` is NULL. */
typedef struct {
    int64_t value;
    const void *expression;
} kiln_plugin_size;

typedef enum {
    KILN_PLUGIN_ADD = 0,
    KILN_PLUGIN_SUBTRACT = 1,
    KILN_PLUGIN_MULTIPLY = 2,
    KILN_PLUGIN_DIVIDE = 3, /* rounds down */
    KILN_PLUGIN_MIN = 4,
    KILN_PLUGIN_MAX = 5
} kiln_plugin_arithmetic;

/* The element type and shape of an input or output. */
typedef struct {
    kiln_dtype dtype;
    int rank;
    kiln_plugin_size shape[KILN_MAX_RANK];
} kiln_plugin_type;

/* One use of the operator in the model. */
typedef struct kiln_plugin_node kiln_plugin_node;
struct kiln_plugin_node {
    int attribute_count, input_count, output_count;
    const kiln_plugin_attribute *attributes;
    const kiln_plugin_type *inputs;
    kiln_plugin_type *outputs;  /* for the operator to fill */
    kiln_plugin_size workspace; /* bytes of scratch memory for a call; 0 unless the operator sets it */

    /* Arithmetic on sizes. If it fails, as by overflow, so does the build once `configure` returns. */
    kiln_plugin_size (*compute)(kiln_plugin_node *node, kiln_plugin_arithmetic how, kiln_plugin_size a,
                                kiln_plugin_size b);
    /* Refuses the model, or the shapes of a run, unless the two are equal. `message` is copied. */
    void (*require_equal)(kiln_plugin_node *node, kiln_plugin_size a, kiln_plugin_size b, const char *message);
};

/* ---- While it runs ---- */

/* Dense and row-major, in the device's memory. An input must not be written, and an output arrives holding anything. */
typedef struct {
    kiln_dtype dtype;
    int rank;
    int64_t shape[KILN_MAX_RANK];
    void *data;
} kiln_plugin_tensor;

typedef struct {
    int attribute_count, input_count, output_count;
    const kiln_plugin_attribute *attributes;
    const kiln_plugin_tensor *inputs, *outputs; /* no output overlaps another tensor, and not all outputs are empty */
    void *workspace;                            /* it arrives holding anything */
    void *stream;                               /* a cudaStream_t; NULL on the CPU */
} kiln_plugin_call;

typedef struct {
    const char *domain; /* NULL for any; "" for ONNX's own */
    const char *name;   /* the node's op_type; it takes the place of a standard operator of that name */
    /* Checks the inputs and attributes, and sets the outputs' types and shapes. It may be called many times for a
     * node, while building and again while loading. */
    const char *(*configure)(kiln_plugin_node *node);
    /* Does the work on the calling thread. This or the next may be NULL. */
    const char *(*run_cpu)(const kiln_plugin_call *call);
    /* Queues the work on the stream, which may be capturing: it must not allocate or wait. */
    const char *(*enqueue_cuda)(const kiln_plugin_call *call);
} kiln_plugin_operator;

typedef struct {
    int version; /* KILN_PLUGIN_VERSION */
    int operator_count;
    const kiln_plugin_operator *const *operators;
} kiln_plugin;

/* The plugin defines this. What it returns must last as long as the process. */
KILN_API const kiln_plugin *kiln_plugin_entry(void);

#ifdef __cplusplus
}
#endif
#endif
