// Reads an ONNX model and lowers it to the core operators.
#pragma once

#include "base/shape_range.h"
#include "ir/graph.h"

// In a saved model, the tensors that a weight is decoded from have its name, then this, then their part.
#define ONNX_PART_MARK "/kiln/"

typedef struct {
    Bytes model;
    // Returns the whole of an external data file, by the name that the model gives it, or fails.
    // Constants point into these bytes and into `model`, so both must outlive the graph.
    Bytes (*open_external)(void *argument, const char *location);
    void *argument;
    const ShapeRange *ranges; // one profile
    int n_ranges;
    const kiln_plugin_operator *const *custom; // operators from plugins, which come before all others
    int n_custom;
    const char *const *state_patterns; // values of the option "state"
    int n_state_patterns;
    bool was_accepted; // an engine was built from it, so it is not refused now for an attribute that means nothing
} OnnxSource;

// Fills model->main and the names. Each size of an input is a constant, or just a symbol whose limits and typical value
// come from the ranges. Fails with all the unsupported operators listed at once.
void onnx_import(Model *model, const OnnxSource *source);

// The path of `location`, which must resolve inside the model's folder, or inside the one that its file links into.
const char *onnx_find_external(Arena *arena, const char *model_path, const char *location);
