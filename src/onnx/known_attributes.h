// Refuses attributes that an operator does not have.
#pragma once

#include "onnx/proto.h"

// For a node of one of ONNX's own operators.
void onnx_check_attributes(const OnnxNode *node, int64_t opset);
// For any other, given its attributes with spaces between.
void onnx_check_listed_attributes(const OnnxNode *node, const char *list);
