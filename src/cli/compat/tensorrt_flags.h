// What the options of TensorRT's two tools, trtexec and Polygraphy, have in common.
#pragma once

#include "cli/flags.h"

// Warns of each flag that is ignored. Dies of one that is refused, with the reason that has its index in the list.
void screen_tensorrt_flags(const Arguments *arguments, const Flag *ignored, const Flag *refused,
                           const char *const *reasons);

// From --int8, --best, --fp16 and --bf16. What those leave out runs in `plain`. Returns whether it is int8.
bool set_tensorrt_precision(kiln_options *options, const Arguments *arguments, const char *plain);
// Each item is LAYER:TYPE. An exact name wins over a pattern.
void set_layer_precisions(kiln_options *options, Words items, const char *flag);
// From `size`, which may be NULL, or from the pool named workspace. A bare number counts `unit`s of bytes.
void set_workspace(kiln_options *options, const char *size, Words pools, double unit);

typedef struct {
    const char *name; // may hold one *
    HostShape shape;
} NamedShape;

typedef VEC(NamedShape) NamedShapes;

// Any of the three may leave an input out.
typedef struct {
    NamedShapes min, opt, max;
} ProfileRequest;

// Each item is NAME:SHAPE.
void add_named_shapes(NamedShapes *shapes, Words items, const char *flag);
// An exact name wins over a pattern. NULL if nothing matches.
const HostShape *find_shape(NamedShapes shapes, const char *input);
bool matches_wildcard(const char *pattern, const char *name);
// Dies if a name matches none of the engine's inputs.
void expect_inputs(const kiln_engine *engine, NamedShapes shapes);

// An input that `request` leaves out takes its shape from `fallback`, or else gets 1 for each dynamic size.
void set_profile(kiln_options *options, const kiln_engine *interface, int profile, ProfileRequest request,
                 NamedShapes fallback);
