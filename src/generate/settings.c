#include "generate/settings.h"

#include "base/error.h"
#include "base/suggest.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>

const Settings default_settings = {UNSET, UNSET, .top_p = 1, .stop.count = UNSET, .start.count = UNSET};

static float parse_temperature(const char *value) {
    static const double highest = 1e30; // noise times this is still a float32
    const double temperature = parse_number(value);
    if (!(temperature >= 0 && temperature <= highest))
        fail(KILN_INVALID_ARGUMENT, "the temperature must be a number from 0 to %g, not \"%s\"", highest, value);
    return temperature < FLT_MIN ? 0 : (float)temperature;
}

static float parse_top_p(const char *value) {
    const double share = parse_number(value);
    if (!(share > 0 && share <= 1))
        fail(KILN_INVALID_ARGUMENT, "top-p must be above 0 and at most 1, not \"%s\"", value);
    return fmaxf((float)share, FLT_MIN);
}

static uint64_t parse_seed(const char *value) {
    char *end;
    errno = 0;
    const uint64_t seed = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno)
        fail(KILN_INVALID_ARGUMENT, "the seed must be a whole number from 0 to 2^64 - 1, not \"%s\"", value);
    return seed;
}

static TokenSetting parse_tokens(const char *name, const char *list) {
    Arena *scratch = arena_scratch();
    TokenSetting tokens = {0};
    for (const char *at = list; *at;) {
        if (tokens.count == MOST_LISTED_TOKENS)
            fail(KILN_INVALID_ARGUMENT, "%s may have at most %d tokens", name, MOST_LISTED_TOKENS);
        const int length = (int)strcspn(at, ",");
        tokens.items[tokens.count++] = parse_count(arena_format(scratch, "each token of %s", name),
                                                   arena_format(scratch, "%.*s", length, at), 0, INT32_MAX);
        at += length + (at[length] == ',');
    }
    return tokens;
}

void settings_set(Settings *settings, const char *name, const char *value) {
    enum { MAX_LENGTH, MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P, SEED, STOP, START };
    static const char *const names[] = {"max-length", "max-tokens", "temperature", "top-k",
                                        "top-p",      "seed",       "stop",        "start"};
    const Settings *usual = &default_settings;
    int which = 0;
    while (which < COUNT(names) && strcmp(name, names[which]) != 0)
        which++;
    switch (which) {
    case MAX_LENGTH: settings->max_length = value ? parse_count(name, value, 2, INT32_MAX) : usual->max_length; break;
    case MAX_TOKENS: settings->max_tokens = value ? parse_count(name, value, 0, INT32_MAX) : usual->max_tokens; break;
    case TEMPERATURE: settings->temperature = value ? parse_temperature(value) : usual->temperature; break;
    case TOP_K: settings->top_k = value ? parse_count(name, value, 0, INT32_MAX) : usual->top_k; break;
    case TOP_P: settings->top_p = value ? parse_top_p(value) : usual->top_p; break;
    case SEED:
        settings->seed = value ? parse_seed(value) : 0;
        settings->has_seed = value;
        break;
    case STOP: settings->stop = value ? parse_tokens(name, value) : usual->stop; break;
    case START: settings->start = value ? parse_tokens(name, value) : usual->start; break;
    default:
        fail(KILN_INVALID_ARGUMENT, "a generator has no option \"%s\"; %s", name,
             suggest_name(arena_scratch(), name, names, COUNT(names)));
    }
}

Tokens setting_tokens(Arena *arena, const TokenSetting *setting, Tokens own) {
    if (setting->count == UNSET)
        return own;
    return (Tokens){arena_copy(arena, setting->items, sizeof setting->items), setting->count};
}
