// What each input and output of a decoder is for, going by the names that exporters use.
#pragma once

#include "generate/nodes.h"

typedef enum {
    ROLE_TOKENS,
    ROLE_MASK,
    ROLE_POSITIONS,      // of each sequence's new tokens
    ROLE_CACHE_POSITION, // the rows of the cache that they go to
    ROLE_USE_CACHE,      // chooses the branch of a merged decoder
    ROLE_SCORES_TO_KEEP,
    ROLE_ENCODED,
    ROLE_ENCODER_MASK,
    ROLE_COUNT
} Role;

// How prompts of unequal lengths share a batch.
typedef enum {
    PADDING_NONE,  // the longer prompts go on a token at a time, while the shorter ones have begun to generate
    PADDING_LEFT,  // the mask hides it, and the positions start after it
    PADDING_RIGHT, // GroupQueryAttention takes each sequence's length from the mask, and writes over the padding
} Padding;

typedef struct {
    kiln_value *past;
    kiln_value *present; // NULL if a decoder only reads it
    kiln_dtype dtype;
    int rank;
    int64_t shape[KILN_MAX_RANK];
    int batch_axis, length_axis; // the second is -1 unless it grows
} Cache;

typedef VEC(Cache) Caches;

// What the host needs to know, which outlasts the network.
typedef struct {
    int64_t vocabulary;
    kiln_dtype token_type;
    Padding padding;
    bool takes_one_token; // in each run
    bool scores_each_token;
    bool has_encoder;
    int64_t batch;    // 0 unless the model fixes it
    int64_t capacity; // 0 unless its cache has a fixed length
} DecoderTraits;

typedef struct {
    kiln_graph *graph;
    kiln_value *inputs[ROLE_COUNT]; // NULL for those that it lacks
    kiln_value *scores;
    Caches caches;
    Caches cross; // the keys and values of the encoder's output
    DecoderTraits traits;
} Decoder;

// A merged decoder is left with only its branch that takes a cache. Fails, naming them, if some inputs have no known
// purpose.
Decoder decoder_read(Arena *arena, kiln_network *network, const char *name);

// Whether this output is the next value of that input, as present.0.key is of past_key_values.0.key.
bool is_present_of(const char *output, const char *input);
// ROLE_COUNT for any other name.
Role role_of(const char *input);
