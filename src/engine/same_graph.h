// Holds a model against an engine's, from which it may differ only in the values of its weights.
#pragma once

#include "engine/model_weights.h"

// `other` has the weight's name, but perhaps not its type or shape.
typedef void (*WeightPairing)(void *argument, const ModelWeight *own, const kiln_tensor *other);

// Calls `pair` for each weight, and fails at the first other difference. It opens the other model's external files.
// All that it reads lasts as long as `own`.
void pair_weights(const ModelWeights *own, EngineSource *other, WeightPairing pair, void *argument);
