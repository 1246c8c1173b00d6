// Sample inputs from .npz files or pictures, for calibration, error budgets and comparison.
#pragma once

#include "cli/flags.h"
#include "cli/host_tensor.h"

// One sample, or several: stacked on a new first axis, or joined on a first axis whose size the model or --shape fixes.
// Arrays that are not inputs stay in, as references.
typedef VEC(Tensors) Datasets;

// The inputs among the file's arrays are converted to the model's types.
Tensors read_dataset(const char *path, const Arguments *arguments, const kiln_engine *interface);
void set_samples(kiln_options *options, const Arguments *arguments, const kiln_engine *interface, Datasets datasets);
