// Lowers the nodes that a plugin implements.
#pragma once

#include "onnx/call.h"

// NULL if no plugin has the node's operator.
const kiln_plugin_operator *onnx_find_custom(const Import *im, const OnnxNode *node);
void onnx_lower_custom(const OnnxCall *c, const kiln_plugin_operator *custom);
