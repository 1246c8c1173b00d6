// The reader of calibration caches, and the INT8 build that uses its ranges.
#include "../unit/models.h"
#include "harness.h"

#include <kiln/precision.h>

static void build(const uint8_t *data, size_t size) {
    Bytes model = model_of(perceptron_graph(arena_scratch(), 1));
    kiln_options *options = harness_options();
    kiln_engine *engine = NULL;
    const char *written;
    if (succeeded(kiln_options_set(options, "precision", "int8")) &&
        succeeded(kiln_options_set_calibration_cache(options, data, size)) &&
        succeeded(kiln_engine_build_from_memory(model.data, model.size, options, &engine)))
        succeeded(kiln_engine_calibration_cache(engine, &written));
    kiln_options_destroy(options);
    exercise(engine);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kiln_status status;
    CATCH(status, build(data, size));
    succeeded(status);
    return 0;
}
