// The numbers, sizes, types and shapes that people type. A malformed one ends the command, as wrong usage.
#pragma once

#include "cli/support.h"

#include <kiln/kiln.h>

// `what` names the flag for the message about a malformed value.
double parse_real(const char *text, const char *what, double least);
int parse_integer(const char *text, const char *what, int least);
// Takes NumPy's names and TensorRT's, such as float16 and fp16.
kiln_dtype parse_dtype(const char *text, const char *what);

typedef struct {
    int rank;
    int64_t sizes[KILN_MAX_RANK];
} HostShape;

// Takes 1x3x224x224, 1,3,224,224 and [1, 3, 224, 224]; rank 0 is "scalar", [] or nothing.
HostShape parse_shape(const char *text, const char *what);
// Such as 1x3x224x224, with ? for a dynamic size.
const char *host_shape_text(HostShape shape);

typedef struct {
    const char *name, *value;
} Named;

// Splits NAME=VALUE at the last `separator`, or after the name if that is in quotes.
Named parse_named(const char *text, char separator, const char *what);
