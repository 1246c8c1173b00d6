#include "generate/step.h"

static void set_sizes(StepBuilder *b, kiln_value *input, kiln_dtype dtype, int rank, const SizeRange *sizes) {
    int64_t shape[KILN_MAX_RANK], min[KILN_MAX_RANK], typical[KILN_MAX_RANK], max[KILN_MAX_RANK];
    const char *names[KILN_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        const SizeRange *size = &sizes[axis];
        min[axis] = size->min;
        typical[axis] = size->typical;
        max[axis] = size->max;
        shape[axis] = size->min == size->max ? size->min : -1;
        names[axis] = shape[axis] < 0 ? size->name : NULL;
    }
    require_success(kiln_value_set_type(input, dtype, rank, shape, names));
    require_success(kiln_options_set_shape(b->options, 0, kiln_value_name(input), rank, min, typical, max));
}

kiln_value *step_add_input(StepBuilder *b, const char *name, kiln_dtype dtype, int rank, const SizeRange *sizes) {
    kiln_value *input;
    require_success(kiln_graph_add_input(b->graph, name, dtype, -1, NULL, NULL, &input));
    set_sizes(b, input, dtype, rank, sizes);
    return input;
}

typedef struct {
    StepBuilder *b;
    const Decoder *decoder;
    Arena *arena;
    VEC(kiln_value *) outputs;
    kiln_value *batch, *tokens, *past, *total; // sizes, as vectors of one element
    kiln_value *padding;                       // [batch, 1]; NULL if there is none
} Step;

static void add_state(Step *step, kiln_value *input, kiln_value *output) {
    const char *pair = arena_format(step->arena, "%s=%s", kiln_value_name(input), kiln_value_name(output));
    require_success(kiln_options_set(step->b->options, "state", pair));
    VEC_PUSH(step->arena, &step->outputs, output);
}

static void add_cache(Step *step, const Cache *cache) {
    const StepLimits *limits = &step->b->limits;
    SizeRange sizes[KILN_MAX_RANK];
    for (int axis = 0; axis < cache->rank; axis++)
        sizes[axis] = axis == cache->length_axis  ? (SizeRange){"past", 0, limits->typical_length, limits->length}
                      : axis == cache->batch_axis ? batch_size(step->b)
                                                  : fixed_size(cache->shape[axis]);
    set_sizes(step->b, cache->past, cache->dtype, cache->rank, sizes);
    add_state(step, cache->past, cache->present);
    if (cache->length_axis >= 0 && !step->past)
        step->past = add_size(step->b->graph, cache->past, cache->length_axis);
}

// Where no cache grows, one more state counts the tokens.
static void add_counter(Step *step) {
    kiln_graph *g = step->b->graph;
    step->past = step_add_input(step->b, OWN("past"), KILN_INT64, 1, (SizeRange[]){fixed_size(1)});
    add_state(step, step->past, add_named(g, OP(g, "Add", {step->past, step->tokens}), OWN("total")));
}

static kiln_value *for_each_sequence(const Step *step, kiln_value *row, kiln_value *width) {
    kiln_graph *g = step->b->graph;
    return OP(g, "Expand", {row, OP(g, "Concat", {step->batch, width}, {{"axis", 0}})});
}

static kiln_value *make_mask(const Step *step) {
    kiln_graph *g = step->b->graph;
    const DecoderTraits *traits = &step->decoder->traits;
    kiln_value *width = traits->capacity ? INTS(g, traits->capacity) : step->total;
    kiln_value *column = add_range(g, add_int(g, 0), width);
    kiln_value *mask = traits->capacity ? OP(g, "Less", {column, step->total}) : add_cast(g, add_int(g, 1), KILN_BOOL);
    if (step->padding && traits->padding == PADDING_LEFT)
        mask = OP(g, "And", {mask, OP(g, "GreaterOrEqual", {column, step->padding})});
    else if (step->padding)
        mask = OP(g, "Less", {column, OP(g, "Sub", {step->total, step->padding})});
    return for_each_sequence(step, mask, width);
}

static kiln_value *make_cache_position(const Step *step) {
    kiln_graph *g = step->b->graph;
    return OP(g, "Add", {add_range(g, add_int(g, 0), step->tokens), step->past});
}

static kiln_value *make_positions(const Step *step) {
    kiln_graph *g = step->b->graph;
    kiln_value *positions = make_cache_position(step);
    if (step->padding)
        positions = OP(g, "Max", {OP(g, "Sub", {positions, step->padding}), add_int(g, 0)});
    return for_each_sequence(step, positions, step->tokens);
}

static void supply(const Step *step, Role role, kiln_value *(*make)(const Step *)) {
    kiln_value *input = step->decoder->inputs[role];
    if (!input)
        return;
    const kiln_dtype dtype = info_of(input)->dtype;
    require_success(kiln_value_replace(input, add_cast(step->b->graph, make(step), dtype)));
}

// The compiler moves this slice up through the head, and through all else that only it reads.
static kiln_value *last_scores(const Step *step) {
    kiln_graph *g = step->b->graph;
    const Decoder *decoder = step->decoder;
    kiln_value *scores = decoder->scores;
    if (decoder->traits.scores_each_token)
        scores = OP(g, "Slice", {scores, INTS(g, -1), INTS(g, INT64_MAX), INTS(g, 1)});
    return add_cast(g, add_reshape(g, scores, INTS(g, 0, decoder->traits.vocabulary)), KILN_FLOAT32);
}

void step_wrap(StepBuilder *b, const Decoder *decoder, const ModelFolder *folder) {
    kiln_graph *g = b->graph;
    const DecoderTraits *traits = &decoder->traits;
    Step step = {b, decoder, arena_scratch()};
    kiln_value *tokens = decoder->inputs[ROLE_TOKENS];
    require_success(kiln_value_set_name(tokens, STEP_TOKENS));
    const int64_t typical = max_i64(min_i64(b->limits.chunk, b->limits.typical_length), 1);
    set_sizes(b, tokens, traits->token_type, 2, (SizeRange[]){batch_size(b), {"tokens", 1, typical, b->limits.chunk}});
    step.batch = add_size(g, tokens, 0);
    step.tokens = add_size(g, tokens, 1);
    for (int i = 0; i < decoder->caches.count; i++)
        add_cache(&step, &decoder->caches.items[i]);
    if (!step.past)
        add_counter(&step);
    kiln_value *lengths = step.total = OP(g, "Add", {step.past, step.tokens});
    if (b->limits.batch > 1 && traits->padding != PADDING_NONE) {
        kiln_value *padding = step_add_input(b, STEP_PADDING, KILN_INT64, 1, (SizeRange[]){batch_size(b)});
        step.padding = add_reshape(g, padding, INTS(g, 0, 1));
        lengths = OP(g, "Sub", {step.total, padding});
    }
    supply(&step, ROLE_MASK, make_mask);
    supply(&step, ROLE_POSITIONS, make_positions);
    supply(&step, ROLE_CACHE_POSITION, make_cache_position);

    kiln_value *chosen = step_choose(b, last_scores(&step), traits->vocabulary, lengths, folder);
    VEC_PUSH(step.arena, &step.outputs, add_named(g, chosen, STEP_CHOSEN));
    // The following run is queued before the host sees a failure, so it gets a valid token.
    kiln_value *next = add_reshape(g, OP(g, "Min", {chosen, add_int(g, traits->vocabulary - 1)}), INTS(g, 0, 1));
    add_state(&step, tokens, add_named(g, add_cast(g, next, traits->token_type), OWN("next")));
    require_success(kiln_graph_set_outputs(g, step.outputs.count, step.outputs.items));
    require_success(kiln_options_set(b->options, "layer-precision", OWN("*=fp32")));
}
