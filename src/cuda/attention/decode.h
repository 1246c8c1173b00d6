// The groups that cuda/attention/decode.cu runs: an attention of one query, and the chains that end in one.
#pragma once

#include "cuda/attention/attention.h"

enum { OCTET = 8, TILE_KEYS = 16, TILE_HEADS = 8 };

// Keys or values.
typedef struct {
    StridedView view;
    const Node *scatter; // that writes the new row; or NULL
} DecodeCache;

typedef struct {
    Attention attention;
    DecodeCache caches[2];
    bool writes_cache;
} DecodeProblem;

bool decode_problem_of(const Group *group, const GpuTarget *gpu, DecodeProblem *problem);
void decode_find_chains(Device *device, const Schedule *schedule, Chains *chains);
// All but the config.
Prelude decode_prelude(Arena *arena, const GpuTarget *gpu, const DecodeProblem *problem);
