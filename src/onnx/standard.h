// Lowers an operator of another domain as the standard one that it amounts to.
#pragma once

#include "onnx/call.h"

enum { MOST_STANDARD_INPUTS = 9, MOST_STANDARD_ATTRIBUTES = 8, MOST_STANDARD_OUTPUTS = 4 };

typedef struct {
    const char *op_type;
    Node *in[MOST_STANDARD_INPUTS]; // NULL for one that is left out
    OnnxAttribute attributes[MOST_STANDARD_ATTRIBUTES];
    bool inherits;      // it also has the node's own attributes, where those above do not replace them
    bool gives_outputs; // its outputs after the first are the node's
    Node **outputs;     // or, if this is not NULL, all of them go here
    int opset;          // 0 for the newest
} StandardCall;

// Returns the first output.
Node *call_standard(const OnnxCall *c, const StandardCall *standard);
#define STANDARD(c, ...) call_standard(c, &(StandardCall){__VA_ARGS__})

static inline OnnxAttribute int_attribute(const char *name, int64_t value) {
    return (OnnxAttribute){.name = name, .kind = ATTRIBUTE_INT, .i = value};
}

static inline OnnxAttribute float_attribute(const char *name, float value) {
    return (OnnxAttribute){.name = name, .kind = ATTRIBUTE_FLOAT, .f = value};
}

static inline OnnxAttribute ints_attribute(const char *name, IntList values) {
    return (OnnxAttribute){.name = name, .kind = ATTRIBUTE_INTS, .ints = values};
}

static inline OnnxAttribute text_attribute(const char *name, const char *text) {
    return (OnnxAttribute){.name = name, .kind = ATTRIBUTE_STRING, .s = {text, strlen(text)}};
}

// Each fails with KILN_UNSUPPORTED, by name, if the node has the input, or has the attribute at another value.
void refuse_input(const OnnxCall *c, int index, const char *name);
void refuse_unless(const OnnxCall *c, const char *attribute, int64_t usual);

// An optional vector, added along the last axis.
Node *add_optional(const OnnxCall *c, Node *y, int index);
