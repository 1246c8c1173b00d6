// A thread that writes to a flag once a time limit has passed.
#pragma once

#include "base/arena.h"

typedef struct Watchdog Watchdog;

// The flag must outlive the arena.
Watchdog *watchdog_create(Arena *arena, uint32_t *flag, uint32_t value);
void watchdog_arm(Watchdog *watchdog, double seconds);
// Once this returns, the flag is left alone.
void watchdog_disarm(Watchdog *watchdog);
