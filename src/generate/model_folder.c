#include "generate/model_folder.h"

#include "base/file.h"
#include "base/json_reader.h"
#include "base/text.h"

#include <dirent.h>
#include <sys/stat.h>

static const char MERGED[] = "decoder_model_merged", WITH_PAST[] = "decoder_with_past_model";

static bool has_type(const char *path, mode_t type) {
    struct stat status;
    return stat(path, &status) == 0 && (status.st_mode & S_IFMT) == type;
}

// ---- The JSON files ----

// In the order in which their settings count. Each may be NULL.
typedef struct {
    Arena *arena;
    const Json *generation, *genai, *model;
} Configs;

// Hubs keep the ONNX files in a subfolder "onnx", below the rest.
static const Json *read_config(Arena *arena, const char *folder, const char *name) {
    const char *path = arena_format(arena, "%s%s", folder, name);
    const size_t length = strlen(folder), tail = strlen("/onnx/");
    if (!has_type(path, S_IFREG) && length >= tail && !strcmp(folder + length - tail, "/onnx/"))
        path = arena_format(arena, "%.*s/%s", (int)(length - tail), folder, name);
    if (!has_type(path, S_IFREG))
        return NULL;
    return json_parse(arena, file_read(arena, path), arena_format(arena, "\"%s\"", path), KILN_BAD_MODEL);
}

static const Json *setting(const Configs *configs, const char *key) {
    const Json *found = json_member(configs->generation, key);
    found = found ? found : json_member(configs->genai, key);
    return found ? found : json_member(configs->model, key);
}

static int64_t whole_number(const Json *json, const char *key) {
    if (json->kind != JSON_NUMBER || !(fabs(json->number) <= INT32_MAX) || json->number != floor(json->number))
        fail(KILN_BAD_MODEL, "\"%s\" in the model's configuration must hold whole numbers", key);
    return (int64_t)json->number;
}

// One token, or a list or an object of them. Negative ones stand for none.
static Tokens read_tokens(const Configs *configs, const char *key) {
    const Json *json = setting(configs, key);
    const bool is_many = json && json->kind >= JSON_ARRAY;
    Tokens tokens = {0};
    for (int i = 0; i < (is_many ? json->items.count : json != NULL); i++) {
        const int64_t token = whole_number(is_many ? json->items.items[i] : json, key);
        if (token >= 0)
            VEC_PUSH(configs->arena, &tokens, token);
    }
    return tokens;
}

// Whisper's goes on with the language, the task and the wish for no timestamps.
static Tokens read_start(const Configs *configs, bool has_languages) {
    static const char key[] = "forced_decoder_ids";
    Tokens start = read_tokens(configs, "decoder_start_token_id");
    start = start.count ? start : read_tokens(configs, "bos_token_id");
    const Json *forced = setting(configs, key);
    for (int i = 0; forced && i < forced->items.count; i++) {
        const Json *pair = forced->items.items[i];
        if (pair->items.count != 2 || whole_number(pair->items.items[0], key) != start.count)
            fail(KILN_BAD_MODEL, "\"%s\" in the model's configuration must pair 1, 2 and so on with tokens", key);
        const Json *token = pair->items.items[1];
        VEC_PUSH(configs->arena, &start, token->kind == JSON_NULL ? KILN_NO_TOKEN : whole_number(token, key));
    }
    if (has_languages && start.count == 1)
        VEC_PUSH(configs->arena, &start, KILN_NO_TOKEN);
    const Tokens last = read_tokens(configs, "no_timestamps_token_id");
    if (last.count && start.count && start.items[start.count - 1] != last.items[0])
        VEC_PUSH(configs->arena, &start, last.items[0]);
    return start;
}

static int64_t read_most_positions(const Configs *configs, bool has_encoder) {
    static const char *const keys[] = {"max_target_positions", "max_position_embeddings", "context_length",
                                       "n_positions"};
    // T5 has an "n_positions", but no limit.
    for (int i = 0; i < COUNT(keys) - has_encoder; i++)
        if (setting(configs, keys[i]))
            return max_i64(whole_number(setting(configs, keys[i]), keys[i]), 0);
    return 0;
}

static bool is_text(const Json *json, const char *text) {
    return json && json->kind == JSON_STRING && !strcmp(json->string, text);
}

// The builder's configuration has only the model's type, from which onnxruntime-genai takes this length too.
static int64_t read_rescaling_length(const Configs *configs) {
    enum { PHI3_LENGTH = 4096 };
    static const char key[] = "original_max_position_embeddings";
    const Json *rope = setting(configs, "rope_parameters");
    rope = rope ? rope : setting(configs, "rope_scaling");
    const Json *length = setting(configs, key) ? setting(configs, key) : json_member(rope, key);
    if (length && json_member(rope, "long_factor"))
        return max_i64(whole_number(length, key), 0);
    const Json *type = json_member(configs->genai, "type");
    return is_text(type, "phi3") || is_text(type, "phimoe") ? PHI3_LENGTH : 0;
}

// Marian's padding is one. A word of several tokens would need the sequence's past.
static void suppress_bad_words(const Configs *configs, Tokens *suppressed) {
    static const char key[] = "bad_words_ids";
    const Json *words = setting(configs, key);
    for (int i = 0; words && i < words->items.count; i++) {
        const Json *word = words->items.items[i];
        if (word->items.count == 1 && whole_number(word->items.items[0], key) >= 0)
            VEC_PUSH(configs->arena, suppressed, whole_number(word->items.items[0], key));
    }
}

// ---- The ONNX files ----

static int is_onnx_entry(const struct dirent *entry) {
    const char *dot = strrchr(entry->d_name, '.');
    return dot && !strcmp(dot, ".onnx");
}

static void close_folder(void *folder) { (void)closedir(folder); }

static const char *only_model(Arena *arena, const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        file_fail("list", path);
    arena_defer(arena_scratch(), close_folder, folder);
    Text names = text_create(arena);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (is_onnx_entry(entry))
            text_format(&names, "%s%s", count++ ? ", " : "", entry->d_name);
    if (!count)
        fail(KILN_INVALID_ARGUMENT,
             "the folder \"%s\" has no ONNX file; export the model with optimum-onnx or onnxruntime-genai's builder",
             path);
    if (count > 1)
        fail(KILN_INVALID_ARGUMENT, "the folder \"%s\" has several models (%s); give the decoder's file", path,
             names.data);
    return arena_format(arena, "%s/%s", path, names.data);
}

static const char *find_decoder(Arena *arena, const char *folder) {
    static const char *const names[] = {MERGED, WITH_PAST, "model"};
    for (int i = 0; i < COUNT(names); i++) {
        const char *path = arena_format(arena, "%s/%s.onnx", folder, names[i]);
        if (has_type(path, S_IFREG))
            return path;
    }
    const char *subfolder = arena_format(arena, "%s/onnx", folder);
    return has_type(subfolder, S_IFDIR) ? find_decoder(arena, subfolder) : only_model(arena, folder);
}

// The file whose name has `stem` where the decoder's has `own`, as in encoder_model_fp16.onnx; or NULL.
static const char *sibling(Arena *arena, const char *decoder, const char *own, const char *stem) {
    const char *name = basename(decoder);
    if (strncmp(name, own, strlen(own)) != 0)
        return NULL;
    const char *path = arena_format(arena, "%s%s%s", file_folder(arena, decoder), stem, name + strlen(own));
    return has_type(path, S_IFREG) ? path : NULL;
}

// The process may change its directory before the files are read again. Links stay, since a hub's cache is made of
// them.
static const char *absolute(Arena *arena, const char *path) {
    char *folder = realpath(file_folder(arena, path), NULL);
    if (!folder)
        file_fail("open", path);
    arena_defer(arena, free, folder);
    return arena_format(arena, "%s/%s", folder, basename(path));
}

ModelFolder model_folder_read(Arena *arena, const char *path) {
    ModelFolder model = {absolute(arena, has_type(path, S_IFDIR) ? find_decoder(arena, path) : path)};
    const bool is_merged = strstr(basename(model.decoder), MERGED);
    model.encoder = sibling(arena, model.decoder, is_merged ? MERGED : WITH_PAST, "encoder_model");
    model.first_step = is_merged ? model.decoder : sibling(arena, model.decoder, WITH_PAST, "decoder_model");

    const char *folder = file_folder(arena, model.decoder);
    const Configs configs = {arena, read_config(arena, folder, "generation_config.json"),
                             json_member(read_config(arena, folder, "genai_config.json"), "model"),
                             read_config(arena, folder, "config.json")};
    model.most_positions = read_most_positions(&configs, model.encoder);
    model.rescaling_length = read_rescaling_length(&configs);
    model.stop = read_tokens(&configs, "eos_token_id");
    model.suppressed = read_tokens(&configs, "suppress_tokens");
    suppress_bad_words(&configs, &model.suppressed);
    model.suppressed_first = read_tokens(&configs, "begin_suppress_tokens");
    if (model.encoder) {
        model.languages = read_tokens(&configs, "lang_to_id");
        model.start = read_start(&configs, model.languages.count);
        model.forced_first = read_tokens(&configs, "forced_bos_token_id");
    }
    return model;
}
