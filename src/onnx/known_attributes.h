// Refuses attributes that an operator does not have.
#pragma once

#include "onnx/proto.h"

// For a node of one of ONNX's own operators.
void onnx_check_attributes(const OnnxNode *node, int64_t opset);
