// The process's one thread pool. It sleeps when idle, and starts again after a fork.
#pragma once

#include "base/common.h"

// How many threads this process can keep busy, given its CPU affinity and its container's quota.
int threads_available(void);

// `worker` is below the call's `threads`, and no two tasks of one call run with the same value at once.
typedef void (*Task)(void *argument, int64_t index, int worker);

// Runs task(argument, 0 .. count-1) on at most `threads` threads, the caller among them, and waits.
// If tasks fail, the rest are skipped and the first failure is raised here. Calls may nest, or come from several
// threads.
void parallel_for(int threads, int64_t count, Task task, void *argument);
