// How tactics keep the lists of configs that they propose short.
#pragma once

#include "backend/tactic.h"

// Adds a config unless one with the same parameters is there.
void proposals_add_distinct(Proposals *proposals, Config config);
// Keeps the `count` configs with the lowest estimates among those from `first` on.
void proposals_keep_best(Proposals *proposals, int first, int count);
