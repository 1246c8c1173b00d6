// The source that is saved for an engine: each weight is only as wide as the engine reads it.
#pragma once

#include "compile/pipeline.h"

// A source from which this device gets the same layers and the same weights, bit for bit. It is the engine's own if
// there is no smaller one, and otherwise lasts as long as both `arena` and the engine.
EngineSource *lean_source(Arena *arena, const CompiledModel *compiled);
