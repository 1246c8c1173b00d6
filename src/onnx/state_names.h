// Which inputs and outputs the option "state" pairs.
#pragma once

#include "onnx/import.h"

// Fails unless it is INPUT=OUTPUT, with one * on each side or with none.
void state_pattern_check(const char *pattern);
// Fills model->states with the inputs that the patterns name, and the names of their outputs.
void states_find_inputs(Model *model, int n_inputs, const OnnxSource *source);
// Once the graph is built. Fails if an output is missing, or could never be its input's next value.
void states_find_outputs(Model *model);
