// One generation: the runs of a step's engine that read a batch of prompts and then make their tokens.
//
// A run writes its tokens straight into host memory, in one of two slots. On a GPU the host queues the next run before
// it waits for them, so the device never waits for the host.
#pragma once

#include "generate/prompts.h"
#include "generate/settings.h"
#include "generate/stage.h"
#include "generate/step.h"

// A step's engine and context, with the memory that the host shares with it.
typedef struct {
    Stage stage;
    DecoderTraits traits;
    StepLimits limits;
    size_t stride; // of the small buffers below
    char *inputs;  // on the device
    char *slots;
} Stepper;

typedef struct Generation Generation;

// Fills in the stepper's memory, which lasts as long as the arena.
void stepper_allocate(Arena *arena, Stepper *stepper);
// Waits for a run that is still queued, and empties the caches.
void stepper_reset(const Stepper *stepper);

// The stepper must be reset, and have room for the prompts and `max_tokens`.
Generation *generation_start(Arena *arena, const Stepper *stepper, const Prompts *prompts, const Settings *settings,
                             int64_t max_tokens, Tokens stop);
// As kiln_generator_next. Returns how many sequences go on.
int generation_next(Generation *generation, int64_t *tokens);
