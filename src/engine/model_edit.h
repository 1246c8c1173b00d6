// Gives the tensors that a model stores other data, without copying the data of those that stay.
#pragma once

#include "engine/engine_source.h"
#include "onnx/proto.h"

#include <kiln/precision.h>

// A weight's name, and then one of these, is the name of its stored form or of a step's result.
#define STORED_PART ONNX_PART_MARK "stored"
#define STEP_PART ONNX_PART_MARK "step"

// An ONNX node that reads the result of the one before it.
typedef struct {
    const char *op_type;
    const kiln_tensor *operand; // its second input, or NULL
    DType to;                   // of a Cast; or what the operand is cast to first; or 0
    const int *permutation;     // of a Transpose; else NULL
    int rank;                   // of the permutation
} DecodeStep;

// What stands for a tensor: `stored`, or what the steps make of that. All data is in the form of ONNX's raw_data.
typedef struct {
    kiln_tensor stored;
    Shared *owner; // of its data; may be NULL if that outlives the new source
    VEC(DecodeStep) steps;
    const char *whole; // if the tensor is the stored part of a weight, and all of that is replaced: the weight's name
} Replacement;

// Is shown each dense initializer and Constant node of the graph and its bodies. `tensor->data` is NULL where the data
// is missing or malformed, as that of an unused one may be. `place` is where its message starts in the model. Returns
// NULL to leave the tensor as it is.
typedef const Replacement *(*TensorEditor)(void *argument, const kiln_tensor *tensor, const void *place);

// Whether the name is one that a replacement has given to a part of one of these weights.
bool is_part_of(const Table *weights, const char *name);
// Reads the files that the source has, and opens no others.
TensorReader source_reader(Arena *arena, const EngineSource *source);
// Its data is NULL where that is missing or malformed.
kiln_tensor tensor_if_readable(const TensorReader *reader, Bytes message, const char *name);

// A source whose model has each large tensor as an external file, which is a part of what `source` or a replacement
// holds. So it keeps no data that was replaced.
EngineSource *model_edit(Arena *arena, const EngineSource *source, TensorEditor editor, void *argument);
