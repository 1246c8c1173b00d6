// The ONNX reader, and everything behind it: the passes, fusion, planning and a run on the CPU.
#include "harness.h"

static const char *const SETTINGS[][2] = {
    {"precision", "fp32"},
    {"precision", "fp16"},
    {"precision", "fp32"},
    {"weights", "int4"},
    {"precision", "fp32"},
    {"refittable", "1"},
    {"state", "past_key_values.*=present.*"},
    {"weights", "int8"},
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kiln_options *options = harness_options();
    kiln_engine *engine = NULL;
    // The length chooses the setting, so that every byte stays the model's.
    const char *const *setting = SETTINGS[size % (sizeof SETTINGS / sizeof *SETTINGS)];
    succeeded(kiln_options_set(options, setting[0], setting[1]));
    succeeded(kiln_engine_build_from_memory(data, size, options, &engine));
    kiln_options_destroy(options);
    exercise(engine);
    return 0;
}
