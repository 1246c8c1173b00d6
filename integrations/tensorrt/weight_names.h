// TensorRT knows weights by a name of their own, or by a layer and a role. A note ties those to the model's tensors.
#pragma once

#include "engine.h"
#include "network.h"

#define WEIGHT_NAMES_NOTE "weight_names"

// TensorRT's WeightsRole.
enum { ROLE_KERNEL, ROLE_BIAS, ROLE_SHIFT, ROLE_SCALE, ROLE_CONSTANT, ROLE_ANY, ROLES };

// Several may stand for one tensor, and several tensors may have one name.
typedef struct {
    int tensor; // as kiln_engine_weight numbers them
    const char *name, *layer;
    int role;
} WeightName;

typedef VEC(WeightName) WeightNames;

// Gives the constants of the lowered layers names that last. Returns the note, which ends with the CATCH.
const char *weight_names_write(Network *network);
// At least one for each of the weights of `kiln`, which is a version of the engine.
WeightNames weight_names_read(Arena *arena, const Engine *engine, const kiln_engine *kiln);
