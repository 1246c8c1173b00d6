// Choosing the next token. A sample is the best token once Gumbel noise, times the temperature, is added to the scores.
#include "generate/step.h"

// A row of scores is searched in parts of this length, so that a GPU gives each part a block.
enum { PART = 1024 };
enum { TYPICAL_TOP_K = 50 };

typedef struct {
    kiln_value *scores, *tokens;
} Candidates;

// The first of the best along the last axis. NaN equals nothing, which leaves the token `vocabulary`.
static Candidates best_of(kiln_graph *g, Candidates all, int64_t vocabulary) {
    kiln_value *last_axis = INTS(g, -1), *best = OP(g, "ReduceMax", {all.scores, last_axis});
    kiln_value *tokens = OP(g, "Where", {OP(g, "Equal", {all.scores, best}), all.tokens, add_int(g, vocabulary)});
    return (Candidates){OP(g, "Squeeze", {best, last_axis}),
                        OP(g, "ReduceMin", {tokens, last_axis}, {{"keepdims", 0}})};
}

// From scores [rows, batch, vocabulary] to candidates [rows, batch, parts].
static Candidates best_of_parts(kiln_graph *g, kiln_value *scores, int64_t vocabulary) {
    const int64_t parts = divide_up(vocabulary, PART), part = parts > 1 ? PART : vocabulary;
    scores = OP(g, "Pad", {scores, INTS(g, 0, 0, 0, 0, 0, parts * part - vocabulary), add_float(g, -INFINITY)});
    kiln_value *tokens = add_reshape(g, add_range(g, add_int(g, 0), add_int(g, parts * part)), INTS(g, parts, part));
    return best_of(g, (Candidates){add_reshape(g, scores, INTS(g, 0, 0, parts, part)), tokens}, vocabulary);
}

// ---- Tokens that are never chosen ----

static void mark(bool *row, int64_t vocabulary, const Tokens *tokens, bool is_allowed) {
    for (int i = 0; i < tokens->count; i++)
        if (tokens->items[i] < vocabulary)
            row[tokens->items[i]] = is_allowed;
}

static kiln_value *suppress(StepBuilder *b, kiln_value *scores, int64_t vocabulary, const ModelFolder *folder) {
    if (!folder->suppressed.count && !folder->suppressed_first.count && !folder->languages.count &&
        !folder->forced_first.count)
        return scores;
    bool *table = NEW_ARRAY(arena_scratch(), bool, RULE_COUNT *vocabulary);
    bool *later = table + RULE_LATER * vocabulary, *first = table + RULE_FIRST * vocabulary;
    bool *language = table + RULE_LANGUAGE * vocabulary;
    memset(later, true, (size_t)vocabulary);
    mark(later, vocabulary, &folder->suppressed, false);
    if (!folder->forced_first.count)
        memcpy(first, later, (size_t)vocabulary);
    mark(first, vocabulary, &folder->suppressed_first, false);
    mark(first, vocabulary, &folder->forced_first, true);
    memset(language, !folder->languages.count, (size_t)vocabulary);
    mark(language, vocabulary, &folder->languages, true);

    kiln_graph *g = b->graph;
    kiln_value *rule = step_add_input(b, STEP_RULE, KILN_INT64, 1, (SizeRange[]){batch_size(b)});
    kiln_value *rules = add_constant(g, KILN_BOOL, 2, (int64_t[]){RULE_COUNT, vocabulary}, table);
    return OP(g, "Where", {OP(g, "Gather", {rules, rule}), scores, add_float(g, -INFINITY)});
}

// The least score that top-k and top-p keep in each row. As in transformers, top-p counts within the k best.
static kiln_value *least_kept(kiln_graph *g, kiln_value *scores, kiln_value *temperature, kiln_value *top_p,
                              kiln_value *k) {
    kiln_value *sorted = OP(g, "TopK", {scores, k});
    kiln_value *below_best = OP(g, "Sub", {sorted, OP(g, "ReduceMax", {sorted, INTS(g, -1)})});
    kiln_value *shares = OP(g, "Softmax", {OP(g, "Div", {below_best, temperature})});
    kiln_value *before = OP(g, "CumSum", {shares, add_int(g, -1)}, {{"exclusive", 1}});
    kiln_value *kept = OP(g, "Where", {OP(g, "Less", {before, top_p}), sorted, add_float(g, INFINITY)});
    kiln_value *least = OP(g, "ReduceMin", {kept, INTS(g, -1)});
    return OP(g, "Where", {OP(g, "Equal", {k, add_int(g, 0)}), add_float(g, -INFINITY), least});
}

// ---- Noise ----

static kiln_value *word(kiln_graph *g, uint64_t value) { return add_constant(g, KILN_UINT64, 0, NULL, &value); }

static kiln_value *shifted_right(kiln_graph *g, kiln_value *x, int bits) {
    return OP(g, "Div", {x, word(g, (uint64_t)1 << bits)});
}

// Output number `counter` of the SplitMix64 generator that starts from `state`, but for its last step, which changes
// only the low bits.
static kiln_value *split_mix(kiln_graph *g, kiln_value *state, kiln_value *counter) {
    kiln_value *x =
        OP(g, "Add", {state, OP(g, "Mul", {add_cast(g, counter, KILN_UINT64), word(g, 0x9e3779b97f4a7c15U)})});
    x = OP(g, "Mul", {OP(g, "BitwiseXor", {x, shifted_right(g, x, 30)}), word(g, 0xbf58476d1ce4e5b9U)});
    return OP(g, "Mul", {OP(g, "BitwiseXor", {x, shifted_right(g, x, 27)}), word(g, 0x94d049bb133111ebU)});
}

// [batch, vocabulary]
static kiln_value *gumbel_noise(kiln_graph *g, kiln_value *seeds, kiln_value *lengths, int64_t vocabulary) {
    enum { BITS = 23 }; // so that float32 holds each fraction exactly, strictly between 0 and 1
    kiln_value *first = add_reshape(g, OP(g, "Mul", {lengths, add_int(g, vocabulary)}), INTS(g, 0, 1));
    kiln_value *counters = OP(g, "Add", {first, add_range(g, add_int(g, 0), add_int(g, vocabulary))});
    kiln_value *words = split_mix(g, add_reshape(g, seeds, INTS(g, 0, 1)), counters);
    kiln_value *x = add_cast(g, add_cast(g, shifted_right(g, words, 64 - BITS), KILN_INT32), KILN_FLOAT32);
    x = OP(g, "Mul", {OP(g, "Add", {x, add_float(g, 0.5F)}), add_float(g, ldexpf(1, -BITS))});
    return OP(g, "Neg", {OP(g, "Log", {OP(g, "Neg", {OP(g, "Log", {x})})})});
}

// They have one row when sampling, and otherwise none.
static Candidates sample(StepBuilder *b, kiln_value *scores, int64_t vocabulary, kiln_value *lengths) {
    kiln_graph *g = b->graph;
    const SizeRange rows = {"samples", 0, 1, 1}, sorted = {"top_k", 0, min_i64(TYPICAL_TOP_K, vocabulary), vocabulary};
    kiln_value *as_rows = INTS(g, 1, 2);
    kiln_value *temperature =
        OP(g, "Unsqueeze", {step_add_input(b, STEP_TEMPERATURE, KILN_FLOAT32, 1, &rows), as_rows});
    kiln_value *top_p = OP(g, "Unsqueeze", {step_add_input(b, STEP_TOP_P, KILN_FLOAT32, 1, &rows), as_rows});
    kiln_value *k = add_size(g, step_add_input(b, STEP_TOP_K, KILN_UINT8, 2, (SizeRange[]){fixed_size(0), sorted}), 1);
    kiln_value *seeds = step_add_input(b, STEP_SEEDS, KILN_UINT64, 1, (SizeRange[]){batch_size(b)});

    scores = OP(g, "Expand", {scores, OP(g, "Shape", {temperature})});
    kiln_value *noisy =
        OP(g, "Add", {scores, OP(g, "Mul", {temperature, gumbel_noise(g, seeds, lengths, vocabulary)})});
    kiln_value *is_dropped = OP(g, "Less", {scores, least_kept(g, scores, temperature, top_p, k)});
    return best_of_parts(g, OP(g, "Where", {is_dropped, add_float(g, -INFINITY), noisy}), vocabulary);
}

static kiln_value *first_row(kiln_graph *g, kiln_value *x, kiln_value *otherwise) {
    return OP(g, "Gather", {OP(g, "Concat", {x, otherwise}, {{"axis", 0}}), add_int(g, 0)});
}

kiln_value *step_choose(StepBuilder *b, kiln_value *scores, int64_t vocabulary, kiln_value *lengths,
                        const ModelFolder *folder) {
    kiln_graph *g = b->graph;
    scores = OP(g, "Unsqueeze", {suppress(b, scores, vocabulary, folder), INTS(g, 0)});
    const Candidates sampled = sample(b, scores, vocabulary, lengths), greedy = best_of_parts(g, scores, vocabulary);
    const Candidates parts = {first_row(g, sampled.scores, greedy.scores), first_row(g, sampled.tokens, greedy.tokens)};
    return best_of(g, parts, vocabulary).tokens;
}
