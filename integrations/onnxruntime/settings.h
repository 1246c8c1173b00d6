// What a session's options say to the provider.
#pragma once

#include "base/shape_range.h"
#include "graph.h"

enum { NO_GPU = -1 };

// One input's entry in the option "shapes".
typedef struct InputShapes {
    int profile;
    ShapeRange range;
    struct InputShapes *next;
    char input[];
} InputShapes;

typedef struct {
    int gpu;
    const OrtLogger *logger;
    OrtKeyValuePairs *entries; // all of the session's
    InputShapes *shapes;       // in the order of their profiles
    bool has_user_stream;
    void *user_stream;
    bool writes_context_model;
} Settings;

// Fills in zeroed settings, and fails on a bad option. Either way, settings_release ends them.
void settings_read(Settings *settings, int gpu, const OrtSessionOptions *options, const OrtLogger *logger);
void settings_release(Settings *settings);

// A configuration entry of the session, by its whole key; or NULL.
const char *settings_entry(const Settings *settings, const char *key);
// -1 unless "shapes" gives it.
int settings_input_rank(const Settings *settings, const char *input);
// Fails if "shapes" names what is no input of the model.
void settings_check_inputs(const Settings *settings, Values inputs);

// These two last until the innermost CATCH ends. `network` is NULL for loading an engine.
kiln_options *settings_options(const Settings *settings, kiln_network *network);
const char *settings_device_name(int gpu);
