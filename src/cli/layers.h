// An engine's description, for people. `times` may be NULL where it has not been run.
#pragma once

#include "cli/json.h"
#include "cli/session.h"

// Such as "float32 batch x 3 x 224".
const char *type_text(const Json *tensor);
// The layer's ONNX operators, such as "Conv+Add+Relu".
const char *operators_text(const Json *layer);

void print_layers(const Json *description, const Series *times);
// For chrome://tracing and Perfetto: the layers' median times, laid end to end.
void write_trace(const char *path, const Json *description, const Series *times);
void write_page(const char *path, const char *title, const kiln_engine *engine, const Series *times);
