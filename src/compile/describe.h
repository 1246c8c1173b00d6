// A plan as the JSON of kiln_engine_describe.
#pragma once

#include "compile/pipeline.h"

void compiled_describe(Text *json, const CompiledModel *compiled);
