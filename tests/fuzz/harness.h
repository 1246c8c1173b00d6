// What the harnesses share. Any input may be refused; a finding is a crash, a leak, a hang or an internal error.
#pragma once

#include <kiln/kiln.h>
#include <stdbool.h>

// A run that needs a larger tensor, or more activation memory, is not made.
enum { MOST_BYTES = 1 << 16, MOST_MEMORY = 1 << 20 };

// How many runs and generations have succeeded, so that tests see whether a seed gets that far.
extern int harness_runs;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Frees the status, and says whether it was success.
bool succeeded(kiln_status status);
// For the CPU, with one thread.
kiln_options *harness_options(void);
// A kiln_write_fn.
int discard(void *user, const void *data, size_t size);
// In each of the ways that there are. Says whether all succeeded.
bool describe(const kiln_engine *engine);
// Describes the engine and, if it is small, runs it, moves its state and refits it. Then it destroys it. Accepts NULL.
void exercise(kiln_engine *engine);
