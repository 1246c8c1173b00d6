// The CPU back end.
#pragma once

#include "backend/device.h"

Device *cpu_open(Arena *arena, const DeviceOptions *options);
// Sets just the tactics of `device`.
void cpu_list_tactics(Device *device);
// The Evaluator for constants. Its results do not depend on the number of threads.
void cpu_evaluate(const Node *node, void *out, int threads, const Log *log);
