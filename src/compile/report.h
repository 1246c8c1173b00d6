// What an engine file says about its own layers, so that it can be described where it cannot run.
#pragma once

#include "compile/describe.h"

void report_write(Text *out, const Report *report);
// The result points into `in`. Fails with KILN_BAD_ENGINE if that is malformed.
Report report_read(Arena *arena, Bytes in);
