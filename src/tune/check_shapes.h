// The shapes, beside the typical one, at which a winning tactic is checked: those where tiles are most often partial.
#pragma once

#include "fuse/schedule.h"

typedef enum { TRIAL_LEAST, TRIAL_RAGGED, TRIAL_SHAPES } TrialShape;

// A value for each of the model's symbols, which keeps every requirement that the typical values keep.
const int64_t *trial_symbols(Arena *arena, const Model *model, Schedule *const *schedules, int count, TrialShape shape);
// Whether the values give the group other sizes than the typical ones, and ones that it can safely run with.
bool trial_symbols_suit(const Group *group, const int64_t *symbols);
