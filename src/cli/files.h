// Whole files in and out. A failure ends the command. Each path goes into the ledger first (see ledger.h).
#pragma once

#include "cli/support.h"

typedef VEC(Bytes) Pieces;

// Takes pipes too.
Bytes read_file(const char *path);

// A file is written whole or not at all.
void write_file(const char *path, Pieces pieces);
void write_text(const char *path, const char *text);
// Adds a newline.
void write_line(const char *path, const Text *text);
