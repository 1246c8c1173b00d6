// Handing the command over: to a fresh process, or to the Python package.
#pragma once

#include "cli/support.h"

#include <stdio.h>

void remember_command_line(char **argv);
Words command_line(void);

// Starts the command again, unless that has happened too often already.
void restart(void);

// Runs `python -m kilnrt` with these words and returns if it succeeds. `extra` is what the job needs installed.
void run_python(Words words, const char *extra);
// Starts the same, and returns what it writes. It reads `input`: words that each end with a zero.
FILE *read_from_python(Words words, Words input, const char *extra);
// The same, in place of this process, so that signals reach it.
_Noreturn void become_python(Words words, const char *extra);
