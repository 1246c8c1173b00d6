// Attention for one query in each head, as in a step of generation, which is bound by reading the keys and values.
#pragma once

#include "cpu/attention/attention.h"

// What attention_decode needs; 0 if it never applies.
Dim decode_workspace(const Kernel *kernel, const AttentionState *state);
// False, with the results still to be computed, if this call is not such a one or its weights are NaN.
bool attention_decode(const Device *device, const AttentionRun *attention);
