// One step of generation as one engine: the decoder, with its mask and positions computed before it, and the next token
// chosen after it. The token and the caches are state, so nothing passes through the host between steps.
#pragma once

#include "generate/decoder.h"
#include "generate/model_folder.h"

// The state that holds the tokens of the next run: [batch, tokens].
#define STEP_TOKENS OWN("tokens")
// int64 [batch]: each sequence's padding. An engine for one sequence has none.
#define STEP_PADDING OWN("padding")
// int64 [batch]: a Rule. Only an engine whose model suppresses some tokens has it.
#define STEP_RULE OWN("rule")
// The rest are for sampling. The first two are float32 [1], or empty to take the best token, which leaves the kernels
// that sample without work.
#define STEP_TEMPERATURE OWN("temperature")
#define STEP_TOP_P OWN("top_p")
// [0, k], whose shape alone counts: how many of the best tokens are sorted. With none, all tokens are sampled.
#define STEP_TOP_K OWN("top_k")
// uint64 [batch].
#define STEP_SEEDS OWN("seeds")
// The output, int64 [batch]. It is the vocabulary's size where the scores were NaN.
#define STEP_CHOSEN OWN("chosen")

// Which tokens may be chosen.
typedef enum { RULE_LATER, RULE_FIRST, RULE_LANGUAGE, RULE_COUNT } Rule;

// What an engine is built for.
typedef struct {
    int64_t batch;
    int64_t length, typical_length; // of the cache
    int64_t chunk;                  // the most tokens of a sequence in one run
} StepLimits;

// A graph that is being added to, with the options that it will be built with.
typedef struct {
    kiln_graph *graph;
    kiln_options *options;
    StepLimits limits;
} StepBuilder;

// The values of a dynamic size. All of one name are equal.
typedef struct {
    const char *name;
    int64_t min, typical, max;
} SizeRange;

static inline SizeRange fixed_size(int64_t size) { return (SizeRange){NULL, size, size, size}; }
static inline SizeRange batch_size(const StepBuilder *b) {
    return (SizeRange){"batch", 1, b->limits.batch, b->limits.batch};
}

// ---- step.c ----

// Turns the decoder into a step, and sets the options that it needs.
void step_wrap(StepBuilder *b, const Decoder *decoder, const ModelFolder *folder);
// Adds an input with its profile.
kiln_value *step_add_input(StepBuilder *b, const char *name, kiln_dtype dtype, int rank, const SizeRange *sizes);

// ---- sampling.c ----

// From float32 scores [batch, vocabulary] to STEP_CHOSEN. `lengths` has one element, or one for each sequence; random
// numbers are a hash of that, the seed and the token.
kiln_value *step_choose(StepBuilder *b, kiln_value *scores, int64_t vocabulary, kiln_value *lengths,
                        const ModelFolder *folder);
