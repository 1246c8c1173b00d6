// The part of an encoder-decoder that runs once for a batch: the encoder, and then the keys and values that each layer
// of the decoder makes of its output. The results stay on the device.
#pragma once

#include "generate/stage.h"
#include "generate/step.h"

typedef struct Encoder Encoder;

// Builds what this decoder needs.
Encoder *encoder_create(Arena *arena, const ModelFolder *folder, const Decoder *decoder, const kiln_options *options);
// Gives the decoder's inputs the types and sizes of the results.
void encoder_declare(const Encoder *encoder, const Decoder *decoder, StepBuilder *b);
// Runs on prompts whose sizes are valid, and binds the results to the step.
void encoder_run(Encoder *encoder, int count, const kiln_tensor *prompts, const Stage *step);
