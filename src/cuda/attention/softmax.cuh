// The online softmax and the epilogue, on sums as the tensor cores leave them.
//
// A warp has 16 rows. Of every 8 columns a thread holds four sums: two neighbours in row lane / 4, then the same two
// in the row 8 below.
#pragma once

#include "attention/hidden_keys.cuh"
#include "primitives/split_float.cuh"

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

// A bias as an exponent of 2. Where scaling would overflow, it is enough to keep the order.
DEVICE float binary_bias(float bias) {
    constexpr float LARGEST_SCALED = 1e38f;
    return fabsf(bias) > LARGEST_SCALED ? bias / 2 + copysignf(LARGEST_SCALED, bias) : bias * LOG2_E;
}
DEVICE int binary_bias(int bias) { return __float_as_int(binary_bias(__int_as_float(bias & ~1))) & ~1 | bias & 1; }

#if HAS_BIAS
// The biases for a tile of 2 * COUNT keys. `tables` are those of the thread's first row, if the kernel stages any.
template <int COUNT>
DEVICE void load_biases(const Args &args, const Row (&rows)[2], Index tile, Bias (&biases)[COUNT],
                        const char *tables = nullptr) {
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        const Row &row = rows[BIAS_IS_BY_KEY ? 0 : half];
        read_bias_tile(args, row.batch, row.head, row.query, tile, threadIdx.x % 4, tables + 8 * half * TABLE_PITCH,
                       biases + 2 * half);
    }
}
#endif

// Whether a window hides some key from `first_key` on from one of the thread's rows.
DEVICE bool is_at_window(const Args &args, const Row (&rows)[2], Index first_key) {
    return WINDOW && first_key < first_key_seen(args, rows[1].query);
}

// Looks at the products in the tiles along the mask's edges, where every key that is hidden from some query turns up.
template <int COUNT>
DEVICE void check_scores(const Args &args, const Row (&rows)[2], Index first_query, Index first_key,
                         const float (&scores)[COUNT]) {
    if (IS_SPLIT && !are_finite(scores)) {
        mark_head(args, rows[0].batch, rows[0].head);
        mark_head(args, rows[1].batch, rows[1].head);
    }
    if (!ADDS_FILL || (first_key + 2 * COUNT < keys_seen(args, first_query) && !is_at_window(args, rows, first_key)))
        return;
    float sizes[2] = {};
    UNROLLED_FOR (int i = 0; i < COUNT; i++)
        sizes[i / 2 % 2] += fabsf(scores[i]);
    UNROLLED_FOR (int half = 0; half < 2; half++)
        check_score(args, rows[half].batch, rows[half].head, sizes[half]);
}

// Gives no weight to one row's keys from `edge` on, or to those before it.
template <bool BEFORE, int COUNT> DEVICE void hide_keys(float (&scores)[COUNT], int half, Index edge) {
    const int own_edge = (int)min(edge, (Index)(2 * COUNT)) - (int)first_own_column();
    UNROLLED_FOR (int i = 0; i < COUNT / 2; i++) {
        float &score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = (i / 2 * 8 + i % 2 < own_edge) == BEFORE ? minus_infinity() : score;
    }
}

// The same for all the keys that a row does not see. `first_query` is the warp's, or an earlier one.
template <int COUNT>
DEVICE void hide_unseen(const Args &args, const Row (&rows)[2], Index first_query, Index first_key,
                        float (&scores)[COUNT]) {
    if ((IS_CAUSAL || HAS_RAGGED_KEYS) && first_key + 2 * COUNT > keys_seen(args, first_query)) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            if (!IS_CAUSAL && first_key < KEYS)
                hide_keys<false>(scores, half, KEYS % (2 * COUNT)); // which is often a constant
            else
                hide_keys<false>(scores, half, keys_seen(args, rows[half].query) - first_key);
        }
    }
    if (is_at_window(args, rows, first_key)) {
        UNROLLED_FOR (int half = 0; half < 2; half++)
            hide_keys<true>(scores, half, first_key_seen(args, rows[half].query) - first_key);
    }
}

// Weights are measured from a base, which only has to be near a row's largest score. So it stays while no weight passes
// 2^SLACK, and most tiles neither look for their maximum nor fade the results.
template <Scores KIND> struct Softmax {
    static constexpr float TO_BINARY = KIND == RAW_SCORES ? SCALE * LOG2_E : KIND == NATURAL_SCORES ? LOG2_E : 1;
    static constexpr float SLACK = 10;
    static constexpr int ALWAYS = -0x7fffffff - 1;

    float largest[2] = {minus_infinity(), minus_infinity()}; // when the bases last moved
    float totals[2] = {};                                    // of this thread's weights, until total_rows()
    float fading[2];                                         // what that move did to the weights before it
    float shifts[2];                                         // of the scores, once they are exponents of 2
    int limits[2] = {ALWAYS, ALWAYS};                        // the bits of the least score that moves a base

    // While all scores are minus infinity, any finite base gives them no weight.
    static DEVICE float base_of(float top) { return top == minus_infinity() ? 0 : top; }

    static DEVICE float weight_of(float score, float base) { return approximate_exp2((score - base) * TO_BINARY); }

    // Whether the warp must call move_bases() for these scores. Against a positive limit, floats compare as their bits
    // do, and Hopper takes the largest of three integers at once.
    template <int COUNT> DEVICE bool are_outgrown(const float (&scores)[COUNT]) const {
        bool is_outgrown = false;
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            int top = ALWAYS;
            UNROLLED_FOR (int i = 2 * half; i < COUNT; i += 4)
                top = max(max(top, __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
            is_outgrown |= top >= limits[half];
        }
        return __any_sync(~0u, is_outgrown);
    }

    template <int COUNT> DEVICE void move_bases(float (&scores)[COUNT]) {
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
            const float limit = top + SLACK / TO_BINARY;
            limits[half] = limit > 0 ? __float_as_int(limit) : ALWAYS;
        }
        // A huge shift's rounding error would make the weights overflow or vanish, so such scores are shifted unscaled.
        if (KIND != BINARY_SCORES && fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > 0x1p12f) {
            UNROLLED_FOR (int i = 0; i < COUNT; i++)
                scores[i] -= base_of(largest[i / 2 % 2]);
            shifts[0] = shifts[1] = 0;
            limits[0] = ALWAYS;
        }
    }

    // Turns scores that the bases suit into weights.
    template <int FIRST, int END> DEVICE void weigh(float *scores) {
        UNROLLED_FOR (int i = FIRST; i < END; i++) {
            const int half = i / 2 % 2;
            scores[i] = approximate_exp2(fmaf(scores[i], TO_BINARY, shifts[half]));
            totals[half] += scores[i];
        }
    }

    // Is due after each move of the bases.
    template <int COUNT> DEVICE void fade(float (&results)[COUNT]) const {
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            results[i] *= fading[i / 2 % 2];
    }

    // What a row's sums are multiplied by in the end.
    static DEVICE float final_factor(const Args &args, const Row &row, float largest, float total) {
        float fill = KIND == BINARY_SCORES ? binary_bias(FILL) : FILL;
        if (KIND == RAW_SCORES)
            largest *= SCALE;
        if (KIND == BINARY_SCORES && is_type<Bias, int>)
            fill = __int_as_float(__float_as_int(fill) & ~1);
        if (row.exists)
            check_row(args, row.batch, row.head, row.query, largest, total, fill);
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
constexpr int STEP = FRAGMENT_DEPTH<Operand>;

// The weights as fragments of A for the tensor cores, a STEP of keys in each. In TF32 the even keys come first.
template <typename T = Operand, int COUNT>
DEVICE void round_weights(const float (&weights)[COUNT], u32 (&operands)[2 * COUNT / STEP][FRAGMENT_WORDS<T>]) {
    UNROLLED_FOR (int i = 0; i < COUNT; i += 2) {
        if constexpr (is_type<T, Tf32>) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++)
                operands[i / 4][2 * odd + i / 2 % 2] = round_to_tf32(__float_as_uint(weights[i + odd]));
        } else if constexpr (is_type<T, SplitFloat>) {
            split_pair(operands[i / 8], i / 2 % 4, weights[i], weights[i + 1]);
        } else {
            operands[i / 8][i / 2 % 4] = narrow_pair<T>(weights[i], weights[i + 1]);
        }
    }
}

// Of every 16 columns, neighbouring lanes trade sums for these four each, so that stores of 16-bit results fill whole
// sectors.
DEVICE int first_traded_column() { return threadIdx.x % 2 * 8 + (threadIdx.x & 2) * 2; }

#if STORES_PLAINLY
// An epilogue that only rearranges rows takes half the instructions if it rounds before it trades. It declines results
// that are large or not finite, since those need checks.
template <int COUNT>
DEVICE bool store_plainly(const Args &args, const Row (&rows)[2], int first_column, const float *sums,
                          const float (&factors)[2]) {
    float sizes[2] = {};
    UNROLLED_FOR (int i = 0; i < 8 * COUNT; i++)
        sizes[i / 2 % 2] += fabsf(sums[i]);
    const float limit = args.overflow_limit > 0 ? args.overflow_limit : -minus_infinity();
    if (!__all_sync(~0u, sizes[0] * factors[0] + sizes[1] * factors[1] < limit))
        return false;
    const bool is_odd = threadIdx.x % 2;
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        const Row &row = rows[half];
        const int column = first_column + first_traded_column();
        i64 start;
        find_result_row(args, row.batch, row.head, row.query, start);
        Operand *const to = (Operand *)args.ports[RESULT_PORT] + start + column;
        UNROLLED_FOR (int piece = 0; piece < COUNT; piece++) {
            const float *const own = sums + 8 * piece + 2 * half, factor = factors[half];
            const u32 left = narrow_pair<Operand>(own[0] * factor, own[1] * factor);
            const u32 right = narrow_pair<Operand>(own[4] * factor, own[5] * factor);
            const u32 traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
            if (row.exists && (VALUE_DEPTH % 32 == 0 || column + 16 * piece < VALUE_DEPTH))
                *(Vector<u32, 2> *)(to + 16 * piece) = {{is_odd ? traded : left, is_odd ? right : traded}};
        }
    }
    return true;
}
#endif

// Runs the epilogue on COUNT times 16 columns.
template <int COUNT>
DEVICE void finish_columns(const Args &args, const Row (&rows)[2], int first_column, const float *all_sums,
                           const float (&factors)[2]) {
#if STORES_PLAINLY
    if (__builtin_expect(store_plainly<COUNT>(args, rows, first_column, all_sums, factors), 1))
        return;
#endif
    const bool is_odd = threadIdx.x % 2;
    Narrowed narrowed[2 * COUNT] = {};
    UNROLLED_FOR (int piece = 0; piece < 2 * COUNT; piece++) {
        const int half = piece % 2, column = first_column + piece / 2 * 16 + first_traded_column();
        const float *const sums = all_sums + piece / 2 * 8;
        float results[4];
        UNROLLED_FOR (int i = 0; i < 2; i++) {
            const float left = sums[2 * half + i] * factors[half], right = sums[4 + 2 * half + i] * factors[half];
            const float traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
            results[i] = is_odd ? traded : left;
            results[2 + i] = is_odd ? right : traded;
        }
        const Row &row = rows[half];
        if (!row.exists || (VALUE_DEPTH % 32 != 0 && column >= VALUE_DEPTH))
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
