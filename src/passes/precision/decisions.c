#include "passes/precision/decisions.h"

enum { WORDS = 2, WORD_BYTES = 4, BYTE_BITS = 8 };

static void write_record(Text *encoded, DecisionKind kind, const char *name, const uint32_t words[WORDS]) {
    text_format(encoded, "%c", kind);
    text_append(encoded, name, strlen(name) + 1);
    for (int i = 0; i < WORDS * WORD_BYTES; i++)
        text_append(encoded, &(uint8_t){(uint8_t)(words[i / WORD_BYTES] >> i % WORD_BYTES * BYTE_BITS)}, 1);
}

void decide_range(Text *encoded, const char *tensor, Range range) {
    uint32_t words[WORDS];
    memcpy(words, &range, sizeof words);
    write_record(encoded, DECISION_RANGE, tensor, words);
}

void decide_precision(Text *encoded, DecisionKind kind, const char *name, Precision precision) {
    write_record(encoded, kind, name, (uint32_t[WORDS]){precision});
}

void decide_method(Text *encoded, const char *method) {
    write_record(encoded, DECISION_METHOD, method, (uint32_t[WORDS]){0});
}

void decide_budget(Text *encoded, float max_error) {
    uint32_t words[WORDS] = {0};
    memcpy(words, &max_error, sizeof max_error);
    write_record(encoded, DECISION_BUDGET, "", words);
}

// decisions_read has accepted them.
void decide_precisions_of(Text *encoded, Bytes earlier) {
    for (size_t at = 0, size; at < earlier.size; at += size) {
        const char *record = (const char *)earlier.data + at;
        size = strlen(record) + 1 + (size_t)WORDS * WORD_BYTES;
        if (*record == DECISION_PATTERN || *record == DECISION_LAYER)
            text_append(encoded, record, size);
    }
}

static bool add_record(Arena *arena, Decisions *decisions, int kind, const char *name, const uint32_t words[WORDS]) {
    Precision precision = (Precision)words[0];
    Range range;
    memcpy(&range, words, sizeof range);
    switch (kind) {
    case DECISION_RANGE:
        VEC_PUSH(arena, &decisions->ranges, (NamedRange){name, range});
        return isfinite(range.low) && isfinite(range.high) && range.low <= 0 && range.high >= 0;
    case DECISION_PATTERN:
        VEC_PUSH(arena, &decisions->rules, (PrecisionRule){name, precision});
        return words[0] <= PRECISION_FP8;
    case DECISION_LAYER:
        table_put_string(decisions->layers, name, arena_copy(arena, &precision, sizeof precision));
        return words[0] <= PRECISION_FP8;
    case DECISION_METHOD: decisions->method = name; return true;
    case DECISION_BUDGET: memcpy(&decisions->budget, words, sizeof decisions->budget); return decisions->budget >= 0;
    default: return false;
    }
}

Decisions decisions_read(Arena *arena, Bytes encoded) {
    Decisions decisions = {.layers = table_create(arena), .method = ""};
    const uint8_t *bytes = encoded.data;
    for (size_t at = 0; at < encoded.size;) {
        const char *name = (const char *)bytes + at + 1;
        size_t words_at = at + 1 + strnlen(name, encoded.size - at - 1) + 1,
               end = words_at + (size_t)WORDS * WORD_BYTES;
        uint32_t words[WORDS] = {0};
        for (int i = 0; end <= encoded.size && i < WORDS * WORD_BYTES; i++)
            words[i / WORD_BYTES] |= (uint32_t)bytes[words_at + i] << i % WORD_BYTES * BYTE_BITS;
        if (end > encoded.size || !add_record(arena, &decisions, bytes[at], name, words))
            fail(KILN_BAD_ENGINE, "the engine's precision decisions are damaged, or come from a newer Kiln");
        at = end;
    }
    return decisions;
}

bool name_matches(const char *pattern, const char *name) {
    const char *after_star = NULL, *resume = NULL;
    while (*name) {
        if (*pattern == '*') {
            after_star = ++pattern;
            resume = name;
        } else if (*pattern == *name) {
            pattern++;
            name++;
        } else if (after_star) {
            pattern = after_star;
            name = ++resume;
        } else {
            return false;
        }
    }
    return !pattern[strspn(pattern, "*")];
}

bool decisions_precision(const Decisions *decisions, const char *name, Precision *precision) {
    const Precision *found = table_get_string(decisions->layers, name);
    for (int i = decisions->rules.count; !found && i-- > 0;)
        if (name_matches(decisions->rules.items[i].pattern, name))
            found = &decisions->rules.items[i].precision;
    if (found)
        *precision = *found;
    return found != NULL;
}
