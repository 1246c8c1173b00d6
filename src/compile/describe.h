// A compiled model, told to people.
#pragma once

#include "compile/pipeline.h"

// The JSON of kiln_engine_describe.
void compiled_describe(Text *json, const CompiledModel *compiled);
// Lists the layers at KILN_LOG_VERBOSE, and sums up at KILN_LOG_INFO.
void compiled_log(const CompiledModel *compiled);
