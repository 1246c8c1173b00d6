// A causal kernel skips the keys that its mask hides. That changes the result in three cases:
//   - a hidden value is not finite, since the model still multiplies it by 0;
//   - the fill is added to the scores, and a hidden score is huge or NaN;
//   - the fill is finite, and all the scores that a query sees are nearly as low.
// The kernel meets every key that any query sees, so it notices these. It marks the head in the first two cases, and
// the row in the third. A second kernel then computes what is marked again, slowly, with all the keys.
//
// Split floats take the same way out, with or without a mask, where a product or a result is not finite.
//
// One kind of row is common, and is quick: where padding has filled every key that a query sees, it weighs all alike.
//
// The workspace starts with MOST_SHARES marks for each head, and with a finite fill, a RowState for each row.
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
    for (int i = 0; i < MOST_SHARES && (IS_SPLIT || WINDOW || keys_seen(args, 0) < KEYS); i++) {
        marks_of(args, batch, head)[i] = MARK;
    }
}

template <typename T> DEVICE void check_score(const Args &args, Index batch, Index head, T score) {
    if (ADDS_FILL && !(fabs(score) < ORDINARY_SCORE))
        mark_head(args, batch, head);
}

enum RowState : u8 { ROW_DONE, ROW_LOW, ROW_FILLED };

DEVICE RowState *row_states(const Args &args, Index batch, Index head) {
    return (RowState *)marks_of(args, BATCH, 0) + (i64)(batch * HEADS + head) * QUERIES;
}

// Takes a row's largest score, the sum of its weights, and the fill in the scores' unit. A row of NaNs stays one.
template <typename T>
DEVICE void check_row(const Args &args, Index batch, Index head, Index query, T largest, T total, T fill) {
    if (!FILL_IS_FINITE)
        return;
    const bool is_filled =
        FILL_ABSORBS && largest == fill && total == keys_seen(args, query) - first_key_seen(args, query);
    row_states(args, batch, head)[query] = is_filled                              ? ROW_FILLED
                                           : largest < fill / 2 && total == total ? ROW_LOW
                                                                                  : ROW_DONE;
}

// Without a window, the last query has multiplied every value that any has.
template <typename T> DEVICE void check_result(const Args &args, Index batch, Index head, Index query, T result) {
    if ((IS_SPLIT || IS_CAUSAL && (WINDOW || query == QUERIES - 1)) && !(result * 0 == 0))
        mark_head(args, batch, head);
}

#if IS_CAUSAL || IS_SPLIT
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
    const bool is_hidden = !is_seen(args, query, key);
    if (is_hidden && !ADDS_FILL)
        return FILL;
    Value score = 0, q, k;
#pragma unroll 4
    for (Index column = 0; column < DEPTH; column++) {
        read_query(args, batch, head, query, column, q);
        read_key(args, batch, head / (HEADS / KEY_HEADS), key, column, k);
        score += q * QUERY_SCALE * k;
    }
    if (is_hidden)
        return biased(score, (Value)SCORE_SCALE, (Value)FILL);
    Bias bias = 0;
#if HAS_BIAS
    read_bias(args, batch, head, query, key, bias);
#endif
    return biased(score, (Value)SCORE_SCALE, bias);
}

DEVICE void finish_four(const Args &args, Index batch, Index head, Index query, Index column, const Value *results) {
    UNROLLED_FOR (int i = 0; i < 4; i += FINISH_WIDTH) {
        if (column + i < VALUE_DEPTH)
            finish_alone(args, batch, head, query, (column + i) / FINISH_WIDTH, results + i);
    }
}

// A warp's work: one query, with four columns for each lane from `first_column` on. Inlined into the
// caller's loops with 64-bit indices, it crashes NVRTC 13 for some epilogues.
__noinline__ __device__ void attend_to_all_keys(const Args &args, Index batch, Index head, Index query,
                                                Index first_column) {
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
    finish_four(args, batch, head, query, column, results);
}

constexpr int REVISITING_WARPS = REVISITING_THREADS / 32;

// The block's work: the mean of all the values, in four columns for each lane.
DEVICE void average_values(const Args &args, Index batch, Index key_head, Index column, Value (&means)[4]) {
    __shared__ Value sums[REVISITING_WARPS][4][32];
    Value own[4] = {};
#pragma unroll 4
    for (Index key = threadIdx.x / 32; key < KEYS; key += REVISITING_WARPS) {
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            Value value = 0;
            if (column + i < VALUE_DEPTH)
                read_value(args, batch, key_head, key, column + i, value);
            own[i] += value * (1 / (Value)KEYS);
        }
    }
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < 4; i++)
        sums[threadIdx.x / 32][i][threadIdx.x % 32] = own[i];
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < 4 * REVISITING_WARPS; i++)
        means[i % 4] += sums[i / 4][i % 4][threadIdx.x % 32];
}

// The grid is the heads of all the batch, by the blocks that share each. Their warps take the queries in turn.
KERNEL(REVISITING_THREADS) revisit_hidden_keys(GRID_CONSTANT Args args) {
    const Index batch = blockIdx.x / HEADS, head = blockIdx.x % HEADS, key_head = head / (HEADS / KEY_HEADS);
    const Index first_query = blockIdx.y * REVISITING_WARPS + threadIdx.x / 32, step = gridDim.y * REVISITING_WARPS;
    const RowState *const states = row_states(args, batch, head);
    u64 *const marks = marks_of(args, batch, head);
    pdl_trigger();
    pdl_wait();
    const bool is_marked = threadIdx.x == 0 && marks[blockIdx.y] == MARK;
    bool has_rows = false;
    for (Index query = first_query + threadIdx.x % 32 * step; FILL_IS_FINITE && query < QUERIES; query += 32 * step)
        has_rows |= states[query] != ROW_DONE;
    for (u32 i = blockIdx.y; is_marked && i < MOST_SHARES; i += gridDim.y)
        marks[i] = 0;
    const bool redoes_all = __syncthreads_or(is_marked || !unseen_keys_are_ordinary(args, batch, key_head));
    if (!redoes_all && !__syncthreads_or(has_rows))
        return;
    for (Index first_column = 0; first_column < VALUE_DEPTH; first_column += 4 * 32) {
        const Index column = first_column + threadIdx.x % 32 * 4;
        Value means[4] = {};
        if (FILL_ABSORBS && !redoes_all)
            average_values(args, batch, key_head, column, means);
        for (Index query = first_query; query < QUERIES; query += step) {
            const RowState state = redoes_all ? ROW_LOW : states[query];
            if (state == ROW_LOW)
                attend_to_all_keys(args, batch, head, query, first_column);
            else if (FILL_ABSORBS && state == ROW_FILLED)
                finish_four(args, batch, head, query, column, means);
        }
    }
}
#endif
