// An arena that several others keep alive, on any threads. Only its creator allocates in it, before it is shared.
#pragma once

#include "base/arena.h"

#include <stdatomic.h>

typedef struct {
    Arena *arena;
    atomic_int holders;
} Shared;

// `holder` is the first that keeps it alive.
Shared *shared_create(Arena *holder);
void shared_hold(Arena *holder, Shared *shared);
