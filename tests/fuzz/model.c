// The ONNX reader, and everything behind it: the passes, fusion, planning and a run on the CPU.
#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kiln_options *options = harness_options();
    kiln_engine *engine = NULL;
    // The length chooses the precision, so that every byte stays the model's.
    succeeded(kiln_options_set(options, "precision", size % 4 ? "fp32" : "fp16"));
    succeeded(kiln_engine_build_from_memory(data, size, options, &engine));
    kiln_options_destroy(options);
    exercise(engine);
    return 0;
}
