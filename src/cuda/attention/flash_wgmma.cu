// FlashAttention in 16-bit floats with wgmma and TMA, warp-specialised as in FlashAttention-3: sm_90a.
//
// Blocks stay, and take one job after another: a tile of one head's queries. GROUPS warpgroups compute 64 queries each,
// so that one's softmax overlaps another's products. One more loads: a thread issues the copies, and a warp prepares
// a bias that is the same for all queries. With OVERLAPS, a warpgroup also weighs one tile of keys while the tensor
// cores apply the weights of the tile before.
//
// Shared memory is `Shared`: QUERY_STAGES tiles of Q | STAGES of K | STAGES of V | STAGES of biases | barriers
//
// Barrier             Count                  Arrives                                   Waits
// Q, K and V: full    1, and a tile's bytes  the producer thread, and TMA              every consumer
// Q, K and V: empty   4 * GROUPS             each consumer warp                        the producer thread
// turns[group]        4                      each warp of the group before: ping-pong  that group, for its exponentials
// With STAGES_BIAS, K's `full` also counts the 32 lanes that write the biases. Those wait on its `empty` too, which
// then counts each of the 128 * GROUPS consumer threads.
#include "prelude.cuh"

#include "attention/softmax.cuh"
#include "primitives/pipeline.cuh"
#include "ptx/wgmma.cuh"

constexpr int TILE_QUERIES = 64 * GROUPS, ROW_BYTES = 128, PANEL = ROW_BYTES / sizeof(Operand);
constexpr int DEPTH_STEPS = (DEPTH + 15) / 16, DEPTH_PANELS = (DEPTH + PANEL - 1) / PANEL;
constexpr int VALUE_PANELS = (VALUE_DEPTH + PANEL - 1) / PANEL;
constexpr bool STAGES_BIAS = HAS_BIAS && BIAS_IS_BY_KEY;
// Left alone, the warpgroups fall into step, and all want the same unit at once. So they take turns at the
// exponentials. Four of them lose more by waiting than they gain.
constexpr bool TAKES_TURNS = GROUPS == 2 || GROUPS == 3;
typedef Softmax<STAGES_BIAS ? BINARY_SCORES : HAS_BIAS ? NATURAL_SCORES : RAW_SCORES> RowSoftmax;

DEFINE_WGMMA(multiply_keys, TILE_KEYS)
DEFINE_WGMMA(multiply_values, COLUMNS)

template <int COUNT> struct Barriers {
    u64 fulls[COUNT], empties[COUNT];

    DEVICE u32 full(u32 stage) const { return shared_address(&fulls[stage]); }
    DEVICE u32 empty(u32 stage) const { return shared_address(&empties[stage]); }

    DEVICE void init(u32 producers, u32 consumers = 4 * GROUPS) {
        for (int stage = 0; stage < COUNT; stage++) {
            barrier_init(full(stage), producers);
            barrier_init(empty(stage), consumers);
        }
    }
};

struct Shared {
    Operand queries[QUERY_STAGES][DEPTH_PANELS][TILE_QUERIES][PANEL];
    Operand keys[STAGES][DEPTH_PANELS][TILE_KEYS][PANEL];
    Operand values[STAGES][VALUE_PANELS][TILE_KEYS][PANEL];
    Vector<Bias, 2> biases[STAGES][TILE_KEYS / 2]; // they come and go with the keys
    Barriers<QUERY_STAGES> query_barriers;
    Barriers<STAGES> key_barriers, value_barriers;
    u64 turns[GROUPS];
};

// The pipeline of one operand's tiles. Where threads read a stage themselves, and not through wgmma, EACH_THREAD
// releases it: racecheck does not see that a lane may speak for its warp.
template <int COUNT, bool EACH_THREAD = false> struct TileStream : Pipeline<Barriers<COUNT> &, COUNT> {
    DEVICE void release() {
        __syncwarp();
        if (EACH_THREAD || threadIdx.x % 32 == 0)
            barrier_arrive(this->empty());
        this->advance();
    }

    DEVICE void discard() {
        this->wait_until_full();
        release();
    }

    template <int PANELS, int HEIGHT>
    DEVICE void load(Operand (&tiles)[COUNT][PANELS][HEIGHT][PANEL], const TensorMap &map, int row, int head,
                     int batch) {
        this->wait_until_empty();
        barrier_arrive_expecting(this->full(), sizeof tiles[0]);
        UNROLLED_FOR (int panel = 0; panel < PANELS; panel++) {
            tma_load<4>(shared_address(tiles[this->stage][panel]), map, this->full(),
                        {panel * PANEL, row, head, batch});
        }
        this->advance();
    }
};

struct QueryTile {
    int batch, head, first_query, key_tiles;
};

// How many tiles of keys some queries need.
DEVICE int tiles_seen(const Args &args, int first_query, int count) {
    const Index last = min((Index)first_query + count, (Index)QUERIES) - 1;
    return first_query < QUERIES ? divide_up<u32>(keys_seen(args, last), TILE_KEYS) : 0;
}

// For the sake of the L2 cache, jobs that share keys are neighbours, and the operands that were written last come
// first. Causal jobs differ in length, so there the longest come first instead, and the blocks take them back and
// forth.
template <typename Work> DEVICE void for_each_job(const Args &args, Work work) {
    const u32 tiles = divide_up<u32>(QUERIES, TILE_QUERIES), pairs = BATCH * HEADS, jobs = tiles * pairs;
    for (u32 first = 0, round = 0; first < jobs; first += gridDim.x, round++) {
        const u32 job = first + (IS_CAUSAL && round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        const u32 pair = IS_CAUSAL ? job % pairs : pairs - 1 - job / tiles,
                  tile = IS_CAUSAL ? tiles - 1 - job / pairs : job % tiles;
        if (job < jobs)
            work(QueryTile{(int)(pair / (u32)HEADS), (int)(pair % (u32)HEADS), (int)tile * TILE_QUERIES,
                           tiles_seen(args, tile * TILE_QUERIES, TILE_QUERIES)});
    }
}

DEVICE void load_operands(const Args &args, Shared &shared, const TensorMap &query_map, const TensorMap &key_map,
                          const TensorMap &value_map) {
    TileStream<QUERY_STAGES> queries = {{shared.query_barriers}};
    TileStream<STAGES> keys = {{shared.key_barriers}}, values = {{shared.value_barriers}};
    for_each_job(args, [&](const QueryTile &job) {
        const int key_head = (u32)job.head / (u32)(HEADS / KEY_HEADS);
        queries.load(shared.queries, query_map, job.first_query, job.head, job.batch);
        for (int tile = 0; tile < job.key_tiles; tile++) {
            keys.load(shared.keys, key_map, tile * TILE_KEYS, key_head, job.batch);
            values.load(shared.values, value_map, tile * TILE_KEYS, key_head, job.batch);
        }
    });
}

#if HAS_BIAS
// As an exponent of 2. Where scaling would overflow, it is enough to keep the order.
DEVICE float binary_bias(const Args &args, Index key, float bias) {
    constexpr float LARGEST_SCALED = 1e38f;
    const float scaled = fabsf(bias) > LARGEST_SCALED ? bias / 2 + copysignf(LARGEST_SCALED, bias) : bias * LOG2_E;
    return key >= KEYS ? minus_infinity() : scaled;
}

DEVICE int binary_bias(const Args &args, Index key, int bias) {
    return __float_as_int(binary_bias(args, key, __int_as_float(bias & ~1))) & ~1 | (bias & 1 || key >= KEYS);
}

DEVICE void stage_biases(const Args &args, Shared &shared) {
    constexpr int LOADS = (TILE_KEYS + 63) / 64;
    TileStream<STAGES> keys = {{shared.key_barriers}};
    for_each_job(args, [&](const QueryTile &job) {
        for (int tile = 0; tile < job.key_tiles; tile++, keys.advance()) {
            Bias biases[LOADS][2] = {};
            UNROLLED_FOR (int i = 0; i < LOADS; i++) {
                const Index pair = tile * (TILE_KEYS / 2) + 32 * i + threadIdx.x % 32;
                if (2 * pair < KEYS)
                    read_bias_pair(args, job.batch, job.head, 0, pair, biases[i][0], biases[i][1]);
            }
            keys.wait_until_empty();
            UNROLLED_FOR (int i = 0; i < LOADS; i++) {
                const int pair = 32 * i + threadIdx.x % 32, key = tile * TILE_KEYS + 2 * pair;
                if (pair < TILE_KEYS / 2)
                    shared.biases[keys.stage][pair] = {
                        {binary_bias(args, key, biases[i][0]), binary_bias(args, key + 1, biases[i][1])}};
            }
            barrier_arrive(keys.full());
        }
    });
}
#endif

// A descriptor `bytes` further on. Its address never carries into the upper half, which stays a constant.
DEVICE u64 moved(u64 descriptor, u32 bytes) { return descriptor >> 32 << 32 | (u32)descriptor + bytes / 16; }

// What a computing thread holds, and the steps of its work.
struct Consumer {
    const Args &args;
    Shared &shared;
    const int group;
    TileStream<QUERY_STAGES> queries = {{shared.query_barriers}};
    TileStream<STAGES, STAGES_BIAS> keys = {{shared.key_barriers}};
    TileStream<STAGES> values = {{shared.value_barriers}};
    u32 turn_phase = group == 0;

    DEVICE void take_turn() {
        if (TAKES_TURNS)
            barrier_wait(shared_address(&shared.turns[group]), turn_phase);
        turn_phase ^= 1;
    }

    DEVICE void pass_turn() const {
        if (TAKES_TURNS && threadIdx.x % 32 == 0)
            barrier_arrive(shared_address(&shared.turns[group == GROUPS - 1 ? 0 : group + 1]));
    }

    DEVICE void start_scores(float (&scores)[TILE_KEYS / 2]) {
        const u64 a = tile_descriptor<ROW_BYTES>(shared_address(shared.queries[queries.stage][0][64 * group]));
        const u64 b = tile_descriptor<ROW_BYTES>(shared_address(shared.keys[keys.stage]));
        keys.wait_until_full();
        wgmma_begin();
        UNROLLED_FOR (int step = 0; step < DEPTH_STEPS; step++) {
            const int panel = step / 4 * ROW_BYTES, within = step % 4 * 32;
            multiply_keys<Operand>(scores, moved(a, panel * TILE_QUERIES + within),
                                   moved(b, panel * TILE_KEYS + within), step > 0);
        }
        wgmma_commit();
    }

    DEVICE void start_results(float (&results)[COLUMNS / 2], u32 (&weights)[TILE_KEYS / 16][4]) {
        const u64 b = tile_descriptor<ROW_BYTES>(shared_address(shared.values[values.stage]), TILE_KEYS * ROW_BYTES);
        pin_registers(results);
        UNROLLED_FOR (int step = 0; step < TILE_KEYS / 16; step++)
            pin_registers(weights[step]);
        wgmma_begin();
        UNROLLED_FOR (int step = 0; step < TILE_KEYS / 16; step++) {
            multiply_values<Operand, true>(results, weights[step], moved(b, step * 16 * ROW_BYTES), true);
        }
        wgmma_commit();
    }

    DEVICE void end_results(float (&results)[COLUMNS / 2]) {
        wgmma_wait<0>();
        pin_registers(results);
        values.release();
    }

    // Waits for the scores, after which PENDING batches of products were started, and turns them into weights.
    // Then waits for the values that those are for.
    template <int PENDING>
    DEVICE void weigh(RowSoftmax &softmax, const Row (&rows)[2], int first_query, int tile,
                      float (&scores)[TILE_KEYS / 2]) {
#if HAS_BIAS && !BIAS_IS_BY_KEY
        Bias biases[TILE_KEYS / 2];
        load_biases(args, rows, tile * TILE_KEYS, biases);
#endif
        wgmma_wait<PENDING>();
        pin_registers(scores);
        check_scores(args, rows, first_query, tile * TILE_KEYS, scores);
#if HAS_BIAS && BIAS_IS_BY_KEY
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 2; i += 4) {
            const Vector<Bias, 2> pair = shared.biases[keys.stage][i + threadIdx.x % 4];
            UNROLLED_FOR (int j = 0; j < 4; j++)
                scores[i + j] = biased(scores[i + j], SCALE * LOG2_E, pair.at[j % 2]);
        }
#elif HAS_BIAS
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 2; i++)
            scores[i] = biased(scores[i], SCALE, biases[i]);
#endif
        keys.release();
        if (IS_CAUSAL || !STAGES_BIAS)
            hide_unseen(args, rows, first_query, tile * TILE_KEYS, scores);
        softmax.find_largest(scores);
        pin_registers(softmax.largest);
        take_turn();
        pin_registers(softmax.largest);
        softmax.weigh(scores);
        // Left alone, the compiler puts off the sums, and waits for the other products before it weighs.
        pin_registers(softmax.totals);
        pin_registers(scores);
        TileStream<STAGES> matching = values;
        if (PENDING)
            matching.advance();
        matching.wait_until_full();
        pass_turn();
    }

    DEVICE void do_job(const QueryTile &job) {
        const int first_query = job.first_query + 64 * group, tiles = tiles_seen(args, first_query, 64);
        Row rows[2];
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const Index query = first_query + threadIdx.x % 128 / 32 * 16 + 8 * half + threadIdx.x % 32 / 4;
            rows[half] = {job.batch, job.head, min(query, (Index)QUERIES - 1), query < QUERIES};
        }
        RowSoftmax softmax;
        float results[COLUMNS / 2] = {};
        u32 weights[TILE_KEYS / 16][4];
        queries.wait_until_full();
        if (tiles > 0) {
            float first_scores[TILE_KEYS / 2];
            start_scores(first_scores);
            weigh<0>(softmax, rows, first_query, 0, first_scores);
            round_weights(first_scores, weights);
#pragma unroll 1
            for (int tile = 1; tile < tiles; tile++) {
                float scores[TILE_KEYS / 2];
                if (OVERLAPS) {
                    start_scores(scores);
                    start_results(results, weights);
                    weigh<1>(softmax, rows, first_query, tile, scores);
                    end_results(results);
                } else {
                    start_results(results, weights);
                    end_results(results);
                    start_scores(scores);
                    weigh<0>(softmax, rows, first_query, tile, scores);
                }
                softmax.fade(results);
                round_weights(scores, weights);
            }
            queries.release();
            start_results(results, weights);
            end_results(results);
        } else {
            queries.release();
        }
#pragma unroll 1
        for (int tile = tiles; tile < job.key_tiles; tile++) {
            take_turn();
            pass_turn();
            keys.discard();
            values.discard();
        }

        softmax.total_rows();
        float factors[2];
        softmax.find_factors(args, rows, factors);
        finish_columns<COLUMNS / 16>(args, rows, 0, results, factors);
    }
};

KERNEL(128 * (GROUPS + 1), 1)
attend(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap query_map, GRID_CONSTANT TensorMap key_map,
       GRID_CONSTANT TensorMap value_map) {
    Shared &shared = *(Shared *)dynamic_shared();
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0); // the shuffle tells the compiler that it is uniform
    if (threadIdx.x == 0) {
        prefetch_map(query_map), prefetch_map(key_map), prefetch_map(value_map);
        shared.query_barriers.init(1);
        shared.key_barriers.init(STAGES_BIAS ? 1 + 32 : 1, (STAGES_BIAS ? 128 : 4) * GROUPS);
        shared.value_barriers.init(1);
        for (u64 &turn : shared.turns)
            barrier_init(shared_address(&turn), 4);
    }
    __syncthreads();
    pdl_wait();
    pdl_trigger();

    if (warp < 4) {
        if constexpr (GROUPS > 1)
            shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0 && elected())
            load_operands(args, shared, query_map, key_map, value_map);
#if HAS_BIAS && BIAS_IS_BY_KEY
        if (warp == 1)
            stage_biases(args, shared);
#endif
    } else {
        if constexpr (GROUPS > 1)
            grow_registers<CONSUMER_REGISTERS>();
        Consumer consumer = {args, shared, (int)warp / 4 - 1};
        for_each_job(args, [&](const QueryTile &job) { consumer.do_job(job); });
    }
}
