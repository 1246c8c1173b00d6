// What the two halves of `kiln trtexec` share: trtexec.c builds, and trtexec_report.c times and reports.
#pragma once

#include "cli/flags.h"
#include "cli/session.h"

extern const Flag trtexec_report_flags[];

// One line of the log, at its level "I".
void say(const char *pattern, ...) PRINTF_LIKE(1, 2);
void report_layer_info(const Arguments *arguments, const kiln_engine *engine);
void time_and_report(const Arguments *arguments, const Session *session);
