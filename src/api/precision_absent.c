// Stands in for the calls of precision.h until src/precision defines them.
#include "base/error.h"

#include <kiln/precision.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define WEAK __attribute__((weak))

static kiln_status absent(void) {
    kiln_status status;
    CATCH(status, fail(KILN_UNSUPPORTED, "this build has no calibration"));
    return status;
}

WEAK void kiln_options_set_samples(kiln_options *options, kiln_sample_fn next, void *user) {}
WEAK kiln_status kiln_options_set_calibration_cache(kiln_options *options, const void *text, size_t size) {
    return absent();
}
WEAK kiln_status kiln_engine_calibration_cache(const kiln_engine *engine, const char **text) { return absent(); }
WEAK kiln_status kiln_compare(const char *model_path, const kiln_options *options, double tolerance,
                              int (*write)(void *user, const void *data, size_t size), void *user) {
    return absent();
}
