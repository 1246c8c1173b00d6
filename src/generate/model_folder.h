// An exporter's folder: which of its ONNX files are the model, and what its JSON files say of generation.
#pragma once

#include "base/arena.h"

#include <kiln/generate.h>

typedef VEC(int64_t) Tokens;

// Zero-initialised, it stands for a model without a folder.
typedef struct {
    const char *decoder;
    const char *encoder;    // NULL if there is none
    const char *first_step; // the decoder that computes the keys and values of the encoder's output; may be NULL

    int64_t most_positions; // 0 if it has no limit, or none is given
    // Past this length LongRoPE changes its frequencies, and the cached keys are no longer valid. 0 if there is none.
    int64_t rescaling_length;
    Tokens stop;
    Tokens start; // of an encoder-decoder's decoder; KILN_NO_TOKEN stands for the language, which the model chooses
    Tokens languages;
    Tokens suppressed, suppressed_first;
    Tokens forced_first; // none or one
} ModelFolder;

// `path` is the folder, or the decoder's file.
ModelFolder model_folder_read(Arena *arena, const char *path);
