// The options of kiln_generator_set.
#pragma once

#include "generate/model_folder.h"

enum { UNSET = -1, MOST_LISTED_TOKENS = 1024 };

typedef struct {
    int count; // may be UNSET
    int64_t items[MOST_LISTED_TOKENS];
} TokenSetting;

typedef struct {
    int64_t max_length, max_tokens; // may be UNSET
    float temperature, top_p;
    int64_t top_k;
    bool has_seed;
    uint64_t seed;
    TokenSetting stop, start;
} Settings;

extern const Settings default_settings;

// NULL stands for the default. A failure changes nothing.
void settings_set(Settings *settings, const char *name, const char *value);
// A copy of the setting; or `own`, if it is unset.
Tokens setting_tokens(Arena *arena, const TokenSetting *setting, Tokens own);
