// The files that a command reads and writes. No output may be one of the others, under whatever name: whichever of the
// two is entered later ends the command.
#pragma once

#include "cli/support.h"

// `role` is such as "the model". A NULL path is passed over, here and below.
void ledger_add_input(const char *path, const char *role);
// Also fails now, before any long work, if the file could not be written later.
void ledger_add_output(const char *path);

// Whether an output would replace a file of no known format, as a model's external data is.
bool ledger_replaces_raw_data(void);
