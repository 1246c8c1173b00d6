/* A GPU's memory and streams without an engine, for programs that do not use CUDA themselves.
 *
 * `gpu` is the N of "cuda:N". A stream is CUDA's own, and NULL is the default one. All these calls work in the GPU's
 * primary context, as engines and the CUDA runtime do, and are safe from any thread. */
#ifndef KILN_GPU_H
#define KILN_GPU_H

#include <kiln/kiln.h>

#ifdef __cplusplus
extern "C" {
#endif

/* 0 without a working driver. It takes no memory on any GPU. */
KILN_API int kiln_gpu_count(void);

/* Aligned to 256 bytes. */
KILN_API kiln_status kiln_gpu_allocate(int gpu, size_t size, void **data);
KILN_API void kiln_gpu_free(int gpu, void *data);
/* Queues a copy between any two of host and device memory. */
KILN_API kiln_status kiln_gpu_copy(int gpu, void *to, const void *from, size_t size, void *stream);

/* It keeps order with the default stream, as one from cudaStreamCreate does. */
KILN_API kiln_status kiln_gpu_stream_create(int gpu, void **stream);
/* Work that is queued on it still runs. */
KILN_API void kiln_gpu_stream_destroy(int gpu, void *stream);
/* Whether the stream's work is being captured into a CUDA graph. */
KILN_API kiln_status kiln_gpu_stream_is_capturing(int gpu, void *stream, int *is_capturing);
/* Records an event of CUDA's after the stream's work so far. */
KILN_API kiln_status kiln_gpu_event_record(int gpu, void *event, void *stream);
/* Waits for the stream's work. */
KILN_API kiln_status kiln_gpu_stream_synchronize(int gpu, void *stream);
/* Waits for the work of all streams. */
KILN_API kiln_status kiln_gpu_synchronize(int gpu);

#ifdef __cplusplus
}
#endif
#endif
