// The shapes at which candidates are run: the typical one, and for the winner those where tiles are most often partial.
#pragma once

#include "fuse/schedule.h"

typedef enum { SHAPE_LEAST, SHAPE_RAGGED, OTHER_SHAPES } OtherShape;

// Both members are by symbol.
typedef struct {
    // Its typical value breaks a requirement, so a kernel that uses it could go out of bounds.
    const bool *is_unfit;
    // Values that keep every requirement that the typical ones keep.
    const int64_t *others[OTHER_SHAPES];
} CheckShapes;

CheckShapes check_shapes_of(Arena *arena, const Model *model, Schedule *const *schedules, int count);
// Values that the model takes, with guessed sizes changed so that there is about `factor` times the work.
int64_t *scaled_symbols(Arena *arena, const Model *model, Schedule *const *schedules, int count, double factor);
// Whether the typical shape is one that the model takes, and gives the group something to write.
bool can_run_typical_shape(const Group *group, const CheckShapes *shapes);
// Whether the values give the group other sizes than the typical ones, and ones that it can safely run with.
bool can_run_other_shape(const Group *group, const int64_t *symbols);
