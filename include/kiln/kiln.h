/* Kiln: compiles an ONNX model into an engine tuned for one device, and runs it.
 *
 * Errors.     A call that can fail returns a kiln_status: NULL on success, else an error that the caller frees.
 *             A handle that a failed call was to make is NULL.
 * Ownership.  The caller destroys each handle that it gets. Text and arrays that it passes in are not kept, unless the
 *             call says so. Those that it gets back belong to the library.
 * Callbacks.  They must return: they must not throw or longjmp. What they are passed lasts until then.
 * Threads.    An engine is immutable: any number of threads may make calls on it at once, short of destroying it.
 *             Options and contexts belong to one thread at a time. Calls without a handle are safe from any thread.
 * Versions.   Later versions may add values to the enumerations, options, and keys to JSON. Messages may change. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KILN_API __attribute__((visibility("default")))
#define KILN_VERSION "0.2.0"
#define KILN_MAX_RANK 16

/* The version of the library that is loaded, as "major.minor.patch". */
KILN_API const char *kiln_version(void);

/* ---- Errors ---- */

typedef struct kiln_error *kiln_status;

typedef enum {
    KILN_OK = 0,
    KILN_INVALID_ARGUMENT = 1, /* an option, name, shape or buffer that the caller gave */
    KILN_IO_ERROR = 2,
    KILN_BAD_MODEL = 3,
    KILN_BAD_ENGINE = 4,
    KILN_UNSUPPORTED = 5, /* valid, but beyond what Kiln does or beyond a stated limit */
    KILN_OUT_OF_MEMORY = 6,
    KILN_NO_DEVICE = 7,    /* the device, or a library that it needs, is missing or unusable */
    KILN_DEVICE_FAULT = 8, /* the device failed; it stays unusable until the process ends */
    KILN_BAD_DATA = 9,     /* the values of an input, such as an index out of range */
    KILN_CANCELLED = 10,
    KILN_INTERNAL = 11
} kiln_code;

/* KILN_OK for NULL. */
KILN_API kiln_code kiln_status_code(kiln_status status);
/* Names the cause and, where there is one, the remedy. Valid until the status is freed. */
KILN_API const char *kiln_status_message(kiln_status status);
/* Accepts NULL, like every call here that frees or destroys. */
KILN_API void kiln_status_free(kiln_status status);

/* ---- Element types ---- */

/* Numbered as in ONNX. An element narrower than a byte takes a whole byte, and sits in its low bits. */
typedef enum {
    KILN_FLOAT32 = 1,
    KILN_UINT8 = 2,
    KILN_INT8 = 3,
    KILN_UINT16 = 4,
    KILN_INT16 = 5,
    KILN_INT32 = 6,
    KILN_INT64 = 7,
    KILN_BOOL = 9,
    KILN_FLOAT16 = 10,
    KILN_FLOAT64 = 11,
    KILN_UINT32 = 12,
    KILN_UINT64 = 13,
    KILN_BFLOAT16 = 16,
    KILN_FLOAT8_E4M3FN = 17,
    KILN_FLOAT8_E4M3FNUZ = 18,
    KILN_FLOAT8_E5M2 = 19,
    KILN_FLOAT8_E5M2FNUZ = 20,
    KILN_UINT4 = 21,
    KILN_INT4 = 22,
    KILN_FLOAT4_E2M1 = 23,
    KILN_FLOAT8_E8M0 = 24,
    KILN_UINT2 = 25,
    KILN_INT2 = 26,
    KILN_FLOAT6_E2M3 = 27,
    KILN_FLOAT6_E3M2 = 28
} kiln_dtype;

/* NumPy's name for the type, such as "float32"; NULL if `dtype` is not a type. */
KILN_API const char *kiln_dtype_name(kiln_dtype dtype);
/* Bytes per element; 0 if `dtype` is not a type. */
KILN_API size_t kiln_dtype_size(kiln_dtype dtype);

/* ---- Options for building and loading ---- */

typedef struct kiln_options kiln_options;

typedef enum { KILN_LOG_ERROR = 0, KILN_LOG_WARNING = 1, KILN_LOG_INFO = 2, KILN_LOG_VERBOSE = 3 } kiln_log_level;

/* May be called from any thread, one call at a time, for as long as the engine lives. */
typedef void (*kiln_log_fn)(void *user, kiln_log_level level, const char *message);
/* Called on the building thread, until the build or load returns. Returning nonzero cancels that. */
typedef int (*kiln_progress_fn)(void *user, const char *phase, int64_t done, int64_t total);
/* Takes the next piece of a file or report, on the caller's thread. Returning nonzero fails the call. */
typedef int (*kiln_write_fn)(void *user, const void *data, size_t size);

/* Options with every default. */
KILN_API kiln_status kiln_options_create(kiln_options **options);
KILN_API void kiln_options_destroy(kiln_options *options);

/* Sets one option from text. Unless it is repeatable, the last value counts.
 *   "device"     auto (the default), cpu, cuda or cuda:N
 *   "precision"  fp32 (the default), tf32, fp16, bf16, int8 or fp8
 *   "threads"    CPU threads; by default, as many as the process may use
 *   "workspace"  the most scratch memory that one layer's tactic may ask for, such as 4G
 *   "arch"       builds for a GPU that is absent, such as sm_75
 *   "exact"      1: loading fails where it would have to tune or compile again
 *   "disable"    optimising passes and tactics to leave out, by name, with commas between; "passes" is all passes
 *   "plugin"     the path of a library with custom operators (see kiln/plugin.h), which is loaded at once; repeatable
 *   "type"       NAME=TYPE, such as image=uint8: the same as kiln_options_set_type; repeatable
 *   "state"      INPUT=OUTPUT: contexts keep that output, as the input of their next run (see kiln/state.h); repeatable
 *   "refittable" 1: the engine's weights can be replaced (see kiln/refit.h)
 *   "interface-only"  1: only reads the model, for its inputs, outputs and errors; the engine cannot run
 *   "as-built"   1: a saved engine is opened without a device and cannot run; it describes itself as it was built.
 *                A model, or an engine from Kiln 0.1.0, opens as usual.
 * kiln/precision.h adds more. A saved engine keeps its precisions, workspace, "disable", shapes, types, state
 * and "refittable". */
KILN_API kiln_status kiln_options_set(kiln_options *options, const char *name, const char *value);

/* Says which shapes an input takes, and which to tune for. A size of -1 in `max` has no limit. Profiles are
 * numbered from 0, without gaps. */
KILN_API kiln_status kiln_options_set_shape(kiln_options *options, int profile, const char *input, int rank,
                                            const int64_t *min, const int64_t *opt, const int64_t *max);

/* Gives an input or output another type than the model's; the engine converts it as ONNX's Cast does. */
KILN_API kiln_status kiln_options_set_type(kiln_options *options, const char *tensor, kiln_dtype dtype);

/* Messages more detailed than `level` are dropped. Without a callback, Kiln is silent. `user` must outlive the engines
 * that are made with these options, and their contexts. */
KILN_API void kiln_options_set_log(kiln_options *options, kiln_log_level level, kiln_log_fn log, void *user);
/* NULL takes the callback away. */
KILN_API void kiln_options_set_progress(kiln_options *options, kiln_progress_fn progress, void *user);

/* ---- Engines ---- */

typedef struct kiln_engine kiln_engine;

/* Compiles an ONNX model. `options` may be NULL, and may be destroyed once a call returns. The engine keeps its own
 * copy of the model and its external data, so the files or bytes may change or go once the call returns. */
KILN_API kiln_status kiln_engine_build(const char *model_path, const kiln_options *options, kiln_engine **engine);
KILN_API kiln_status kiln_engine_build_from_memory(const void *model, size_t size, const kiln_options *options,
                                                   kiln_engine **engine);

/* The same, but these open a saved engine too. An engine holds machine code: trust it as a program. */
KILN_API kiln_status kiln_engine_load(const char *path, const kiln_options *options, kiln_engine **engine);
KILN_API kiln_status kiln_engine_load_from_memory(const void *data, size_t size, const kiln_options *options,
                                                  kiln_engine **engine);

/* Replaces the file in one step, so a failure or an interruption leaves an existing file as it was, and no other.
 * It refuses to replace the ONNX model or the external data that the engine was built from. */
KILN_API kiln_status kiln_engine_save(const kiln_engine *engine, const char *path);
/* Hands the same bytes to `write`, piece by piece. */
KILN_API kiln_status kiln_engine_serialize(const kiln_engine *engine, kiln_write_fn write, void *user);

/* The engine is freed once its contexts are destroyed too. */
KILN_API void kiln_engine_destroy(kiln_engine *engine);

/* "cpu" or "cuda:N". Strings and arrays that an engine returns live as long as it does. */
KILN_API const char *kiln_engine_device(const kiln_engine *engine);
/* The absolute path of each regular file that the engine was read from: the model or the saved engine, then the
 * external data. NULL if `index` is out of range. */
KILN_API const char *kiln_engine_source_path(const kiln_engine *engine, int index);
/* JSON: the options, inputs, outputs, memory, and each layer with its ONNX nodes, types and tactics. */
KILN_API kiln_status kiln_engine_describe(const kiln_engine *engine, const char **json);

/* An input or output. Only the library makes these, and later versions may add fields at the end. */
typedef struct {
    const char *name;
    kiln_dtype dtype;
    int rank;
    const int64_t *shape;     /* -1 where the size is dynamic */
    const char *const *sizes; /* the same as text, such as "3" or "2*batch"; of the first profile */
} kiln_tensor_info;

/* An initializer that the model also lists as an input is a weight, and does not count. */
KILN_API int kiln_engine_input_count(const kiln_engine *engine);
KILN_API int kiln_engine_output_count(const kiln_engine *engine);
/* In the model's order; NULL if `index` is out of range. */
KILN_API const kiln_tensor_info *kiln_engine_input(const kiln_engine *engine, int index);
KILN_API const kiln_tensor_info *kiln_engine_output(const kiln_engine *engine, int index);

/* At least 1: without a stated profile, an engine has one that takes any shape that the model allows. */
KILN_API int kiln_engine_profile_count(const kiln_engine *engine);
/* Fills arrays of the input's rank. A size without an upper limit has -1 in `max`. */
KILN_API kiln_status kiln_engine_profile(const kiln_engine *engine, int profile, const char *input, int64_t *min,
                                         int64_t *opt, int64_t *max);

/* ---- Contexts: the shapes, buffers and memory of one run at a time ---- */

typedef struct kiln_context kiln_context;

typedef enum { KILN_MEMORY_HOST = 0, KILN_MEMORY_DEVICE = 1 } kiln_memory;

/* The context keeps its engine alive. */
KILN_API kiln_status kiln_context_create(const kiln_engine *engine, kiln_context **context);
/* Waits for work that is still in flight. */
KILN_API void kiln_context_destroy(kiln_context *context);

/* Sets one option from text.
 *   "check"       1: poison and fence every buffer, wait after each layer, and name the layer at fault
 *   "allow-overflow"  1: let a value that overflows float16 become infinite, as for timing on made-up inputs
 *   "random-series"   N: start series N of the random operators' numbers; a new context has series 0
 *   "state-capacity"  N: the most rows that state can grow to (see kiln/state.h); 0 for the default
 *   "time-limit"  seconds after which a run, or a wait for queued runs, fails with KILN_CANCELLED; 0 for none */
KILN_API kiln_status kiln_context_set(kiln_context *context, const char *name, const char *value);

/* Needed for an input with dynamic sizes. The first profile that holds all the inputs' shapes is used. */
KILN_API kiln_status kiln_context_set_shape(kiln_context *context, const char *input, int rank, const int64_t *shape);
/* Fills an array of the tensor's rank. A size that depends on data is -1, except from the end of a run until an
 * input is bound again. */
KILN_API kiln_status kiln_context_get_shape(kiln_context *context, const char *name, int64_t *shape);

/* Binds a dense, row-major buffer of `size` bytes, which the caller keeps alive while runs use it. Inputs are only
 * read. A buffer that is too small is refused, by name, before anything runs. On a CPU engine all memory is host
 * memory. Where an output is also an input, the name binds the input; kiln_context_read gives the output. */
KILN_API kiln_status kiln_context_bind(kiln_context *context, const char *name, void *data, size_t size,
                                       kiln_memory memory);
/* Undoes a bind. An output without a buffer stays in the context's own memory, for kiln_context_read. */
KILN_API kiln_status kiln_context_unbind(kiln_context *context, const char *name);
/* Copies an output of the last run into `data`, and waits. */
KILN_API kiln_status kiln_context_read(kiln_context *context, const char *output, void *data, size_t size,
                                       kiln_memory memory);

/* The bytes of activation memory for the largest shapes of any profile; without limits, for typical shapes. */
KILN_API size_t kiln_engine_memory_size(const kiln_engine *engine);
/* Gives the context its activation memory, on the engine's device and aligned to 256 bytes, instead of letting it
 * allocate that at its first run. The caller keeps it alive while runs use it. Contexts that never run at the same
 * time may share it. NULL undoes this. */
KILN_API kiln_status kiln_context_set_memory(kiln_context *context, void *data, size_t size);

/* Runs, and waits for the results. */
KILN_API kiln_status kiln_context_run(kiln_context *context);
/* Queues a run on a CUDA stream (NULL is the default stream), which may be capturing. It does not wait, unless the
 * model's control flow or sizes depend on data. On the CPU it runs at once. */
KILN_API kiln_status kiln_context_enqueue(kiln_context *context, void *stream);
/* Waits for the queued runs, and returns what went wrong in them. */
KILN_API kiln_status kiln_context_synchronize(kiln_context *context);
/* Makes the run in progress, or the wait for those that are queued, fail with KILN_CANCELLED; later runs are not
 * affected. Safe from any thread, and from a signal handler, for as long as the context lives. */
KILN_API void kiln_context_cancel(kiln_context *context);

/* Times `runs` back-to-back runs on the device, without the copies to and from host buffers; gives their mean.
 * Unless it is NULL, `before_run` is called before each, and may bind other device buffers. If it returns the status
 * of a call that failed, this call ends and returns that. */
KILN_API kiln_status kiln_context_time(kiln_context *context, int runs, kiln_status (*before_run)(void *user),
                                       void *user, double *milliseconds);
/* Times each layer of one run, in the order of kiln_engine_describe. `count` is the room in `milliseconds`. */
KILN_API kiln_status kiln_context_time_layers(kiln_context *context, double *milliseconds, int count);
/* The layers of all profiles, and of the bodies of If and Loop. */
KILN_API int kiln_engine_layer_count(const kiln_engine *engine);

/* ---- Device memory, for callers that do not use CUDA themselves ---- */

/* Aligned to 256 bytes; host memory for a CPU engine. Free it, with the same engine, before that is destroyed. */
KILN_API kiln_status kiln_device_allocate(const kiln_engine *engine, size_t size, void **data);
KILN_API void kiln_device_free(const kiln_engine *engine, void *data);
/* For an interface that passes no sizes: the bytes from `data` to the end of its allocation on the engine's device.
 * That is SIZE_MAX where it cannot be known, as on the CPU. Fails if the device cannot use the pointer. */
KILN_API kiln_status kiln_device_extent(const kiln_engine *engine, const void *data, size_t *size);
/* Copies between any two of host and device memory, and waits. */
KILN_API kiln_status kiln_device_copy(const kiln_engine *engine, void *to, const void *from, size_t size);

#ifdef __cplusplus
}
#endif
#endif
