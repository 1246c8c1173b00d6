// What to do about an operator that Kiln lacks.
#pragma once

#include "onnx/proto.h"

#define TEXT_ADVICE "Kiln has no strings; prepare text before the model, and give it numbers"

// NULL if there is nothing to say.
const char *onnx_advice(const OnnxNode *node);
