// What an engine is made from, on any device and by any later version: the lasting part of an engine file.
#pragma once

#include "base/snapshot.h"
#include "onnx/import.h"
#include "passes/passes.h"

enum { MAX_PROFILES = 64 };

typedef struct {
    const char *name, *value;
} Setting;

typedef struct {
    const char *location;
    Bytes bytes;
} ExternalFile;

typedef struct {
    const char *tensor;
    DType dtype;
} TypeOverride;

typedef VEC(ShapeRange) Profile;

typedef struct {
    Arena *arena;
    Bytes model;
    const char *model_path; // where to look for external data that is not listed yet; may be NULL
    VEC(ExternalFile) externals;
    VEC(Snapshot) sources; // the regular files that those bytes are from
    bool from_engine_file;
    Bytes prefix;          // another program's, which came before the engine in its file, and is saved with it
    VEC(Profile) profiles; // none: any shape that the model allows
    Bytes decisions;       // calibration and precision, by ONNX name, in an encoding that src/precision owns

    // From plugins. They are not saved, so a file never names a library to load.
    VEC(const kiln_plugin_operator *) custom;

    VEC(Setting) settings; // as they were given, and as they are saved. The fields below follow from them.
    Precision precision, unquantized;
    int weight_bits; // as in PassOptions
    int64_t workspace;
    const char *disabled;
    VEC(TypeOverride) types;
    VEC(const char *) state_patterns;
} EngineSource;

EngineSource *engine_source_create(Arena *arena);
// The settings and profiles are copied. The model's bytes are shared.
EngineSource *engine_source_copy(Arena *arena, const EngineSource *source);

// Adds a plugin's operators. The library stays loaded until the process ends.
void engine_source_load_plugin(EngineSource *source, const char *path);
// Adds the plugins' operators of another source.
void engine_source_add_custom(EngineSource *source, const EngineSource *from);

// The names that engine_source_set knows. NULL ends the list.
extern const char *const engine_source_setting_names[];
// Returns false if there is no such setting, and fails if the value is wrong.
bool engine_source_set(EngineSource *source, const char *name, const char *value);
// Replaces any earlier range of that input in that profile.
void engine_source_set_shape(EngineSource *source, int profile, const ShapeRange *range);

// For OnnxSource.open_external, with an EngineSource as the argument. Adds the file to the source if it is new.
Bytes engine_source_open_external(void *argument, const char *location);
// Whether `data` lies in the model's own bytes or in its external data.
bool engine_source_holds(const EngineSource *source, const void *data);
