// ONNX Runtime's compiled models, in which a node EPContext stands for each part and holds or names its engine.
#pragma once

#include "settings.h"

// Whether it is such a node, and Kiln's.
bool is_context_node(const OrtNode *node);
kiln_engine *context_node_load(const OrtGraph *graph, const OrtNode *node, const Settings *settings);
// Saves the engine of a fused node. `number` tells it from the model's other engines.
OrtNode *context_node_create(const OrtGraph *graph, const OrtNode *fused, const kiln_engine *engine, int number,
                             const Settings *settings);
