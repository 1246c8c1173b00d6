#include "onnx/state_names.h"

#include "base/suggest.h"

static int count_stars(const char *from, const char *to) {
    int count = 0;
    for (; from < to; from++)
        count += *from == '*';
    return count;
}

void state_pattern_check(const char *pattern) {
    const char *equals = strchr(pattern, '=');
    const int stars = equals ? count_stars(pattern, equals) : 0;
    if (!equals || equals == pattern || !equals[1] || stars > 1 || stars != count_stars(equals, strchr(equals, 0)))
        fail(KILN_INVALID_ARGUMENT,
             "state is given as INPUT=OUTPUT, with one * on each side or none, such as past_key_values.*=present.*, "
             "not \"%s\"",
             pattern);
}

// The output that the pattern pairs with this input, or NULL.
static const char *paired_name(Arena *arena, const char *pattern, const char *input) {
    const char *equals = strchr(pattern, '='), *star = strchr(pattern, '*'), *output = equals + 1;
    const size_t length = strlen(input), before = (size_t)((star ? star : equals) - pattern);
    const size_t after = star ? (size_t)(equals - star - 1) : 0;
    if (length < before + after || strncmp(input, pattern, before) != 0 ||
        strncmp(input + length - after, equals - after, after) != 0)
        return NULL;
    if (!star)
        return length == before ? output : NULL;
    const char *gap = strchr(output, '*');
    return arena_format(arena, "%.*s%.*s%s", (int)(gap - output), output, (int)(length - before - after),
                        input + before, gap + 1);
}

void states_find_inputs(Model *model, int n_inputs, const OnnxSource *source) {
    Arena *scratch = arena_scratch();
    const char **outputs = NEW_ARRAY(scratch, const char *, n_inputs);
    for (int i = 0; i < source->n_state_patterns; i++) {
        const char *pattern = source->state_patterns[i];
        bool is_used = false;
        for (int input = 0; input < n_inputs; input++) {
            const char *output = paired_name(model->arena, pattern, model->input_names[input]);
            if (output && outputs[input] && strcmp(output, outputs[input]) != 0)
                fail(KILN_INVALID_ARGUMENT, "input \"%s\" is paired as state with both \"%s\" and \"%s\"",
                     model->input_names[input], outputs[input], output);
            outputs[input] = output ? output : outputs[input];
            is_used |= output != NULL;
        }
        if (!is_used)
            fail(KILN_INVALID_ARGUMENT, "the state \"%s\" names no input of the model; %s", pattern,
                 suggest_name(scratch, arena_format(scratch, "%.*s", (int)strcspn(pattern, "="), pattern),
                              model->input_names, n_inputs));
    }
    for (int input = 0; input < n_inputs; input++)
        if (outputs[input])
            VEC_PUSH(model->arena, &model->states,
                     (State){.input = input, .output = INT32_MAX, .output_name = outputs[input], .axis = -1});
    arena_destroy(scratch);
}

static void require_alike(const Model *model, const State *state) {
    const Node *before = state->before, *after = state->after;
    bool fits = before->dtype == after->dtype && before->shape.rank == after->shape.rank;
    for (int axis = 0; fits && axis < before->shape.rank; axis++)
        fits = !dim_is_constant(before->shape.dims[axis]) ||
               !dim_provably_differ(before->shape.dims[axis], after->shape.dims[axis]);
    if (fits)
        return;
    Arena *scratch = arena_scratch();
    fail(KILN_INVALID_ARGUMENT,
         "output \"%s\" is %s %s, so it cannot be the next value of input \"%s\", which is %s %s", state->output_name,
         dtype_name(after->dtype), shape_text(scratch, &after->shape), model->input_names[state->input],
         dtype_name(before->dtype), shape_text(scratch, &before->shape));
}

void states_find_outputs(Model *model) {
    const Graph *g = model->main;
    Arena *scratch = arena_scratch();
    bool *is_taken = NEW_ARRAY(scratch, bool, g->outputs.count);
    for (State *state = model->states.items; state < model->states.items + model->states.count; state++) {
        state->output = 0;
        while (state->output < g->outputs.count && strcmp(model->output_names[state->output], state->output_name) != 0)
            state->output++;
        if (state->output == g->outputs.count)
            fail(KILN_INVALID_ARGUMENT, "input \"%s\" is paired as state with \"%s\", which is no output; %s",
                 model->input_names[state->input], state->output_name,
                 suggest_name(scratch, state->output_name, model->output_names, g->outputs.count));
        if (is_taken[state->output])
            fail(KILN_INVALID_ARGUMENT, "output \"%s\" is paired as state with two inputs", state->output_name);
        is_taken[state->output] = true;
        state->before = arena_copy(model->arena, g->inputs.items[state->input], sizeof(Node));
        state->after = arena_copy(model->arena, g->outputs.items[state->output], sizeof(Node));
        require_alike(model, state);
    }
    arena_destroy(scratch);
}
