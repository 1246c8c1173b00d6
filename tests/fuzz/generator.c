// Generation from a folder. The input is its configuration, a zero byte, and its decoder.
#include "harness.h"

#include <kiln/generate.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PROMPTS = 2 };

static void write_file(const char *path, const uint8_t *data, size_t size) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file))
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
                   kiln_engine_memory_size(kiln_generator_engine(generator)) <= MOST_BYTES;
    int64_t tokens[PROMPTS];
    for (int unfinished = PROMPTS; goes_on && unfinished;)
        goes_on = succeeded(kiln_generator_next(generator, tokens, &unfinished));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *end = memchr(data, 0, size);
    char folder[] = "/tmp/kiln-fuzz-XXXXXX", config[sizeof folder + 32], model[sizeof config];
    if (!end || !mkdtemp(folder))
        return 0;
    (void)snprintf(config, sizeof config, "%s/%s", folder, size % 3 ? "config.json" : "genai_config.json");
    (void)snprintf(model, sizeof model, "%s/model.onnx", folder);
    write_file(config, data, (size_t)(end - data));
    write_file(model, end + 1, size - (size_t)(end + 1 - data));

    kiln_options *options = harness_options();
    kiln_generator *generator = NULL;
    if (succeeded(kiln_generator_create(folder, options, &generator)))
        generate(generator, size % 2);
    kiln_generator_destroy(generator);
    kiln_options_destroy(options);
    if (unlink(config) || unlink(model) || rmdir(folder))
        abort();
    return 0;
}
