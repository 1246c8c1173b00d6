// The online softmax and the epilogue, on sums as the tensor cores leave them.
//
// A warp has 16 rows. Of every 8 columns a thread holds four sums: two neighbours in row lane / 4, then the same two
// in the row 8 below.
#pragma once

#include "attention/hidden_keys.cuh"
#include "ptx/mma.cuh"

constexpr float LOG2_E = 1.44269504f;

// What a score is, so that its weight takes as few instructions as can be.
enum Scores {
    RAW_SCORES,     // not scaled yet
    NATURAL_SCORES, // an exponent of e. A mask may be the lowest float, which cannot be scaled up.
    BINARY_SCORES   // an exponent of 2
};

// One of a thread's two rows. Past the last query it stands for that one, and is not stored.
struct Row {
    Index batch, head, query;
    bool exists;
};

DEVICE u32 first_own_column() { return threadIdx.x % 4 * 2; }

#if HAS_BIAS
template <int COUNT>
DEVICE void load_biases(const Args &args, const Row (&rows)[2], Index first_key, Bias (&biases)[COUNT]) {
    UNROLLED_FOR (int i = 0; i < COUNT; i += 2) {
        const Index pair = first_key / 2 + threadIdx.x % 4 + i / 4 * 4;
        const Row &row = rows[i / 2 % 2];
        biases[i] = biases[i + 1] = 0;
        if (BIAS_IS_BY_KEY && i / 2 % 2)
            biases[i] = biases[i - 2], biases[i + 1] = biases[i - 1];
        else if (!HAS_RAGGED_KEYS || 2 * pair < KEYS)
            read_bias_pair(args, row.batch, row.head, row.query, pair, biases[i], biases[i + 1]);
    }
}
#endif

// Looks at the products in the tiles along the diagonal, where every key that is hidden from some query turns up.
template <int COUNT>
DEVICE void check_scores(const Args &args, const Row (&rows)[2], Index first_query, Index first_key,
                         const float (&scores)[COUNT]) {
    if (!ADDS_FILL || first_key + 2 * COUNT < keys_seen(args, first_query))
        return;
    float sizes[2] = {};
    UNROLLED_FOR (int i = 0; i < COUNT; i++)
        sizes[i / 2 % 2] += fabsf(scores[i]);
    UNROLLED_FOR (int half = 0; half < 2; half++)
        check_score(args, rows[half].batch, rows[half].head, sizes[half]);
}

// Gives no weight to the keys that a row does not see. `first_query` is the warp's, or an earlier one.
template <int COUNT>
DEVICE void hide_unseen(const Args &args, const Row (&rows)[2], Index first_query, Index first_key,
                        float (&scores)[COUNT]) {
    if (!(IS_CAUSAL || HAS_RAGGED_KEYS) || first_key + 2 * COUNT <= keys_seen(args, first_query))
        return;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        const int seen = min(keys_seen(args, rows[half].query) - first_key, (Index)(2 * COUNT)) - first_own_column();
        UNROLLED_FOR (int i = 2 * half; i < COUNT; i += 4) {
            scores[i] = i / 4 * 8 < seen ? scores[i] : minus_infinity();
            scores[i + 1] = i / 4 * 8 + 1 < seen ? scores[i + 1] : minus_infinity();
        }
    }
}

template <Scores KIND> struct Softmax {
    static constexpr float TO_BINARY = KIND == RAW_SCORES ? SCALE * LOG2_E : KIND == NATURAL_SCORES ? LOG2_E : 1;

    float largest[2] = {minus_infinity(), minus_infinity()};
    float totals[2] = {}; // of this thread's weights, until total_rows()
    float fading[2];      // what the last scores did to the weights before them
    float shifts[2];      // of raw scores, once they are scaled

    // What scores are measured from. While all are minus infinity, any finite number gives them no weight.
    static DEVICE float base_of(float top) { return top == minus_infinity() ? 0 : top; }

    static DEVICE float weight_of(float score, float base) { return approximate_exp2((score - base) * TO_BINARY); }

    // Takes in the largest of some new scores.
    template <int COUNT> DEVICE void find_largest(float (&scores)[COUNT]) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            float tops[2] = {largest[half], scores[2 * half + 1]};
            UNROLLED_FOR (int i = 2 * half; i < COUNT; i += 4) {
                tops[0] = fmaxf(tops[0], scores[i]);
                tops[1] = fmaxf(tops[1], scores[i + 1]);
            }
            float top = fmaxf(tops[0], tops[1]);
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
            fading[half] = weight_of(largest[half], base_of(top));
            largest[half] = top;
            totals[half] *= fading[half];
            shifts[half] = -base_of(top) * TO_BINARY;
        }
        // A huge shift's rounding error would make the weights overflow or vanish, so such scores are shifted unscaled.
        if (KIND == RAW_SCORES && fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 0x1p20f) {
            UNROLLED_FOR (int i = 0; i < COUNT; i++)
                scores[i] -= base_of(largest[i / 2 % 2]);
            shifts[0] = shifts[1] = 0;
        }
    }

    // Turns the scores that find_largest() has just seen into weights.
    template <int COUNT> DEVICE void weigh(float (&scores)[COUNT]) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const float base = base_of(largest[half]), shift = shifts[half];
            UNROLLED_FOR (int i = 0; i < COUNT / 2; i++) {
                float &score = scores[i / 2 * 4 + 2 * half + i % 2];
                score = KIND == RAW_SCORES ? approximate_exp2(score * TO_BINARY + shift) : weight_of(score, base);
                totals[half] += score;
            }
        }
    }

    template <int COUNT> DEVICE void fade(float (&results)[COUNT]) const {
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            results[i] *= fading[i / 2 % 2];
    }

    // What a row's sums are multiplied by in the end. `largest` is its largest score.
    static DEVICE float final_factor(const Args &args, const Row &row, float largest, float total) {
        if (row.exists)
            check_largest_score(args, row.batch, row.head, largest * (TO_BINARY / LOG2_E));
        return gives_zeros(args, total) ? 0 : approximate_reciprocal(total);
    }

    DEVICE void find_factors(const Args &args, const Row (&rows)[2], float (&factors)[2]) const {
        UNROLLED_FOR (int half = 0; half < 2; half++)
            factors[half] = final_factor(args, rows[half], largest[half], totals[half]);
    }

    DEVICE void total_rows() {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            totals[half] += __shfl_xor_sync(~0u, totals[half], 1);
            totals[half] += __shfl_xor_sync(~0u, totals[half], 2);
        }
    }
};

// How much of the depth the tensor cores take at once.
constexpr int STEP = 32 / sizeof(Operand);

// The weights as fragments of A for the tensor cores, a STEP of keys in each. In TF32 the even keys come first.
template <typename T = Operand, int COUNT>
DEVICE void round_weights(const float (&weights)[COUNT], u32 (&operands)[2 * COUNT / STEP][4]) {
    UNROLLED_FOR (int i = 0; i < COUNT; i += 2) {
        if constexpr (is_type<T, Tf32>) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++)
                operands[i / 4][2 * odd + i / 2 % 2] = round_to_tf32(__float_as_uint(weights[i + odd]));
        } else {
            operands[i / 8][i / 2 % 4] = narrow_pair<T>(weights[i], weights[i + 1]);
        }
    }
}

// Runs the epilogue on COUNT times 16 columns. Neighbouring lanes first trade sums for four in a row each, so that
// stores of 16-bit results fill whole sectors.
template <int COUNT>
DEVICE void finish_columns(const Args &args, const Row (&rows)[2], int first_column, const float *all_sums,
                           const float (&factors)[2]) {
    const bool is_odd = threadIdx.x % 2;
    Narrowed narrowed[2 * COUNT] = {};
    UNROLLED_FOR (int piece = 0; piece < 2 * COUNT; piece++) {
        const int half = piece % 2, column = first_column + piece / 2 * 16 + is_odd * 8 + (threadIdx.x & 2) * 2;
        const float *const sums = all_sums + piece / 2 * 8;
        float results[4];
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            const float left = sums[2 * half + i] * factors[half], right = sums[4 + 2 * half + i] * factors[half];
            const float traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
            results[i] = is_odd ? traded : left;
            results[2 + i] = is_odd ? right : traded;
        }
        const Row &row = rows[half];
        if (!row.exists || (VALUE_DEPTH % 16 != 0 && column >= VALUE_DEPTH))
            continue;
        check_result(args, row.batch, row.head, row.query, results[0] + results[1] + (results[2] + results[3]));
#if ZERO_NAN_ROWS
        if (factors[half] != factors[half]) {
#pragma unroll 1
            for (int i = 0; i < 4; i++) {
                UNROLLED_FOR (int j = 0; j < 3; j++)
                    results[j] = results[j + 1];
                results[3] = result_without_weights(args, row.batch, row.head, column + i);
            }
        }
#endif
        finish(args, narrowed[piece], row.batch, row.head, row.query, column / 4, results);
    }
    check_overflow<2 * COUNT>(args, narrowed);
}
