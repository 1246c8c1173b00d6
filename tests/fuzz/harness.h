// What the harnesses share. Any input may be refused; a finding is a crash, a leak, a hang or an internal error.
#pragma once

#include <kiln/kiln.h>
#include <stdbool.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Frees the status, and says whether it was success.
bool succeeded(kiln_status status);
// For the CPU, with one thread.
kiln_options *harness_options(void);
// Describes the engine, runs it if it is small, and destroys it. Accepts NULL.
void exercise(kiln_engine *engine);
