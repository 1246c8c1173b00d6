// Every vector routine, and the table of them. Each instruction set's file includes this after its primitives.
#pragma once

#include "cpu/simd/blocks.h"

#define ROUTINE_ENTRY(NAME, name) [ROUTINE_##NAME] = block_##name,

const Routines ROUTINES = {
    .name = ROUTINES_NAME,
    .lanes = LANES,
    .block = {BLOCK_ROUTINES(ROUTINE_ENTRY)},
    .count_within = count_within,
};
