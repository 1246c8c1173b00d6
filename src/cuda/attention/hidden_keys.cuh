// A causal kernel skips the keys that its mask hides. That changes the result in three cases:
//   - a hidden value is not finite, since the model still multiplies it by 0;
//   - the fill is added to the scores, and a hidden score is huge or NaN;
//   - the fill is finite, and all the scores that a query sees are nearly as low.
// The kernel meets every key that any query sees, so it notices these, and marks the head. A second kernel then
// computes the marked heads again, slowly, with all their keys.
#pragma once

#include "attention/sizes.cuh"

// Marks are never cleared beforehand. Scratch that holds one by chance only sends its head the slow way.
constexpr u64 MARK = 0x9e3779b97f4a7c15;
// Products of queries and keys below this are far from outweighing an added fill.
constexpr float ORDINARY_SCORE = 0x1p60f;

// One for each of the blocks that share a head in the second kernel.
DEVICE u64 *marks_of(const Args &args, Index batch, Index head) {
    return (u64 *)args.workspace + (i64)(batch * HEADS + head) * MOST_SHARES;
}

DEVICE void mark_head(const Args &args, Index batch, Index head) {
#pragma unroll 1
    for (int i = 0; i < MOST_SHARES && keys_seen(args, 0) < KEYS; i++) {
        marks_of(args, batch, head)[i] = MARK;
    }
}

template <typename T> DEVICE void check_score(const Args &args, Index batch, Index head, T score) {
    if (ADDS_FILL && !(fabs(score) < ORDINARY_SCORE))
        mark_head(args, batch, head);
}

template <typename T> DEVICE void check_largest_score(const Args &args, Index batch, Index head, T largest) {
    if (FILL_IS_FINITE && largest < FILL / 2)
        mark_head(args, batch, head);
}

// The last query has multiplied every value that any has.
template <typename T> DEVICE void check_result(const Args &args, Index batch, Index head, Index query, T result) {
    if (IS_CAUSAL && query == QUERIES - 1 && !(result * 0 == 0))
        mark_head(args, batch, head);
}

#if IS_CAUSAL
// Whether this thread's part of the keys that no query sees is harmless.
DEVICE bool unseen_keys_are_ordinary(const Args &args, Index batch, Index key_head) {
    bool is_ordinary = true;
    Value x;
    for (Index key = keys_seen(args, QUERIES - 1) + threadIdx.x / 32; key < KEYS; key += REVISITING_THREADS / 32) {
        for (Index column = threadIdx.x % 32; column < VALUE_DEPTH; column += 32) {
            read_value(args, batch, key_head, key, column, x);
            is_ordinary &= x * 0 == 0;
        }
        for (Index column = threadIdx.x % 32; ADDS_FILL && column < DEPTH; column += 32) {
            read_key(args, batch, key_head, key, column, x);
            is_ordinary &= x * x < ORDINARY_SCORE;
        }
    }
    return is_ordinary;
}

DEVICE Value score_of(const Args &args, Index batch, Index head, Index query, Index key) {
    const bool is_hidden = key >= keys_seen(args, query);
    if (is_hidden && !ADDS_FILL)
        return FILL;
    Value score = 0, q, k;
#pragma unroll 4
    for (Index column = 0; column < DEPTH; column++) {
        read_query(args, batch, head, query, column, q);
        read_key(args, batch, head / (HEADS / KEY_HEADS), key, column, k);
        score += q * QUERY_SCALE * k;
    }
    Bias bias = 0;
#if HAS_BIAS
    read_bias(args, batch, head, query, key, bias);
#endif
    return is_hidden ? score * SCORE_SCALE + FILL : biased(score, (Value)SCORE_SCALE, bias);
}

// A warp's work: one query, with four columns for each lane from `first_column` on.
DEVICE void attend_to_all_keys(const Args &args, Index batch, Index head, Index query, Index first_column) {
    const Index lane = threadIdx.x % 32, column = first_column + 4 * lane;
    Value results[4] = {}, total = 0, largest = minus_infinity();
    for (Index first = 0; first < KEYS && total == total; first += 32) {
        const Value score = first + lane < KEYS ? score_of(args, batch, head, query, first + lane) : minus_infinity();
        Value top = fmax(largest, score);
        UNROLLED_FOR (int mask = 16; mask > 0; mask /= 2)
            top = fmax(top, __shfl_xor_sync(~0u, top, mask));
        const Value base = top == minus_infinity() ? 0 : top, fading = exp(largest - base), own = exp(score - base);
        largest = top;
        total *= fading;
        UNROLLED_FOR (int i = 0; i < 4; i++)
            results[i] *= fading;
#pragma unroll 1
        for (int key = 0; key < 32 && first + key < KEYS; key++) {
            const Value weight = __shfl_sync(~0u, own, key);
            total += weight;
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                Value value = 0;
                if (column + i < VALUE_DEPTH)
                    read_value(args, batch, head / (HEADS / KEY_HEADS), first + key, column + i, value);
                results[i] += weight * value;
            }
        }
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        results[i] *= gives_zeros(args, total) ? 0 : 1 / total;
#if ZERO_NAN_ROWS
        if (total != total && column + i < VALUE_DEPTH)
            results[i] = result_without_weights(args, batch, head, column + i);
#endif
    }
    UNROLLED_FOR (int i = 0; i < 4; i += FINISH_WIDTH) {
        if (column + i < VALUE_DEPTH)
            finish_alone(args, batch, head, query, (column + i) / FINISH_WIDTH, results + i);
    }
}

// The grid is the heads of all the batch, by the blocks that share each.
KERNEL(REVISITING_THREADS) revisit_hidden_keys(GRID_CONSTANT Args args) {
    constexpr int WARPS = REVISITING_THREADS / 32;
    __shared__ bool is_marked;
    const Index batch = blockIdx.x / HEADS, head = blockIdx.x % HEADS;
    pdl_trigger();
    pdl_wait();
    if (threadIdx.x == 0) {
        u64 *const marks = marks_of(args, batch, head);
        is_marked = marks[blockIdx.y] == MARK;
        for (u32 i = blockIdx.y; is_marked && i < MOST_SHARES; i += gridDim.y)
            marks[i] = 0;
    }
    __syncthreads();
    if (!unseen_keys_are_ordinary(args, batch, head / (HEADS / KEY_HEADS)))
        is_marked = true;
    __syncthreads();
    if (!is_marked)
        return;
    for (Index query = blockIdx.y * WARPS + threadIdx.x / 32; query < QUERIES; query += gridDim.y * WARPS)
        for (Index column = 0; column < VALUE_DEPTH; column += 4 * 32)
            attend_to_all_keys(args, batch, head, query, column);
}
#endif
