// FlashAttention in 16-bit floats, TF32 or split float32 with mma.sync: sm_75 and later.
//
// The rows of a block are queries of all the heads that share one key head. Its warps form a grid: each has ROW_TILES
// tiles of 16 rows, and WARP_KEYS of every tile of keys. Splitting the keys shortens small and decoding problems,
// and the warps that share rows merge their results at the end. If the GPU would still be
// mostly idle, SPLITS blocks share the keys too, and a second kernel merges what they leave in the workspace, as in
// Flash-Decoding.
//
// Shared memory is `Shared`: a tile of Q | STAGES tiles of K and V, whose place the warps' partial results take at the
// end.
//
// For each tile of keys, all THREADS wait for their own cp.async and meet at one __syncthreads, which shows that stage
// to everyone and frees the other. With one stage, they also meet before they fill it again.
//
// Split floats arrive in a tile of their own, and all threads share the work of splitting that into the one stage.
#include "prelude.cuh"

#include "attention/row_tiles.cuh"

constexpr int TILE_KEYS = WARP_KEYS * KEY_WARPS, DEPTH_STEPS = (DEPTH + STEP - 1) / STEP,
              COLUMN_STEPS = (VALUE_DEPTH + 15) / 16;
#if IS_SPLIT
typedef bf16 Term;
#else
typedef Operand Term;
#endif
constexpr int TERMS = FRAGMENT_WORDS<Operand> / 4, PADDING = 16 / sizeof(Term);
typedef u32 Fragment[FRAGMENT_WORDS<Operand>];
constexpr bool HOLDS_QUERIES = DEPTH_STEPS * ROW_TILES * FRAGMENT_WORDS<Operand> <= 32; // in registers

// Rows are an odd multiple of 16 bytes apart, which avoids bank conflicts.
struct Stage {
    alignas(16) Term keys[TERMS][TILE_KEYS][STEP * DEPTH_STEPS + PADDING];
    alignas(16) Term values[TERMS][TILE_KEYS][16 * COLUMN_STEPS + PADDING];
};

// One warp's results for a tile of rows, by lane.
struct Partial {
    Vector<float, 4> sums[2 * COLUMN_STEPS][32];
    Vector<float, 4> softmax[32]; // both rows' largest scores, then their totals
};

struct Shared {
    alignas(16) Term queries[TERMS][TILE_ROWS][STEP * DEPTH_STEPS + PADDING];
#if IS_SPLIT
    alignas(16) float keys[TILE_KEYS][STEP * DEPTH_STEPS], values[TILE_KEYS][16 * COLUMN_STEPS];
#endif
    union {
        Stage stages[STAGES];
        Partial partials[KEY_WARPS > 1 ? ROW_WARPS *ROW_TILES : 1][KEY_WARPS];
    };
};

#if IS_SPLIT
// Fills a tile with the terms of four_at(row, column).
template <int HEIGHT, int PITCH, typename FourAt>
DEVICE void split_tile(Term (&tile)[TERMS][HEIGHT][PITCH], FourAt four_at) {
    constexpr u32 PIECES = (PITCH - PADDING) / 4;
#pragma unroll 4
    for (u32 first = 0; first < HEIGHT * PIECES; first += THREADS) {
        const u32 row = (first + threadIdx.x) / PIECES, column = (first + threadIdx.x) % PIECES * 4;
        if (HEIGHT * PIECES % THREADS && row >= HEIGHT)
            break;
        const Vector<float, 4> four = four_at(row, column);
        Fragment terms;
        split_pair(terms, 0, four.at[0], four.at[1]);
        split_pair(terms, 1, four.at[2], four.at[3]);
        UNROLLED_FOR (int i = 0; i < TERMS; i++)
            *(Vector<u32, 2> *)&tile[i][row][column] = {{terms[4 * i], terms[4 * i + 1]}};
    }
}
#endif

// The thread names one row of a matrix.
template <bool TRANSPOSE = false, int HEIGHT, int PITCH>
DEVICE void load_operand(Fragment &to, const Term (&tile)[TERMS][HEIGHT][PITCH], u32 row, u32 column) {
    UNROLLED_FOR (int i = 0; i < TERMS; i++)
        load_matrices<TRANSPOSE>((u32(&)[4])to[4 * i], shared_address(&tile[i][row][column]));
    if constexpr (is_type<Operand, Tf32>) {
        UNROLLED_FOR (int i = 0; i < 4; i++)
            to[i] = round_to_tf32(to[i]);
    }
}

// The fragments of B for a STEP of keys and 16 columns.
DEVICE void load_values(Fragment &to, const Stage &stage, u32 key, u32 column) {
    const u32 lane = threadIdx.x % 32;
    if constexpr (is_type<Operand, Tf32>) {
        UNROLLED_FOR (int i = 0; i < 4; i++)
            to[i] = round_to_tf32(stage.values[0][key + lane % 4 * 2 + i % 2][column + i / 2 * 8 + lane / 4].bits);
    } else {
        load_operand<true>(to, stage.values, key + lane % 16, column + lane / 16 * 8);
    }
}

DEVICE void leave_partial(Partial &partial, const RowSoftmax &softmax, const float (&results)[8 * COLUMN_STEPS]) {
    const u32 lane = threadIdx.x % 32;
    partial.softmax[lane] = {{softmax.largest[0], softmax.largest[1], softmax.totals[0], softmax.totals[1]}};
    UNROLLED_FOR (int i = 0; i < 2 * COLUMN_STEPS; i++) {
        partial.sums[i][lane] = {{results[4 * i], results[4 * i + 1], results[4 * i + 2], results[4 * i + 3]}};
    }
}

// Each of WARPS warps finishes its share of the columns.  Lanes without rows may have left no partial results.
template <int COUNT, int WARPS>
DEVICE void merge_and_finish(const Args &args, const Row (&rows)[2], const Partial *partials, u32 warp) {
    const u32 lane = rows[0].exists ? threadIdx.x % 32 : 0;
    float shares[COUNT][2], factors[2];
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        float top = minus_infinity(), total = 0;
        UNROLLED_FOR (int i = 0; i < COUNT; i++)
            top = fmaxf(top, partials[i].softmax[lane].at[half]);
        UNROLLED_FOR (int i = 0; i < COUNT; i++) {
            shares[i][half] = RowSoftmax::weight_of(partials[i].softmax[lane].at[half], RowSoftmax::base_of(top));
            total += shares[i][half] * partials[i].softmax[lane].at[2 + half];
        }
        factors[half] = RowSoftmax::final_factor(args, rows[half], top, total);
    }
    for (u32 step = warp; step < COLUMN_STEPS; step += WARPS) {
        float sums[8] = {};
        UNROLLED_FOR (int i = 0; i < 2 * COUNT; i++) {
            const Vector<float, 4> part = partials[i / 2].sums[2 * step + i % 2][lane];
            UNROLLED_FOR (int j = 0; j < 4; j++)
                sums[i % 2 * 4 + j] += shares[i / 2][j / 2] * part.at[j];
        }
        finish_columns<1>(args, rows, 16 * step, sums, factors);
    }
}

#if SPLITS > 1
static_assert(TILE_ROWS == 16, "blocks that share keys have one tile of rows");

DEVICE Partial *partials_in_workspace(const Args &args) {
    return (Partial *)(args.workspace + HIDDEN_KEYS_BYTES) + blockIdx.x * SPLITS * KEY_WARPS;
}

KERNEL(32 * COLUMN_STEPS) merge_splits(GRID_CONSTANT Args args) {
    const RowTile tile(args, blockIdx.x);
    const Row rows[] = {tile.row(threadIdx.x % 32 / 4), tile.row(threadIdx.x % 32 / 4 + 8)};
    pdl_wait();
    pdl_trigger();
    merge_and_finish<SPLITS * KEY_WARPS, COLUMN_STEPS>(args, rows, partials_in_workspace(args), threadIdx.x / 32);
}
#endif

KERNEL(THREADS) attend(GRID_CONSTANT Args args) {
    Shared &shared = *(Shared *)dynamic_shared();
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, row_warp = warp / KEY_WARPS,
              key_warp = warp % KEY_WARPS;
    const RowTile tile(args, blockIdx.x);
    const bool is_split = SPLITS > 1 && gridDim.y > 1;
    const Index all_keys = keys_seen(args, tile.row(TILE_ROWS - 1).query);
    const Index skipped_keys = first_key_seen(args, tile.row(0).query) / TILE_KEYS * TILE_KEYS;
    const Index split_keys = divide_up<Index>(all_keys - skipped_keys, SPLITS * TILE_KEYS) * TILE_KEYS;
    const Index start_key = skipped_keys + (is_split ? blockIdx.y * split_keys : 0);
    const Index end_key = is_split ? min(start_key + split_keys, all_keys) : all_keys;
    const u32 warp_row = row_warp * ROW_TILES * 16;
    Row rows[ROW_TILES][2];
    UNROLLED_FOR (int i = 0; i < 2 * ROW_TILES; i++)
        rows[i / 2][i % 2] = tile.row(warp_row + 8 * i + lane / 4);
    const auto fetch = [&](Stage &stage, Index first) {
#if IS_SPLIT
        auto &keys = shared.keys;
        auto &values = shared.values;
#else
        auto &keys = stage.keys[0];
        auto &values = stage.values[0];
#endif
        if (first < end_key) {
            const Index present = HAS_RAGGED_KEYS ? KEYS - first : TILE_KEYS;
            copy_tile<DEPTH>(keys, present, [&](Index i) { return KEY_ROW(tile.batch, tile.key_head, first + i); });
            copy_tile<VALUE_DEPTH>(values, present,
                                   [&](Index i) { return VALUE_ROW(tile.batch, tile.key_head, first + i); });
        }
        commit_copies();
    };
    Bias biases[BIAS_IS_BY_KEY ? 1 : ROW_TILES][WARP_KEYS / 2] = {};
    const auto fetch_biases = [&](Index tile_key) {
#if HAS_BIAS
        UNROLLED_FOR (int i = 0; i < (BIAS_IS_BY_KEY ? 1 : ROW_TILES); i++) {
            if (tile_key + (Index)key_warp * WARP_KEYS < end_key)
                load_biases(args, rows[i], (u32)tile_key / WARP_KEYS + key_warp, biases[i]);
        }
#endif
    };
    pdl_wait();
    pdl_trigger();
    fetch_biases(start_key);
    const auto query_row = [&](Index i) {
        const Row row = tile.row(i);
        return QUERY_ROW(row.batch, row.head, row.query);
    };
#if IS_SPLIT
    fetch(shared.stages[0], start_key);
    split_tile(shared.queries, [&](u32 row, u32 column) {
        typedef Vector<float, COPIED_ELEMENTS> Piece;
        Vector<float, 4> four = {};
        UNROLLED_FOR (int i = 0; i < 4; i += COPIED_ELEMENTS)
            if (DEPTH % 16 == 0 || column < DEPTH)
                *(Piece *)&four.at[i] = *(const Piece *)(query_row(row) + column + i);
        return four;
    });
#else
    copy_tile<DEPTH>(shared.queries[0], tile.all_rows - tile.first_row, query_row);
    fetch(shared.stages[0], start_key);
#endif

    float results[ROW_TILES][8 * COLUMN_STEPS] = {};
    RowSoftmax softmaxes[ROW_TILES];
    Fragment queries[ROW_TILES][HOLDS_QUERIES ? DEPTH_STEPS : 1];
    u32 turn = 0;
    for (Index tile_key = start_key; tile_key < end_key; tile_key += TILE_KEYS, turn = (turn + 1) % STAGES) {
        const Index first_key = tile_key + key_warp * WARP_KEYS;
        if (STAGES == 1 && !IS_SPLIT && tile_key > start_key) {
            __syncthreads();
            fetch(shared.stages[0], tile_key);
        }
        wait_for_copies<0>();
        __syncthreads();
#if IS_SPLIT
        split_tile(shared.stages[0].keys,
                   [&](u32 row, u32 column) { return (Vector<float, 4> &)shared.keys[row][column]; });
        split_tile(shared.stages[0].values,
                   [&](u32 row, u32 column) { return (Vector<float, 4> &)shared.values[row][column]; });
        __syncthreads();
#endif
        if (STAGES > 1 || IS_SPLIT)
            fetch(shared.stages[(turn + 1) % STAGES], tile_key + TILE_KEYS);
        const Stage &stage = shared.stages[turn];

        const auto load_queries = [&](int step) {
            UNROLLED_FOR (int i = 0; i < ROW_TILES; i++) {
                const u32 row = (row_warp * ROW_TILES + i) * 16 + lane % 16;
                load_operand(queries[i][HOLDS_QUERIES ? step : 0], shared.queries, row,
                             STEP * step + lane / 16 * PADDING);
            }
        };
        if (HOLDS_QUERIES && tile_key == start_key) {
            UNROLLED_FOR (int step = 0; step < DEPTH_STEPS; step++)
                load_queries(step);
        }
        float scores[ROW_TILES][WARP_KEYS / 2] = {};
        UNROLLED_FOR (int step = 0; step < DEPTH_STEPS; step++) {
            if (!HOLDS_QUERIES)
                load_queries(step);
            UNROLLED_FOR (int key = 0; key < WARP_KEYS; key += 16) {
                Fragment keys;
                const u32 row = key_warp * WARP_KEYS + key + lane / 16 * 8 + lane % 8;
                load_operand(keys, stage.keys, row, STEP * step + lane / 8 % 2 * PADDING);
                UNROLLED_FOR (int i = 0; i < 2 * ROW_TILES; i++) {
                    multiply_fragments<Operand>(&scores[i / 2][key / 2 + i % 2 * 4],
                                                queries[i / 2][HOLDS_QUERIES ? step : 0], keys, i % 2);
                }
            }
        }

        Fragment weights[ROW_TILES][WARP_KEYS / STEP];
        UNROLLED_FOR (int i = 0; i < ROW_TILES; i++) {
            weigh_keys(args, rows[i], tile.row(warp_row).query, first_key, tile_key == start_key,
                       biases[BIAS_IS_BY_KEY ? 0 : i], softmaxes[i], scores[i], results[i]);
            round_weights(scores[i], weights[i]);
        }
        fetch_biases(tile_key + TILE_KEYS);
        UNROLLED_FOR (int key = 0; key < WARP_KEYS; key += STEP) {
            UNROLLED_FOR (int step = 0; step < COLUMN_STEPS; step++) {
                Fragment values;
                load_values(values, stage, key_warp * WARP_KEYS + key, 16 * step);
                UNROLLED_FOR (int i = 0; i < 2 * ROW_TILES; i++) {
                    multiply_fragments<Operand>(&results[i / 2][8 * step + i % 2 * 4], weights[i / 2][key / STEP],
                                                values, i % 2);
                }
            }
        }
    }
    wait_for_copies<0>();

    UNROLLED_FOR (int i = 0; i < ROW_TILES; i++)
        softmaxes[i].total_rows();

#if SPLITS > 1
    if (is_split) {
        if (rows[0][0].exists)
            leave_partial(partials_in_workspace(args)[blockIdx.y * KEY_WARPS + key_warp], softmaxes[0], results[0]);
        return;
    }
#endif
    if constexpr (KEY_WARPS == 1) {
        UNROLLED_FOR (int i = 0; i < ROW_TILES; i++) {
            float factors[2];
            softmaxes[i].find_factors(args, rows[i], factors);
            finish_columns<COLUMN_STEPS>(args, rows[i], 0, results[i], factors);
        }
    } else {
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < ROW_TILES; i++) {
            leave_partial(shared.partials[row_warp * ROW_TILES + i][key_warp], softmaxes[i], results[i]);
        }
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < ROW_TILES; i++)
            merge_and_finish<KEY_WARPS, KEY_WARPS>(args, rows[i], shared.partials[row_warp * ROW_TILES + i], key_warp);
    }
}
