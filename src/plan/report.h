// Groups and plans, told to people and as JSON.
#pragma once

#include "plan/plan.h"

// Such as: node "conv1" (Conv).
const char *origin_label(Arena *arena, const Origin *origin);
// Such as: the conv layer of node "conv1" (Conv).
const char *group_label(Arena *arena, const Group *group);
// A tactic with its setting.
const char *config_label(Arena *arena, const Tactic *tactic, const Config *config);
// The kind, the ONNX nodes, and each port's type, shape and layout. `kernel` may be NULL.
void group_print(Text *text, const Group *group, const Kernel *kernel);

// Lists the layers at KILN_LOG_VERBOSE, and sums up at KILN_LOG_INFO.
void plan_log(const Plan *plan);
// The JSON of kiln_engine_describe.
void plan_describe(Text *json, const Plan *plan);
