// Generation. The input is a folder's files, with SEPARATOR between them: its configuration, then its models. Without
// a separator, it is a decoder in memory.
#include "base/common.h"
#include "harness.h"

#include <kiln/generate.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PROMPTS = 2, MOST_FILES = 4, LONGEST_PATH = 64 };

static const char SEPARATOR[] = "<file>";

// By their number.
static const char *const MODEL_NAMES[MOST_FILES][MOST_FILES - 1] = {
    [1] = {"model.onnx"},
    [2] = {"encoder_model.onnx", "decoder_model_merged.onnx"},
    [3] = {"encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"},
};

static void write_file(const char *path, Bytes bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes.data, 1, bytes.size, file) != bytes.size || fclose(file))
        abort();
}

static void generate(kiln_generator *generator, bool samples) {
    static const int64_t ids[] = {1, 3, 2}, lengths[PROMPTS] = {3, 1};
    const kiln_tensor prompts[PROMPTS] = {{"", KILN_INT64, 1, &lengths[0], ids, sizeof ids},
                                          {"", KILN_INT64, 1, &lengths[1], ids, sizeof *ids}};
    bool goes_on = succeeded(kiln_generator_set(generator, "max-length", "8")) &&
                   succeeded(kiln_generator_set(generator, "temperature", samples ? "0.7" : "0")) &&
                   succeeded(kiln_generator_set(generator, "top-p", "0.9")) &&
                   succeeded(kiln_generator_set(generator, "seed", "1")) &&
                   succeeded(kiln_generator_start(generator, PROMPTS, prompts)) &&
                   kiln_engine_memory_size(kiln_generator_engine(generator)) <= MOST_MEMORY;
    int64_t tokens[PROMPTS];
    for (int unfinished = PROMPTS; goes_on && unfinished;)
        goes_on = succeeded(kiln_generator_next(generator, tokens, &unfinished));
    harness_runs += goes_on;
}

// The last file takes the rest.
static int split(const uint8_t *data, size_t size, Bytes *files) {
    int count = 0;
    for (const uint8_t *end; count < MOST_FILES - 1 && (end = memmem(data, size, SEPARATOR, strlen(SEPARATOR)));) {
        files[count++] = (Bytes){data, (size_t)(end - data)};
        size -= (size_t)(end - data) + strlen(SEPARATOR);
        data = end + strlen(SEPARATOR);
    }
    files[count] = (Bytes){data, size};
    return count + 1;
}

static void generate_from_folder(const Bytes *files, int count, const kiln_options *options, size_t choice) {
    char folder[] = "/tmp/kiln-fuzz-XXXXXX", paths[MOST_FILES][LONGEST_PATH];
    if (!mkdtemp(folder))
        abort();
    for (int i = 0; i < count; i++) {
        const char *config = choice % 3 ? "config.json" : "genai_config.json";
        (void)snprintf(paths[i], sizeof paths[i], "%s/%s", folder, i ? MODEL_NAMES[count - 1][i - 1] : config);
        write_file(paths[i], files[i]);
    }
    kiln_generator *generator;
    if (succeeded(kiln_generator_create(folder, options, &generator)))
        generate(generator, choice % 2);
    kiln_generator_destroy(generator);
    for (int i = 0; i < count; i++)
        if (unlink(paths[i]))
            abort();
    if (rmdir(folder))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Bytes files[MOST_FILES];
    const int count = split(data, size, files);
    kiln_options *options = harness_options();
    kiln_generator *generator = NULL;
    if (count > 1)
        generate_from_folder(files, count, options, size);
    else if (succeeded(kiln_generator_create_from_memory(data, size, options, &generator)))
        generate(generator, size % 2);
    kiln_generator_destroy(generator);
    kiln_options_destroy(options);
    return 0;
}
