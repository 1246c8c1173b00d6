// FlashAttention in true float32 with wgmma: sm_90a. See primitives/split_float.cuh for the arithmetic.
//
// A warpgroup keeps the terms of its 64 queries in registers. Keys and values arrive as float32, and all threads split
// them while the tensor cores work: the values during the product with the keys, and the next keys during that with the
// values. The terms lie unswizzled, as [term][8 depths][line][8].
//
// Each product has one sum, which takes the lesser terms first. So only the last few steps are cut off at full size.
//
// The threads meet before each product. That shows it its terms, frees the other's, and shows the floats that are to
// become those. The floats that were split last are then replaced.
#include "prelude.cuh"

#include "attention/row_tiles.cuh"
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"

constexpr int DEPTH_STEPS = (DEPTH + 15) / 16, KEY_STEPS = TILE_KEYS / 16;

DEFINE_WGMMA(multiply, TILE_KEYS)
#if COLUMNS != TILE_KEYS
DEFINE_WGMMA(multiply, COLUMNS)
#endif

template <int STEPS, int LINES> using Terms = Vector<u32, 4>[3][2 * STEPS][LINES];

struct Shared {
    Terms<DEPTH_STEPS, TILE_KEYS> key_terms;
    Terms<KEY_STEPS, COLUMNS> value_terms;
    alignas(16) float keys[TILE_KEYS][16 * DEPTH_STEPS + 4], values[TILE_KEYS][COLUMNS]; // the gap spreads the banks
};

template <int EIGHTS, int LINES, typename ValueAt>
DEVICE void split_eight(Vector<u32, 4> (&terms)[3][EIGHTS][LINES], u32 eight, u32 line, ValueAt value_at) {
    SplitFragment split;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        split_pair(split, i, value_at(2 * i), value_at(2 * i + 1));
    UNROLLED_FOR (int i = 0; i < 3; i++)
        terms[i][eight][line] = {{split[4 * i], split[4 * i + 1], split[4 * i + 2], split[4 * i + 3]}};
}

template <int COUNT, typename Visit> DEVICE void share_among_threads(Visit visit) {
    UNROLLED_FOR (int first = 0; first < COUNT; first += THREADS)
        if (COUNT % THREADS == 0 || first + threadIdx.x < COUNT)
            visit(first + threadIdx.x);
}

// A thread's queries are four neighbouring depths of every 16, and the keys' depths are put in the same order.
DEVICE void split_keys(Shared &shared) {
    share_among_threads<DEPTH_STEPS * TILE_KEYS>([&](u32 item) {
        const u32 key = item % TILE_KEYS, step = item / TILE_KEYS;
        Vector<float, 4> fours[4];
        UNROLLED_FOR (int i = 0; i < 4; i++)
            fours[i] = (const Vector<float, 4> &)shared.keys[key][16 * step + 4 * i];
        UNROLLED_FOR (int half = 0; half < 2; half++)
            split_eight(shared.key_terms, 2 * step + half, key,
                        [&](int i) { return fours[i / 2].at[2 * half + i % 2]; });
    });
    publish_shared_writes();
}

DEVICE void split_values(Shared &shared) {
    share_among_threads<2 * KEY_STEPS * COLUMNS>([&](u32 item) {
        const u32 column = item % COLUMNS, eight = item / COLUMNS;
        split_eight(shared.value_terms, eight, column, [&](int i) { return shared.values[8 * eight + i][column]; });
    });
    publish_shared_writes();
}

// Sets the sums to a * b, and calls meanwhile() while that runs.
template <int STEPS, int LINES, typename Meanwhile>
DEVICE void multiply_split(float (&sums)[LINES / 2], SplitFragment (&a)[STEPS],
                           const Vector<u32, 4> (&b)[3][2 * STEPS][LINES], Meanwhile meanwhile) {
    const u64 first = tile_descriptor<16>(shared_address(b), 16 * LINES);
    bool has_begun = false;
    const auto multiply_terms = [&](int of_a, int of_b) {
        UNROLLED_FOR (int step = 0; step < STEPS; step++, has_begun = true)
            multiply<bf16>(sums, term_of(a[step], of_a), first + (of_b * STEPS + step) * 2 * LINES, has_begun);
    };
    UNROLLED_FOR (int step = 0; step < STEPS; step++)
        pin_registers(a[step]);
    pin_registers(sums);
    wgmma_begin();
    for_lesser_products(multiply_terms);
    multiply_terms(0, 0);
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    pin_registers(sums);
}

DEVICE void load_queries(const Args &args, const Row (&rows)[2], SplitFragment (&queries)[DEPTH_STEPS]) {
    UNROLLED_FOR (int i = 0; i < 2 * DEPTH_STEPS; i++) {
        const Row &row = rows[i % 2];
        const u32 depth = i / 2 * 16 + threadIdx.x % 4 * 4;
        Vector<float, 4> four = {};
        if (DEPTH % 16 == 0 || depth < DEPTH)
            four = *(const Vector<float, 4> *)(QUERY_ROW(row.batch, row.head, row.query) + depth);
        split_pair(queries[i / 2], i % 2, four.at[0], four.at[1]);
        split_pair(queries[i / 2], 2 + i % 2, four.at[2], four.at[3]);
    }
}

DEVICE void meet() {
    wait_for_copies<0>();
    __syncthreads();
}

KERNEL(THREADS) attend(GRID_CONSTANT Args args) {
    Shared &shared = *(Shared *)dynamic_shared();
    const RowTile tile(args, blockIdx.x);
    const u32 warp_row = threadIdx.x / 32 * 16, own_row = warp_row + threadIdx.x % 32 / 4;
    const Row rows[] = {tile.row(own_row), tile.row(own_row + 8)};
    const Index start_key = first_key_seen(args, tile.row(0).query) / TILE_KEYS * TILE_KEYS;
    const Index end_key = keys_seen(args, tile.row(TILE_ROWS - 1).query);
    const auto present = [&](Index first) { return HAS_RAGGED_KEYS ? KEYS - first : TILE_KEYS; };
    const auto fetch_keys = [&](Index first) {
        if (first < end_key)
            copy_tile<DEPTH>(shared.keys, present(first),
                             [&](Index i) { return KEY_ROW(tile.batch, tile.key_head, first + i); });
        commit_copies();
    };
    const auto fetch_values = [&](Index first) {
        if (first < end_key)
            copy_tile<VALUE_DEPTH>(shared.values, present(first),
                                   [&](Index i) { return VALUE_ROW(tile.batch, tile.key_head, first + i); });
        commit_copies();
    };
    pdl_wait();
    pdl_trigger();
    fetch_keys(start_key);
    fetch_values(start_key);
    SplitFragment queries[DEPTH_STEPS];
    load_queries(args, rows, queries);
    meet();
    if (start_key < end_key)
        split_keys(shared);

    float results[COLUMNS / 2] = {};
    RowSoftmax softmax;
#pragma unroll 1
    for (Index key = start_key; key < end_key; key += TILE_KEYS) {
        float scores[TILE_KEYS / 2] = {}, added[COLUMNS / 2] = {};
        Bias biases[TILE_KEYS / 2] = {};
        meet();
        multiply_split(scores, queries, shared.key_terms, [&] {
            fetch_keys(key + TILE_KEYS);
#if HAS_BIAS
            load_biases(args, rows, (u32)key / TILE_KEYS, biases);
#endif
            split_values(shared);
        });
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 2; i++)
            scores[i] *= SPLIT_UNSCALE;
        weigh_keys(args, rows, tile.row(warp_row).query, key, key == start_key, biases, softmax, scores, results);
        SplitFragment weights[KEY_STEPS];
        round_weights(scores, weights);
        meet();
        multiply_split(added, weights, shared.value_terms, [&] {
            fetch_values(key + TILE_KEYS);
            if (key + TILE_KEYS < end_key)
                split_keys(shared);
        });
        UNROLLED_FOR (int i = 0; i < COLUMNS / 2; i++)
            results[i] = fmaf(added[i], SPLIT_UNSCALE, results[i]);
    }
    softmax.total_rows();
    float factors[2];
    softmax.find_factors(args, rows, factors);
    finish_columns<COLUMNS / 16>(args, rows, 0, results, factors);
}
