// What the public calls share.
#pragma once

#include "engine/refit_source.h"
#include "precision/precision.h"

// Returns an error from a public function if the argument is NULL.
#define REQUIRE(argument)                                                                         \
    do {                                                                                          \
        if (!(argument))                                                                          \
            return status_create(KILN_INVALID_ARGUMENT, "%s: `" #argument "` is NULL", __func__); \
    } while (0)

// Clears the handle that a public function is to make. It goes first, so that every failure leaves the handle NULL.
#define REQUIRE_RESULT(handle) \
    do {                       \
        REQUIRE(handle);       \
        *(handle) = NULL;      \
    } while (0)

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } DeviceKind;

struct kiln_options {
    Arena *arena;
    EngineSource *source; // without a model: the options that last
    DeviceKind device;
    int ordinal;
    int threads;   // 0 for all
    int absent_sm; // 0 for a GPU that is here
    bool exact, interface_only, as_built;
    Log log;
    PrecisionRequest precision;
};

// It lives in `arena`, and has no samples. NULL stands for the defaults.
kiln_options *options_copy(Arena *arena, const kiln_options *options);

// `model_name` is for messages, and NULL unless the weights are a model's.
kiln_engine *open_refitted(const kiln_engine *engine, const NewWeights *weights, const char *model_name,
                           const kiln_options *options);

// Each fails on a name that no device has: in a value of the option "disable", or in KILN_TACTIC.
void check_disabled_names(const char *list);
void check_forced_tactics(void);

// Fails, saying what they are instead, if the bytes are some other well-known kind of file.
void refuse_foreign_file(Bytes bytes, const char *name);
