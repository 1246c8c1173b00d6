// From flags to an engine.
#pragma once

#include "cli/flags.h"

#include <kiln/inspect.h>

// What every command that takes a model accepts.
extern const Flag engine_flags[];

kiln_options *new_options(bool verbose);
kiln_options *options_from_flags(const Arguments *arguments);
// A value that the library refuses is wrong usage of `flag`.
void set_from_flag(kiln_options *options, const char *flag, const char *name, const char *value);
void load_plugins(kiln_options *options, Words libraries);
void set_calibration_cache(kiln_options *options, const char *path);
// From the flag --calibration.
void set_calibration_data(kiln_options *options, const Arguments *arguments, const kiln_engine *interface);
// Enters the files of inputs and samples in the ledger.
void add_input_files(const Arguments *arguments);
void set_shape_range(kiln_options *options, int profile, const char *input, HostShape min, HostShape opt,
                     HostShape max);

// The path of the ONNX model or engine that the command's operand stands for: a TensorFlow model is converted.
const char *source_path(const Arguments *arguments);

// Builds a model or loads an engine. The engine lasts until the process ends.
kiln_engine *open_engine(const char *path, const kiln_options *options);
kiln_engine *engine_from_flags(const Arguments *arguments);
// The same, with options_from_flags and more.
kiln_engine *engine_with_options(const Arguments *arguments, kiln_options *options);
// Only good for listing the inputs and outputs, as the options that are set so far make them.
kiln_engine *open_interface(const char *path, kiln_options *options);
const kiln_engine_info *describe(const kiln_engine *engine);

Words input_names(const kiln_engine *engine);
// Dies with a suggestion if there is no such input.
const kiln_tensor_info *expect_input(const kiln_engine *engine, const char *name);
