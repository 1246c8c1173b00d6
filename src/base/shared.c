#include "base/shared.h"

static void let_go(void *resource) {
    Shared *shared = resource;
    if (--shared->holders == 0)
        arena_destroy(shared->arena);
}

Shared *shared_create(Arena *holder) {
    Arena *arena = arena_create(holder);
    Shared *shared = NEW(arena, Shared);
    shared->arena = arena;
    arena_adopt(NULL, arena);
    shared_hold(holder, shared);
    return shared;
}

void shared_hold(Arena *holder, Shared *shared) {
    shared->holders++;
    arena_defer(holder, let_go, shared);
}
