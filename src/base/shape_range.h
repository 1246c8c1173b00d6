// The shapes that one input may take, and shapes as text.
#pragma once

#include "base/arena.h"

#include <kiln/kiln.h>
#include <stdbool.h>

typedef struct {
    const char *input;
    int rank;
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
} ShapeRange;

// Reads one shape, such as 8x3x224x224, or three as MIN:OPT:MAX. It neither judges the sizes nor sets `input`.
bool shape_range_parse(const char *text, ShapeRange *range);
// Such as "[1, 3, -1]".
const char *sizes_text(Arena *arena, int rank, const int64_t *sizes);
