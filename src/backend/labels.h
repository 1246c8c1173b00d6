// Groups and tactics, told to people: in messages, in the log and in an engine's description.
#pragma once

#include "backend/device.h"

typedef VEC(const Origin *) Origins;

// The ONNX nodes whose work a group does, each once.
Origins group_origins(Arena *arena, const Group *group);
// The ONNX node that a layer is known by: its anchor's, or else its last. May be NULL.
const Origin *group_origin(const Group *group);
// The group's kind or, if the host runs it, its operator.
const char *group_layer_kind(const Group *group);
// "dense", "strided" or "packed". `kernel` may be NULL.
const char *port_layout(const Group *group, int port, const Kernel *kernel);
// A setting in the tactic's own words; empty if it has none. `tactic` may be NULL.
const char *config_text(Arena *arena, const Tactic *tactic, const Config *config);

// Such as: node "conv1" (Conv).
const char *origin_label(Arena *arena, const Origin *origin);
// Such as: the conv layer of node "conv1" (Conv).
const char *group_label(Arena *arena, const Group *group);
// A tactic with its setting.
const char *config_label(Arena *arena, const Tactic *tactic, const Config *config);
// The kind, the ONNX nodes, and each port's type, shape and layout. `kernel` may be NULL.
void group_print(Text *text, const Group *group, const Kernel *kernel);
