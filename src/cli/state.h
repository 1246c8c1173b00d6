// The state that a command's runs start from, and the state that they leave.
#pragma once

#include "cli/flags.h"
#include "cli/session.h"

// From --load-state. Random inputs get zeros of the shapes that the engine is tuned for, which have NULL data.
Tensors given_state(const Arguments *arguments, const kiln_engine *engine);
// The same, in the types that the engine keeps.
Tensors state_from_flags(const Arguments *arguments, const kiln_engine *engine);
// What is not among the tensors starts as in a new context.
void set_state(const Session *session, Tensors state);
Tensors read_state(const Session *session);
