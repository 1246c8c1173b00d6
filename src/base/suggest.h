// Helps with a name that was not found.
#pragma once

#include "base/arena.h"

// NULL unless one of the names is close to `given`.
const char *closest_name(const char *given, const char *const *names, int count);
// The end of a message: `did you mean "x"?` if one of the names is close to `given`, else the first few names.
const char *suggest_name(Arena *arena, const char *given, const char *const *names, int count);
