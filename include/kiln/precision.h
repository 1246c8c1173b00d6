/* Low precision that can be trusted: calibration, error budgets and comparison with float32.
 *
 * These options are set with kiln_options_set:
 *   "layer-precision"     PATTERN=PRECISION, with commas between several. A pattern is the name of an ONNX node, in
 *                         which * stands for any text. Setting it again adds to the list, and later entries win.
 *   "unquantized-precision"  fp32, tf32, fp16 (the default) or bf16: for all that int8 and fp8 leave in floating point
 *   "weights"             int4 or int8: rounds the weights of products to that, in blocks of 32
 *   "calibration-method"  how ranges are chosen: mse (the default), minmax, entropy, percentile or percentile:P; or
 *                         placeholder, which needs no samples and gives an engine that is good for timing only
 *   "max-error"           the relative L2 error against float32 that each output may have on the samples; layers are
 *                         raised to wider precisions until it holds */
#ifndef KILN_PRECISION_H
#define KILN_PRECISION_H

#include <kiln/kiln.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The value of one tensor: dense, row-major and in host memory, with the type that the engine takes. Callers make
 * arrays of these, so it will never gain a field. */
typedef struct {
    const char *name;
    kiln_dtype dtype;
    int rank;
    const int64_t *shape;
    const void *data;
    size_t size; /* in bytes */
} kiln_tensor;

/* Gives the next sample: a value for each of the model's inputs, which must last until the next call or the end of the
 * build. Returns how many tensors it gave; 0 once there are no more samples; or a negative number, which fails the
 * build with KILN_CANCELLED. It is called on the building thread, and each sample is asked for once. */
typedef int (*kiln_sample_fn)(void *user, const kiln_tensor **tensors);

/* The samples for calibration, for "max-error" and for kiln_compare. `user` must outlive those calls. */
KILN_API void kiln_options_set_samples(kiln_options *options, kiln_sample_fn next, void *user);

/* Takes ranges from the text of a TensorRT calibration cache, which is copied, instead of from samples. */
KILN_API kiln_status kiln_options_set_calibration_cache(kiln_options *options, const void *text, size_t size);
/* The engine's ranges in that format, which live as long as it does. Fails if it was not calibrated. */
KILN_API kiln_status kiln_engine_calibration_cache(const kiln_engine *engine, const char **text);

/* Builds the model as `options` say and in float32, runs both on their samples, and hands `write` a JSON report of the
 * error of each output and each layer. A sample may also hold tensors that are named after outputs or other tensors
 * of the model, which then take the place of the float32 values. An error above `tolerance` is no failure of the call:
 * the report names the first such layer, and its "passed" is false if an output has one. */
KILN_API kiln_status kiln_compare(const char *model_path, const kiln_options *options, double tolerance,
                                  kiln_write_fn write, void *user);

/* One output or layer of that report. Only the library makes these two, and later versions may add fields. */
typedef struct {
    const char *name;
    const char *op_type, *tensor; /* NULL for an output */
    kiln_dtype dtype;             /* 0 for an output */
    double error, largest_error, largest_value;
    int64_t non_finite;
} kiln_deviation;

typedef struct {
    int samples, passed;
    const char *first_divergence, *first_overflow; /* layers' names, or NULL */
    int output_count, layer_count;
    const kiln_deviation *const *outputs, *const *layers;
    const char *json;
} kiln_comparison;

/* The same as kiln_compare, for programs that have no JSON reader. Returning nonzero fails the call. */
KILN_API kiln_status kiln_compare_into(const char *model_path, const kiln_options *options, double tolerance,
                                       int (*receive)(void *user, const kiln_comparison *comparison), void *user);

#ifdef __cplusplus
}
#endif
#endif
