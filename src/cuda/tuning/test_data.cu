// Random inputs for the tuner, and the comparison of a tactic's results with the generic tactic's.
#include "prelude.cuh" // THREADS and the ENCODING_ numbers
#include "primitives/common.cuh"

// How to read and write one element type. The many one-byte types go through tables.
struct Format {
    int encoding, size;
    float values[256];    // of each byte
    u8 random_bytes[256]; // evenly spread over the range that is asked for
};

struct Difference {
    double error_squares, reference_squares, largest_error, largest_reference;
    i64 mismatches;
};

DEVICE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
}

DEVICE void store_integer(void *data, int size, i64 index, u64 value) {
    if (size == 2)
        ((u16 *)data)[index] = (u16)value;
    else if (size == 4)
        ((u32 *)data)[index] = (u32)value;
    else
        ((u64 *)data)[index] = value;
}

DEVICE i64 load_integer(const void *data, int size, i64 index) {
    return size == 2 ? ((const i16 *)data)[index] : size == 4 ? ((const i32 *)data)[index] : ((const i64 *)data)[index];
}

KERNEL(THREADS)
randomize(void *data, i64 count, i64 channels, GRID_CONSTANT Format format, float middle, float amplitude,
          u64 n_integers, u64 seed) {
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < count; i += (i64)gridDim.x * THREADS) {
        const u64 bits = mix(seed + i * 0x9e3779b97f4a7c15ULL);
        const float mean = (float)(i32)mix(~seed + i % channels * 0x9e3779b97f4a7c15ULL);
        const float value = middle + (3 * (float)(i32)bits + mean) * 0x1p-33f * amplitude;
        switch (format.encoding) {
        case ENCODING_BYTE: ((u8 *)data)[i] = format.random_bytes[(u8)bits]; break;
        case ENCODING_FLOAT16: ((f16 *)data)[i] = narrow<f16>(value); break;
        case ENCODING_BFLOAT16: ((bf16 *)data)[i] = narrow<bf16>(value); break;
        case ENCODING_FLOAT32: ((float *)data)[i] = value; break;
        case ENCODING_FLOAT64: ((double *)data)[i] = value; break;
        default: store_integer(data, format.size, i, bits % n_integers);
        }
    }
}

DEVICE double load(const void *data, const Format &format, i64 index) {
    switch (format.encoding) {
    case ENCODING_BYTE: return format.values[((const u8 *)data)[index]];
    case ENCODING_FLOAT16: return widen(((const f16 *)data)[index]);
    case ENCODING_BFLOAT16: return widen(((const bf16 *)data)[index]);
    case ENCODING_FLOAT32: return ((const float *)data)[index];
    case ENCODING_FLOAT64: return ((const double *)data)[index];
    default: return (double)load_integer(data, format.size, index);
    }
}

DEVICE bool is_finite(double x) { return x - x == 0; }

DEVICE void merge(Difference &sum, const Difference &part) {
    sum.error_squares += part.error_squares;
    sum.reference_squares += part.reference_squares;
    sum.largest_error = fmax(sum.largest_error, part.largest_error);
    sum.largest_reference = fmax(sum.largest_reference, part.largest_reference);
    sum.mismatches += part.mismatches;
}

// Writes one Difference for each block.
KERNEL(THREADS)
compare(const void *data, const void *reference, i64 count, GRID_CONSTANT Format format, int is_float,
        Difference *results) {
    Difference own = {};
    for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < count; i += (i64)gridDim.x * THREADS) {
        const double got = load(data, format, i), wanted = load(reference, format, i);
        if (!is_finite(got) || !is_finite(wanted)) {
            own.mismatches += is_finite(got) || is_finite(wanted);
            continue;
        }
        // Wide integers may differ where their doubles do not.
        const bool differs = format.encoding == ENCODING_INTEGER
                                 ? load_integer(data, format.size, i) != load_integer(reference, format.size, i)
                                 : !is_float && got != wanted;
        const double error = fabs(got - wanted);
        merge(own, {error * error, wanted * wanted, error, fabs(wanted), differs});
    }
    __shared__ Difference parts[THREADS];
    parts[threadIdx.x] = own;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half)
            merge(parts[threadIdx.x], parts[threadIdx.x + half]);
    }
    if (threadIdx.x == 0)
        results[blockIdx.x] = parts[0];
}
