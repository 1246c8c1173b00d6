/* What <NvInfer.h> and kilnrt.tensorrt share: TensorRT's objects, over Kiln's public API. It is no stable interface.
 *
 * Nearly everything is a property of an object, named as in TensorRT's Python API. Enumerations have the numbers of
 * TensorRT 10. Failures are returned as in kiln.h, and the caller logs them; only warnings and progress go to the log.
 * An engine serves any number of threads, and every other object one at a time. Callbacks must return. */
#ifndef KILN_TENSORRT_H
#define KILN_TENSORRT_H

#include <kiln/kiln.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Objects and their properties ---- */

typedef struct kiln_trt_object kiln_trt_object;

typedef enum {
    KILN_TRT_NONE = 0,   /* not set */
    KILN_TRT_INT = 1,    /* `integer`: also a truth value, an enumerator, a mask or an address */
    KILN_TRT_FLOAT = 2,  /* `real` */
    KILN_TRT_DIMS = 3,   /* `count` of `dims` */
    KILN_TRT_FLOATS = 4, /* `count` floats at `data`, which are copied */
    KILN_TRT_TEXT = 5,   /* a string at `data`, which is copied */
    KILN_TRT_WEIGHTS =
        6, /* `count` elements at `data`, of the DataType in `integer`; kept by reference until the build */
    KILN_TRT_OBJECT = 7 /* `data`, which is not retained for the caller */
} kiln_trt_kind;

typedef struct {
    kiln_trt_kind kind;
    int64_t integer;
    double real;
    int64_t count;
    const void *data; /* from a get, it lasts as long as the object */
    int64_t dims[KILN_MAX_RANK];
} kiln_trt_value;

/* Some properties take a `key`, which is a tensor's name, or an `index`; pass NULL and 0 for the others. */
KILN_API kiln_status kiln_trt_get(kiln_trt_object *object, const char *property, const char *key, int index,
                                  kiln_trt_value *value);
/* An INT will do for a FLOAT. */
KILN_API kiln_status kiln_trt_set(kiln_trt_object *object, const char *property, const char *key, int index,
                                  const kiln_trt_value *value);

typedef struct {
    const char *name;
    kiln_trt_kind kind;
    int takes_key, takes_index, is_writable;
} kiln_trt_property;

/* Describes the object's properties in turn. Returns 0 after the last. */
KILN_API int kiln_trt_list(const kiln_trt_object *object, int number, kiln_trt_property *property);

/* For each object that a call below has made, other than a tensor or a layer, which end with their network. An object
 * keeps those alive that it needs. */
KILN_API void kiln_trt_release(kiln_trt_object *object);

/* `user` must outlive all that is made with it, such as a network's engines and their contexts. */
typedef struct {
    kiln_log_level level;
    kiln_log_fn log;
    void *user;
} kiln_trt_logger;

/* ---- Networks ---- */

/* Layers of TensorRT 8 that have no number in 10. A parsed node that is like no layer has the last. */
enum { KILN_TRT_FULLY_CONNECTED = 100, KILN_TRT_ONNX_NODE = 101 };

KILN_API kiln_status kiln_trt_create_network(const kiln_trt_logger *logger, uint32_t flags, kiln_trt_object **network);
KILN_API kiln_status kiln_trt_add_input(kiln_trt_object *network, const char *name, int dtype, int rank,
                                        const int64_t *shape, kiln_trt_object **tensor);
/* Its other parameters are properties, which are checked when a shape is asked for or the engine is built. */
KILN_API kiln_status kiln_trt_add_layer(kiln_trt_object *network, int type, int input_count,
                                        kiln_trt_object *const *inputs, kiln_trt_object **layer);
/* Adds a model's nodes as layers. With `model` NULL it reads `path`; otherwise `path`, or NULL, locates its weights. */
KILN_API kiln_status kiln_trt_parse(kiln_trt_object *network, const void *model, size_t size, const char *path);
/* Whether Kiln has this operator of ONNX. */
KILN_API int kiln_trt_supports_operator(const char *op_type);

/* ---- Building ---- */

/* Flags of TensorRT 8 that have no number in 10. */
enum { KILN_TRT_STRICT_TYPES = 29, KILN_TRT_ENABLE_TACTIC_HEURISTIC = 30 };

KILN_API kiln_status kiln_trt_create_config(kiln_trt_object **config);
KILN_API kiln_status kiln_trt_create_profile(kiln_trt_object **profile);

typedef struct {
    void *user;
    int algorithm;   /* a CalibrationAlgoType */
    double quantile; /* of the legacy algorithm; 0 for the default */
    int batch_size;  /* used with an implicit batch */
    /* Fills in each input's address on the device. Returns 1, or 0 after the last batch, or -1 to fail the build. */
    int (*get_batch)(void *user, int count, const char **names, void **addresses);
    const void *(*read_cache)(void *user, size_t *size); /* NULL if there is none */
    void (*write_cache)(void *user, const void *data, size_t size);
} kiln_trt_calibrator;

typedef struct {
    void *user;
    void (*phase_start)(void *user, const char *phase, int steps);
    int (*step_complete)(void *user, const char *phase, int step); /* 0 cancels the build */
    void (*phase_finish)(void *user, const char *phase);
} kiln_trt_monitor;

/* The calibrator and the monitor may be NULL. A setting that Kiln cannot obey is refused here, by name. */
KILN_API kiln_status kiln_trt_build(kiln_trt_object *network, kiln_trt_object *config,
                                    const kiln_trt_calibrator *calibrator, const kiln_trt_monitor *monitor,
                                    kiln_trt_object **engine);

/* ---- Running ---- */

/* `threads` may be 0, for all. */
KILN_API kiln_status kiln_trt_deserialize(const kiln_trt_logger *logger, const void *data, size_t size, int threads,
                                          kiln_trt_object **engine);
KILN_API kiln_status kiln_trt_serialize(kiln_trt_object *engine, kiln_write_fn write, void *user);
KILN_API kiln_status kiln_trt_create_inspector(kiln_trt_object *engine, kiln_trt_object **inspector);
KILN_API kiln_status kiln_trt_create_context(kiln_trt_object *engine, kiln_trt_object **context);

typedef struct {
    void *user;
    void *(*reallocate)(void *user, const char *tensor, void *memory, uint64_t size, uint64_t alignment, void *stream);
    void (*notify_shape)(void *user, const char *tensor, int rank, const int64_t *shape);
} kiln_trt_allocator;

/* Copies `allocator`; NULL takes it away. */
KILN_API kiln_status kiln_trt_set_allocator(kiln_trt_object *context, const char *output,
                                            const kiln_trt_allocator *allocator);
/* Takes the addresses from a list of the inputs' and outputs', or of those for each profile in turn. */
KILN_API kiln_status kiln_trt_set_bindings(kiln_trt_object *context, int count, void *const *bindings);
/* Checks each address against the allocation that holds it, and queues a run. `batch_size` is 0 unless the call that
 * this serves has one. */
KILN_API kiln_status kiln_trt_execute(kiln_trt_object *context, int batch_size, void *stream, int wait);
/* Runs again on the last run's buffers, and reports each layer's time. */
KILN_API kiln_status kiln_trt_profile(kiln_trt_object *context,
                                      void (*report)(void *user, const char *layer, float milliseconds), void *user);

/* ---- Refitting ---- */

/* Its properties take the new weights. Its warnings go to the engine's log. */
KILN_API kiln_status kiln_trt_create_refitter(kiln_trt_object *engine, kiln_trt_object **refitter);
/* Takes all the weights of a model, in the place of those that were set. The arguments are as in kiln_trt_parse. */
KILN_API kiln_status kiln_trt_take_model(kiln_trt_object *refitter, const void *model, size_t size, const char *path);
/* Waits for the stream, reads the weights, and changes the engine. Each context takes the change at its next run. */
KILN_API kiln_status kiln_trt_refit(kiln_trt_object *refitter, void *stream);

#ifdef __cplusplus
}
#endif
#endif
