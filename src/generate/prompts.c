#include "generate/prompts.h"

#include "base/dtype.h"

#include <inttypes.h>

static int64_t token_of(const kiln_tensor *prompt, int64_t index) {
    return scalar_load(prompt->dtype, prompt->data, index).i;
}

static void check_prompt(const kiln_tensor *prompt, int number, int64_t vocabulary) {
    if (!dtype_is_valid(prompt->dtype) || prompt->rank < 1 || prompt->rank >= KILN_MAX_RANK || !prompt->shape)
        fail(KILN_INVALID_ARGUMENT, "prompt %d must be a list of tokens or an array of features", number);
    size_t size = kiln_dtype_size(prompt->dtype);
    bool is_huge = false;
    for (int axis = 0; axis < prompt->rank; axis++) {
        if (prompt->shape[axis] < 1)
            fail(KILN_INVALID_ARGUMENT, "prompt %d is empty", number);
        is_huge |= __builtin_mul_overflow(size, prompt->shape[axis], &size);
    }
    if (is_huge || size != prompt->size || !prompt->data)
        fail(KILN_INVALID_ARGUMENT, "the data of prompt %d is NULL, or its %zu bytes do not match its shape", number,
             prompt->size);
    for (size_t i = 0; dtype_is_integer(prompt->dtype) && i < size / kiln_dtype_size(prompt->dtype); i++) {
        const int64_t token = token_of(prompt, (int64_t)i);
        if (token < 0 || token >= vocabulary)
            fail(KILN_INVALID_ARGUMENT, "prompt %d has the token %" PRId64 ", which is not in the model's vocabulary",
                 number, token);
    }
}

void prompts_check(int count, const kiln_tensor *prompts, int64_t vocabulary) {
    for (int i = 0; i < count; i++)
        check_prompt(&prompts[i], i, vocabulary);
}

Prompts prompts_arrange(Arena *arena, int count, const kiln_tensor *prompts, Padding padding) {
    Prompts table = {count};
    for (int i = 0; i < count; i++) {
        if (prompts[i].rank != 1 || !dtype_is_integer(prompts[i].dtype))
            fail(KILN_INVALID_ARGUMENT, "prompt %d must be a list of token ids, not %s of rank %d", i,
                 dtype_name(prompts[i].dtype), prompts[i].rank);
        table.width = max_i64(table.width, prompts[i].shape[0]);
    }
    table.tokens = arena_alloc(arena, (size_t)count, (size_t)table.width * sizeof(int64_t));
    table.ends = NEW_ARRAY(arena, int64_t, count);
    table.padding = NEW_ARRAY(arena, int64_t, count);
    for (int i = 0; i < count; i++) {
        const int64_t length = prompts[i].shape[0], spare = table.width - length;
        int64_t *row = table.tokens + i * table.width;
        table.ends[i] = padding == PADDING_NONE ? length : table.width;
        table.padding[i] = padding == PADDING_NONE ? 0 : spare;
        // Padding repeats the nearest token, which is sure to be valid.
        for (int64_t column = 0; column < table.width; column++) {
            const int64_t index = padding == PADDING_LEFT ? max_i64(column - spare, 0) : min_i64(column, length - 1);
            row[column] = column < table.ends[i] ? token_of(&prompts[i], index) : KILN_NO_TOKEN;
        }
        // Padding on the right is read like any token, since none before it can see it. The last column then has a run
        // of its own, which gives each sequence's last token again, at its true position.
        if (padding == PADDING_RIGHT && spare)
            table.padded_from = table.width - 1;
    }
    return table;
}

static bool starts_run(const Prompts *prompts, int64_t column) {
    bool takes_choice = false;
    for (int i = 0; i < prompts->count; i++)
        takes_choice |= prompts->tokens[i * prompts->width + column] == KILN_NO_TOKEN;
    return takes_choice || column == prompts->padded_from;
}

int64_t prompts_run_end(const Prompts *prompts, int64_t column, int64_t chunk) {
    int64_t end = column + 1;
    while (end < min_i64(prompts->width, column + chunk) && !starts_run(prompts, end))
        end++;
    return end;
}
