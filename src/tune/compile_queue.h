// Builds the candidates of some contests on the other cores, while the caller times those that are finished.
#pragma once

#include "tune/tuning_job.h"

typedef struct Builders Builders;

// Starts on each contest's eager candidates, in order. The end of `arena` waits for the builds that have begun.
Builders *builders_start(Arena *arena, Device *device, Contest *const *contests, int count);
// How many candidates they have to build in all.
int builders_count(const Builders *builders);
// Waits until those of contest number `contest` are built, and reports progress meanwhile.
void builders_wait(Builders *builders, int contest, int n_contests);
