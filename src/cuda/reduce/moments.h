// A reduction group as a norm over [images, pixels, groups, inner], whose statistics follow from one pass.
#pragma once

#include "cuda/codegen/prelude.h"
#include "cuda/reduce/rows.h"

enum { MOMENTS_BYTES = 16 }; // as cuda/reduce/moments.cuh has them

typedef struct {
    const Group *group;
    const Node *sum, *squares, *center; // the sum of x, and that of (x - center)^2
    RowsAndColumns domain;
    Dim images, pixels;
    int64_t groups, inner;
    int width, part; // the channels in a vector, and how many neighbours of those always share a group
} Norm;

bool norm_of(const Group *group, Norm *norm);
// Defines Moments, and store_group(args, group, const Moments *), which stores all that has one value for a group. The
// prelude is of the norm's group, or of a chain with it.
void norm_define_store_group(Prelude *prelude, const Norm *norm);
