/* State: tensors that stay in a context from one run to the next, such as a cache of keys and values.
 *
 * The option "state" pairs inputs with outputs, as INPUT=OUTPUT. A * on each side stands for the same text, as in
 * past_key_values.*=present.*, and the option is repeatable. What one run gives as the output, the next takes as the
 * input. Neither is then among the engine's inputs and outputs, and the pair goes by the input's name.
 *
 * A new context's state is zeros. A dynamic size is taken from the inputs where the model relates it to them, and else
 * starts at the least that the profile allows, so a cache starts empty; one that could never grow from 0 starts at 1.
 * kiln_context_get_shape gives the present shape.
 *
 * State that the model appends to has a capacity: the context's option "state-capacity", or else the profile's limit,
 * or else 4096. A run that would pass it is refused, and changes nothing. */
#ifndef KILN_STATE_H
#define KILN_STATE_H

#include <kiln/kiln.h>

#ifdef __cplusplus
extern "C" {
#endif

KILN_API int kiln_engine_state_count(const kiln_engine *engine);
/* With the type that it is kept in: under a precision of 16 bits, that of a float32 cache has 16 bits too.
 * NULL if `index` is out of range. */
KILN_API const kiln_tensor_info *kiln_engine_state(const kiln_engine *engine, int index);

/* These two copy dense, row-major values, and wait for the queued runs and for the copy. */
KILN_API kiln_status kiln_context_read_state(kiln_context *context, const char *name, void *data, size_t size,
                                             kiln_memory memory);
/* NULL `data` stands for zeros. */
KILN_API kiln_status kiln_context_write_state(kiln_context *context, const char *name, int rank, const int64_t *shape,
                                              const void *data, size_t size, kiln_memory memory);
/* Puts all state back as in a new context. It keeps its memory. */
KILN_API kiln_status kiln_context_reset_state(kiln_context *context);

#ifdef __cplusplus
}
#endif
#endif
