#include "generate/decoder.h"

#include "base/dtype.h"
#include "base/text.h"

static const struct {
    const char *name;
    Role role;
} known_inputs[] = {
    {"input_ids", ROLE_TOKENS},
    {"decoder_input_ids", ROLE_TOKENS},
    {"attention_mask", ROLE_MASK},
    {"decoder_attention_mask", ROLE_MASK},
    {"position_ids", ROLE_POSITIONS},
    {"cache_position", ROLE_CACHE_POSITION},
    {"use_cache_branch", ROLE_USE_CACHE},
    {"num_logits_to_keep", ROLE_SCORES_TO_KEEP},
    {"logits_to_keep", ROLE_SCORES_TO_KEEP},
    {"encoder_hidden_states", ROLE_ENCODED},
    {"encoder_attention_mask", ROLE_ENCODER_MASK},
};

// Zero for any.
static const int role_ranks[ROLE_COUNT] = {
    [ROLE_TOKENS] = 2, [ROLE_MASK] = 2, [ROLE_POSITIONS] = 2, [ROLE_CACHE_POSITION] = 1, [ROLE_ENCODER_MASK] = 2};

Role role_of(const char *input) {
    for (int i = 0; i < COUNT(known_inputs); i++)
        if (!strcmp(input, known_inputs[i].name))
            return known_inputs[i].role;
    return ROLE_COUNT;
}

static const char *skip(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) != 0 ? name : name + strlen(prefix);
}

// The part of a cache's name that its input and its output share; NULL if it is not named so.
static const char *cache_suffix(const char *name, const char *tense) {
    const char *rest = skip(name, tense);
    return rest == name ? NULL : skip(rest, "_key_values");
}

bool is_present_of(const char *output, const char *input) {
    const char *present = cache_suffix(output, "present"), *past = cache_suffix(input, "past");
    return present && past && !strcmp(present, past);
}

static kiln_value *find_present(kiln_graph *graph, const char *input) {
    kiln_value *output;
    for (int i = 0; (output = kiln_graph_output(graph, i)); i++)
        if (is_present_of(kiln_value_name(output), input))
            break;
    return output;
}

static bool place(Arena *arena, Decoder *decoder, kiln_value *input) {
    const kiln_tensor_info *info = info_of(input);
    const Role role = role_of(info->name);
    if (role != ROLE_COUNT) {
        if (decoder->inputs[role] || (role_ranks[role] && info->rank != role_ranks[role]))
            return false;
        decoder->inputs[role] = input;
        return true;
    }
    Cache cache = {input, find_present(decoder->graph, info->name), info->dtype, info->rank};
    const bool is_cross = cache_suffix(info->name, "past") && strstr(info->name, "encoder");
    if (!info->rank || (!cache.present && !is_cross))
        return false;
    memcpy(cache.shape, info->shape, (size_t)info->rank * sizeof *info->shape);
    // Keys and values may be stacked before the batch.
    cache.batch_axis = info->rank == 5 && info->shape[0] == 2;
    VEC_PUSH(arena, is_cross ? &decoder->cross : &decoder->caches, cache);
    return true;
}

static void place_inputs(Arena *arena, Decoder *decoder, const char *name) {
    enum { MOST_LISTED = 12 };
    Text unplaced = text_create(arena);
    int count = 0;
    kiln_value *input;
    for (int i = 0; (input = kiln_graph_input(decoder->graph, i)); i++)
        if (!place(arena, decoder, input) && count++ < MOST_LISTED)
            text_format(&unplaced, "%s\"%s\"", count > 1 ? ", " : "", kiln_value_name(input));
    if (count > MOST_LISTED)
        text_format(&unplaced, " and %d more", count - MOST_LISTED);
    if (count)
        fail(KILN_UNSUPPORTED,
             "%s has inputs that Kiln cannot supply when generating: %s. It knows input_ids, attention_mask and "
             "position_ids of rank 2, cache_position, and each past_key_values.* that has an output present.*",
             name, unplaced.data);
    if (!decoder->inputs[ROLE_TOKENS] || !dtype_is_integer(info_of(decoder->inputs[ROLE_TOKENS])->dtype))
        fail(KILN_UNSUPPORTED, "%s has no input \"input_ids\" of integers, so it is no language model", name);
    if (!decoder->caches.count)
        fail(KILN_UNSUPPORTED,
             "%s has no cache: no inputs past_key_values.* with outputs present.*. Export it with one, as the tasks "
             "of optimum that end in -with-past do",
             name);
}

static kiln_value *find_scores(kiln_graph *graph, const char *name) {
    kiln_value *output, *first = NULL;
    for (int i = 0; (output = kiln_graph_output(graph, i)); i++) {
        if (!strcmp(kiln_value_name(output), "logits"))
            return output;
        if (!first && !cache_suffix(kiln_value_name(output), "present") && !strstr(kiln_value_name(output), "hidden"))
            first = output;
    }
    if (!first)
        fail(KILN_UNSUPPORTED, "%s has no output \"logits\"", name);
    return first;
}

// Sizes that the exporter left open, such as a head's, are those of the output. The one that stays open grows.
static void measure_cache(Cache *cache, const char *name) {
    const kiln_tensor_info *present = info_of(cache->present);
    bool fits = present->rank == cache->rank;
    cache->length_axis = -1;
    for (int axis = 0; fits && axis < cache->rank; axis++) {
        if (axis == cache->batch_axis || cache->shape[axis] >= 0 || (cache->shape[axis] = present->shape[axis]) >= 0)
            continue;
        fits = cache->length_axis < 0;
        cache->length_axis = axis;
    }
    if (!fits)
        fail(KILN_UNSUPPORTED,
             "%s: Kiln cannot tell the shape of the cache \"%s\"; only its batch and its length may vary", name,
             kiln_value_name(cache->past));
}

// A cache that holds only the window gives the same scores as a whole one, which is the kind that Kiln updates in
// place.
static void keep_whole_cache(kiln_graph *graph, kiln_node *node, const kiln_node_spec *spec) {
    kiln_attribute *kept = NEW_ARRAY(arena_scratch(), kiln_attribute, spec->attribute_count);
    kiln_node_spec whole = *spec;
    whole.attributes = kept;
    whole.attribute_count = 0;
    for (int i = 0; i < spec->attribute_count; i++)
        if (strcmp(spec->attributes[i].name, "sliding_window_cache") != 0)
            kept[whole.attribute_count++] = spec->attributes[i];
    if (whole.attribute_count == spec->attribute_count)
        return;
    kiln_node *replacement;
    require_success(kiln_graph_add_node(graph, &whole, &replacement));
    for (int i = 0; i < spec->output_count; i++)
        if (kiln_node_output(node, i))
            require_success(kiln_value_replace(kiln_node_output(node, i), kiln_node_output(replacement, i)));
}

// Returns whether there is any.
static bool prepare_group_queries(kiln_graph *graph) {
    bool has_any = false;
    kiln_node *node;
    for (int i = 0; (node = kiln_graph_node(graph, i)); i++) {
        const kiln_node_spec *spec;
        require_success(kiln_node_describe(node, &spec));
        if (!strcmp(spec->op_type, "GroupQueryAttention")) {
            has_any = true;
            keep_whole_cache(graph, node, spec);
        }
    }
    return has_any;
}

static void fix_input(Decoder *decoder, Role role, int64_t value) {
    if (!decoder->inputs[role])
        return;
    const kiln_tensor_info *info = info_of(decoder->inputs[role]);
    kiln_value *constant = info->rank ? INTS(decoder->graph, value) : add_int(decoder->graph, value);
    require_success(kiln_value_replace(decoder->inputs[role], add_cast(decoder->graph, constant, info->dtype)));
}

static DecoderTraits find_traits(const Decoder *decoder, bool has_group_query, const char *name) {
    const kiln_tensor_info *tokens = info_of(decoder->inputs[ROLE_TOKENS]), *scores = info_of(decoder->scores);
    if (scores->rank < 2 || scores->rank > 3 || scores->shape[scores->rank - 1] < 1 || !dtype_is_float(scores->dtype))
        fail(KILN_UNSUPPORTED, "%s: the output \"%s\" must be floats of the shape [batch, tokens, vocabulary]", name,
             scores->name);
    if (tokens->shape[1] == 0 || tokens->shape[1] > 1)
        fail(KILN_UNSUPPORTED, "%s takes exactly %d tokens in a run; export it with that size dynamic", name,
             (int)tokens->shape[1]);
    DecoderTraits traits = {scores->shape[scores->rank - 1], tokens->dtype, .batch = max_i64(tokens->shape[0], 0)};
    traits.scores_each_token = scores->rank == 3;
    traits.has_encoder = decoder->cross.count || decoder->inputs[ROLE_ENCODED];
    // Their branch with a cache was traced with one token, and may lack the causal mask.
    traits.takes_one_token = tokens->shape[1] == 1 || decoder->inputs[ROLE_USE_CACHE] || traits.has_encoder;

    int growing = 0;
    for (int i = 0; i < decoder->caches.count; i++)
        growing += decoder->caches.items[i].length_axis >= 0;
    const Cache *first = &decoder->caches.items[0];
    if (!growing && decoder->inputs[ROLE_CACHE_POSITION] && first->rank >= 4)
        traits.capacity = first->shape[first->rank - 2];
    // A recurrent state would take in the padding.
    if (decoder->inputs[ROLE_MASK] && (growing == decoder->caches.count || traits.capacity))
        traits.padding = has_group_query                   ? PADDING_RIGHT
                         : decoder->inputs[ROLE_POSITIONS] ? PADDING_LEFT
                                                           : PADDING_NONE;
    return traits;
}

Decoder decoder_read(Arena *arena, kiln_network *network, const char *name) {
    Decoder decoder = {kiln_network_graph(network)};
    const bool has_group_query = prepare_group_queries(decoder.graph);
    place_inputs(arena, &decoder, name);
    decoder.scores = find_scores(decoder.graph, name);
    fix_input(&decoder, ROLE_USE_CACHE, true);
    fix_input(&decoder, ROLE_SCORES_TO_KEEP, 1);
    for (int i = 0; i < decoder.caches.count; i++)
        measure_cache(&decoder.caches.items[i], name);
    decoder.traits = find_traits(&decoder, has_group_query, name);
    return decoder;
}
