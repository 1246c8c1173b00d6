// Branches, for operators whose result's rank depends on a size.
#pragma once

#include "onnx/call.h"

// Gives the node's output and the rest of its graph once for each side of the condition, if their outputs then agree in
// rank; or for one side alone, if the other is invalid. Failing that, with `follows_declaration`, it takes the side
// that gives the model's outputs their declared ranks. Returns false, having added nothing, if none of this applies.
bool lower_either(const OnnxCall *c, Dim condition, Node *(*lower)(const OnnxCall *c, bool holds),
                  bool follows_declaration);
