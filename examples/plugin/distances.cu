// The GPU half of the example plugin.
#include "distances.h"

constexpr int THREADS = 256;

static __device__ float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static __global__ void measure(const float *a, const float *b, float *lengths, int64_t rows, int64_t columns,
                               int64_t depth) {
    int64_t i = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (i >= rows + columns)
        return;
    const float *point = i < rows ? a + i * depth : b + (i - rows) * depth;
    lengths[i] = dot(point, point, depth);
}

static __global__ void pair_up(const float *a, const float *b, const float *lengths, float *distances, int64_t rows,
                               int64_t columns, int64_t depth, bool squared) {
    int64_t i = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (i >= rows * columns)
        return;
    int64_t row = i / columns;
    int64_t column = i % columns;
    float square =
        fmaxf(lengths[row] + lengths[rows + column] - 2 * dot(a + row * depth, b + column * depth, depth), 0);
    distances[i] = squared ? square : sqrtf(square);
}

static unsigned blocks_for(int64_t count) { return static_cast<unsigned>((count + THREADS - 1) / THREADS); }

const char *distances_enqueue_cuda(const kiln_plugin_call *call) {
    auto *a = static_cast<const float *>(call->inputs[0].data);
    auto *b = static_cast<const float *>(call->inputs[1].data);
    auto *distances = static_cast<float *>(call->outputs[0].data);
    auto *lengths = static_cast<float *>(call->workspace);
    auto stream = static_cast<cudaStream_t>(call->stream);
    int64_t rows = call->outputs[0].shape[0];
    int64_t columns = call->outputs[0].shape[1];
    int64_t depth = call->inputs[0].shape[1];

    measure<<<blocks_for(rows + columns), THREADS, 0, stream>>>(a, b, lengths, rows, columns, depth);
    pair_up<<<blocks_for(rows * columns), THREADS, 0, stream>>>(a, b, lengths, distances, rows, columns, depth,
                                                                distances_are_squared(call) != 0);
    cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
