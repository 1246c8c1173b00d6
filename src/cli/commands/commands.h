// The subcommands, one a file.
#pragma once

#include "cli/flags.h"

extern const Command build_command, refit_command, run_command, bench_command, inspect_command, doctor_command,
    compare_command, trtexec_command, polygraphy_command;
