// The tokens that the host feeds to the decoder, as a table with a row for each sequence and a column for each position
// of the cache. After its last column, the device feeds itself.
#pragma once

#include "generate/decoder.h"
#include "generate/model_folder.h"

typedef struct {
    int count;
    int64_t width;
    int64_t *tokens;     // KILN_NO_TOKEN where a sequence takes what the model has just chosen
    int64_t *ends;       // for each sequence: the columns that come before its first new token
    int64_t *padding;    // for each sequence: the columns that are not its own
    int64_t padded_from; // the runs before this column count no padding
} Prompts;

// Fails unless each is a valid tensor that has elements, and its tokens, if it holds any, lie below `vocabulary`.
void prompts_check(int count, const kiln_tensor *prompts, int64_t vocabulary);
// Each prompt must be a vector of integers that is not empty.
Prompts prompts_arrange(Arena *arena, int count, const kiln_tensor *prompts, Padding padding);
// Where the run that starts at `column` ends.
int64_t prompts_run_end(const Prompts *prompts, int64_t column, int64_t chunk);
