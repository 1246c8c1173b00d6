// An input's shapes, as the options of Kiln's hosts spell them.
#pragma once

#include <kiln/kiln.h>
#include <stdbool.h>

typedef struct {
    int rank;
    int64_t min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
} ShapeRange;

// Reads one shape, such as 8x3x224x224, or three as MIN:OPT:MAX. kiln_options_set_shape judges the sizes.
bool shape_range_parse(const char *text, ShapeRange *range);
