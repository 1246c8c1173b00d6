// How a constant is computed from stored ones.
#pragma once

#include "ir/graph.h"

typedef struct {
    VEC(const Node *) nodes; // the constant itself, then all that it is computed from
    Table *places;           // by node, but for the first: its number in `nodes`, as an int
} Derivation;

Derivation derivation_of(Arena *arena, const Node *constant);
// Lets go of the pages of the model's files that computing it has read.
void constant_release_sources(const Node *constant);
// Its dense bytes, if they need no computing; else NULL. They may be unaligned.
const void *constant_stored_data(const Node *constant);

static inline size_t constant_size(const Node *constant) {
    return (size_t)shape_elements(&constant->shape).constant * (size_t)dtype_size(constant->dtype);
}
