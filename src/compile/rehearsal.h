// Short layers overlap their neighbours and share the cache with them, so the kernel that is fastest alone may not be
// fastest in its place. A rehearsal runs the whole program with each close rival in turn, and keeps those that help.
#pragma once

#include "tune/tuner.h"

// Settles the tuner's contests, and empties their list. Every group of the model must have its choice.
void rehearse(Tuner *tuner, Table *schedules);
