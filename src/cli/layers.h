// An engine's description, for people. `times` may be NULL where it has not been run.
#pragma once

#include "cli/session.h"

#include <kiln/inspect.h>

// Such as "float32 batch x 3 x 224".
const char *type_text(const kiln_tensor_info *tensor);
// The layer's ONNX operators, such as "Conv+Add+Relu".
const char *operators_text(const kiln_layer_info *layer);

void print_layers(const kiln_engine_info *info, const Series *times);
// For chrome://tracing and Perfetto: the layers' median times, laid end to end.
void write_trace(const char *path, const kiln_engine_info *info, const Series *times);
void write_page(const char *path, const char *title, const kiln_engine *engine, const Series *times);
