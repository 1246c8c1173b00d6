// The settings of a build: its configuration and optimisation profiles.
#pragma once

#include "object.h"

// TensorRT's BuilderFlag, as far as Kiln looks at it.
enum {
    FLAG_FP16 = 0,
    FLAG_INT8 = 1,
    FLAG_REFIT = 4,
    FLAG_TF32 = 6,
    FLAG_SAFETY_SCOPE = 8,
    FLAG_OBEY_PRECISION_CONSTRAINTS = 9,
    FLAG_PREFER_PRECISION_CONSTRAINTS = 10,
    FLAG_ERROR_ON_TIMING_CACHE_MISS = 16,
    FLAG_BF16 = 17,
    FLAG_STRIP_PLAN = 19,
    FLAG_REFIT_IDENTICAL = 20,
    FLAG_WEIGHT_STREAMING = 21,
    FLAG_REFIT_INDIVIDUAL = 23,
    FLAG_DISTRIBUTIVE_INDEPENDENCE = 28,
};

// EDGE_MASK_CONVOLUTIONS and JIT_CONVOLUTIONS, as in TensorRT 10.
enum { DEFAULT_TACTIC_SOURCES = 0x18 };

enum { LEAST, USUAL, MOST, SELECTORS };
// The profile's properties for each OptProfileSelector.
extern const char *const shape_properties[SELECTORS], *const values_properties[SELECTORS];

extern const Class config_class, profile_class;

static inline bool has_flag(Object *config, int flag) { return int_of(config, "flags") >> flag & 1; }
// NULL after the last.
Object *config_profile(Object *config, int index);
// NONE if the profile does not have it.
Value profile_item(const Object *profile, const char *property, const char *input);
// Fails on the first setting that Kiln can neither obey nor take as a hint.
void config_check(Object *config, const Log *log);
