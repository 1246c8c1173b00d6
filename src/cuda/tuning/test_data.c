// The host's side of cuda/tuning/test_data.cu.
#include "base/hash.h"
#include "cuda/driver/stream.h"

enum { THREADS = 256, BLOCKS_PER_MULTIPROCESSOR = 8, MIN_ELEMENTS_PER_BLOCK = 16 * THREADS, BYTE_VALUES = 256 };

#define ENCODINGS(X) X(BYTE) X(FLOAT16) X(BFLOAT16) X(FLOAT32) X(FLOAT64) X(INTEGER)
#define AS_ENUMERATOR(name) ENCODING_##name,
#define AS_TEXT(name) "ENCODING_" #name ", "
typedef enum { ENCODINGS(AS_ENUMERATOR) } Encoding;

typedef struct {
    int encoding, size;
    float values[BYTE_VALUES];
    uint8_t random_bytes[BYTE_VALUES];
} Format;

typedef struct TestKernels {
    GpuFunction *randomize, *compare;
    int max_blocks;
    Difference *results; // one for each block
} TestKernels;

static const TestKernels *test_kernels(Stream *stream) {
    if (stream->test_kernels)
        return stream->test_kernels;
    Device *device = stream->device;
    Arena *scratch = arena_scratch();
    const char *prelude = arena_format(scratch, "enum { " ENCODINGS(AS_TEXT) "THREADS = %d };\n", THREADS);
    GpuModule *module =
        gpu_load_module(device, stream->arena, gpu_compile(device, scratch, "tuning/test_data.cu", prelude));
    arena_destroy(scratch);
    TestKernels *kernels = NEW(stream->arena, TestKernels);
    kernels->randomize = gpu_function(module, "randomize", 0);
    kernels->compare = gpu_function(module, "compare", 0);
    kernels->max_blocks = gpu_target(device)->multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
    kernels->results = gpu_allocate_pinned(device, stream->arena, (size_t)kernels->max_blocks * sizeof(Difference));
    return stream->test_kernels = kernels;
}

static Format format_of(DType dtype) {
    Format format = {.size = dtype_size(dtype)};
    switch (dtype) {
    case KILN_FLOAT16: format.encoding = ENCODING_FLOAT16; break;
    case KILN_BFLOAT16: format.encoding = ENCODING_BFLOAT16; break;
    case KILN_FLOAT32: format.encoding = ENCODING_FLOAT32; break;
    case KILN_FLOAT64: format.encoding = ENCODING_FLOAT64; break;
    default: format.encoding = format.size == 1 ? ENCODING_BYTE : ENCODING_INTEGER;
    }
    return format;
}

static GpuGrid grid_for(const TestKernels *kernels, int64_t count) {
    return (GpuGrid){{min_i64(divide_up(count, MIN_ELEMENTS_PER_BLOCK), kernels->max_blocks)}, THREADS};
}

void stream_randomize(Stream *stream, void *data, DType dtype, int64_t count, int64_t channels, double middle,
                      double amplitude, uint64_t seed) {
    if (count == 0)
        return;
    const double largest_exact_integer = 0x1p53;
    amplitude = fmin(amplitude, scalar_to_double(dtype, dtype_highest(dtype)));
    float float_middle = (float)middle, float_amplitude = (float)amplitude;
    uint64_t n_integers = (uint64_t)fmin(fmax(amplitude, 0), largest_exact_integer) + 1;
    Format format = format_of(dtype);
    for (int i = 0; i < BYTE_VALUES && format.encoding == ENCODING_BYTE; i++) {
        const double fraction = (i + 0.5) / BYTE_VALUES;
        const double value =
            dtype_is_float(dtype) ? (2 * fraction - 1) * amplitude : floor(fraction * (double)n_integers);
        scalar_store(dtype, format.random_bytes, i, scalar_from_double(dtype, value));
    }
    seed = hash_word(0, seed);
    const TestKernels *kernels = test_kernels(stream);
    gpu_launch_alone(
        stream, kernels->randomize, grid_for(kernels, count),
        (void *[]){(void *)&data, &count, &channels, &format, &float_middle, &float_amplitude, &n_integers, &seed});
}

Difference stream_compare(Stream *stream, const void *data, const void *reference, DType dtype, int64_t count) {
    Difference sum = {0};
    if (count == 0)
        return sum;
    Format format = format_of(dtype);
    for (int i = 0; i < BYTE_VALUES && format.encoding == ENCODING_BYTE; i++)
        format.values[i] = (float)scalar_to_double(dtype, scalar_load(dtype, &(uint8_t){(uint8_t)i}, 0));
    int is_float = dtype_is_float(dtype);
    const TestKernels *kernels = test_kernels(stream);
    const GpuGrid grid = grid_for(kernels, count);
    gpu_launch_alone(
        stream, kernels->compare, grid,
        (void *[]){(void *)&data, (void *)&reference, &count, &format, &is_float, (void *)&kernels->results});
    stream_synchronize(stream);
    for (int i = 0; i < grid.blocks[0]; i++) {
        const Difference *part = &kernels->results[i];
        sum.error_squares += part->error_squares;
        sum.reference_squares += part->reference_squares;
        sum.largest_error = fmax(sum.largest_error, part->largest_error);
        sum.largest_reference = fmax(sum.largest_reference, part->largest_reference);
        sum.mismatches += part->mismatches;
    }
    return sum;
}
