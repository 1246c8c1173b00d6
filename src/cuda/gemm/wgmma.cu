// A warp-specialised, persistent GEMM with wgmma and TMA: sm_90a. A convolution is an implicit GEMM, by TMA's im2col.
//
// One producer thread fills a pipeline of STAGES stages, each with the SLICES_PER_STEP slices of one step along K. A
// slice is ROW_BYTES of each of a tile's rows and columns. A consumer group has WARPGROUPS warpgroups, each with BLOCKS
// blocks of 64 rows.
//
// Also from the prelude:
//     PINGPONG_GROUPS     consumer groups that take tiles in turn, so that one's epilogue overlaps the other's wgmma
//     SPLIT_K             the blocks of a cluster that divide one tile's K, each taking STEPS steps
//     STREAM_K            tiles are also divided between neighbouring blocks: see gemm/stream_k.cuh
//     SKIPS_PADDING       with STREAM_K, a tile leaves out the taps that read only padding: see gemm/padded_taps.cuh
//     MULTICAST           the blocks of a cluster that take tiles one below another; each loads a part of B for all
//     RESIDENT            the block stays with one tile of columns, whose weights it loads once
//     PACKED              B is weights, packed as slices; else TMA brings it, perhaps B_TRANSPOSED
//     IS_SPLIT            true float32, for which a slice of B has B_ROW_BYTES: see gemm/wgmma_split.cuh
//     HAS_ADDEND          after the GEMM's OWN_STEPS come those of a second one, which is added to it
//     CONSUMER_REGISTERS  if not 0, the producer gives up registers so that the consumers have this many
//     LATE_TRIGGER        the next kernel may start at this one's last epilogue, not when its inputs are ready
//
// Shared memory: STAGES tiles of A | STAGES tiles of B, or all STEPS if RESIDENT | split-K's partial sums | each
// group's staged constants, for two tiles unless it stays with one | barriers
//
// Barrier          Count                     Arrives                                   Waits
// full[stage]      1, and the stage's bytes  the producer, and TMA                     the group whose tile it is
// empty[stage]     MULTICAST * GROUP_WARPS   that group's warps, in each such block    the producer
// weights_came     1, and all of B's bytes   the producer, and TMA; only if RESIDENT   every consumer, once
// turn[group]      GROUP_WARPS               the group before, after its last wgmma    that group, before its first
// sums_came[warp]  1, and the sums' bytes    that warp, and the other blocks' stores   that warp, in the rows' owner
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/stream_k.cuh"
#include "gemm/tma_loads.cuh"
#if SKIPS_PADDING
#include "gemm/padded_taps.cuh"
#endif
#if IS_SPLIT
#include "gemm/wgmma_split.cuh"
#endif

DEFINE_WGMMA(multiply, TILE_N)

constexpr int GROUP_WARPS = 4 * WARPGROUPS, PRODUCER_WARP = PINGPONG_GROUPS * GROUP_WARPS;
constexpr int TILE_M = 64 * BLOCKS * WARPGROUPS;
constexpr int A_SLICE = TILE_M * ROW_BYTES, A_STAGE = SLICES_PER_STEP * A_SLICE;
constexpr int B_SLICE = TILE_N * B_ROW_BYTES, B_STAGE = SLICES_PER_STEP * B_SLICE;
constexpr int PANEL_COLUMNS = 64, PANEL_BYTES = PANEL_COLUMNS * ROW_BYTES; // of a transposed B
constexpr int WARP_SUM_BYTES = 16 * TILE_N * 4;

// Addresses in shared memory.
struct Shared {
    u32 base;
    DEVICE u32 a(u32 stage) const { return base + stage * A_STAGE; }
    DEVICE u32 b(u32 stage) const { return base + STAGES * A_STAGE + stage * B_STAGE; }
    DEVICE u32 barrier(u32 index) const { return base + BARRIERS_AT + 8 * index; }
    DEVICE u32 full(u32 stage) const { return barrier(stage); }
    DEVICE u32 weights_came() const { return barrier(STAGES); }
    DEVICE u32 sums_came(u32 warp) const { return barrier(STAGES + 1 + warp); }
    // The barriers from here on hear from each warp of a group.
    static constexpr int FROM_GROUP = STAGES + 1 + GROUP_WARPS, BARRIERS = FROM_GROUP + STAGES + PINGPONG_GROUPS;
    DEVICE u32 empty(u32 stage) const { return barrier(FROM_GROUP + stage); }
    DEVICE u32 turn(u32 group) const { return barrier(FROM_GROUP + STAGES + group); }
};
static_assert(BARRIERS_AT + 8 * Shared::BARRIERS <= SHARED_BYTES, "too many barriers");

struct OutputTile {
    u32 batch, row_tile, column_tile;
    DEVICE int row() const { return row_tile * TILE_M; }
    DEVICE int column() const { return column_tile * TILE_N; }
};

// Tiles that share B count as one.
struct TileOrder {
    const Args &args;
    const u32 row_tiles = divide_up<u32>(SHAPE_M, MULTICAST *TILE_M), column_tiles = divide_up<u32>(SHAPE_N, TILE_N);
    const u32 multicast_rank = blockIdx.x % MULTICAST;

    DEVICE u32 count() const { return (u32)BATCH * row_tiles * column_tiles; }
    DEVICE OutputTile operator[](u32 index) const {
        const u32 batch = BATCH == 1 ? 0 : index / (row_tiles * column_tiles);
        index -= batch * row_tiles * column_tiles;
        const u32 row_tile = RASTER_ALONG_M ? index % row_tiles : index / column_tiles;
        return {batch, (BACKWARDS ? row_tiles - 1 - row_tile : row_tile) * MULTICAST + multicast_rank,
                RASTER_ALONG_M ? index / row_tiles : index % column_tiles};
    }
#if SKIPS_PADDING
    DEVICE StepRange steps(u32 index) const {
        const u32 first = (*this)[index].row() - multicast_rank * TILE_M;
        return steps_with_data(args, first, first + MULTICAST * TILE_M);
    }
#endif
};

// This block's share of the tiles. A whole warp constructs it.
struct TileScheduler : TileOrder {
    static constexpr int CLUSTER = SPLIT_K * MULTICAST;
    const u32 part = blockIdx.x / MULTICAST % SPLIT_K; // the blocks of one part have neighbouring ranks
#if SKIPS_PADDING
    const UnevenShares<TileOrder> shares = {*this, count(), blockIdx.x / CLUSTER, gridDim.x / CLUSTER};
#else
    const Shares<STREAM_K> shares = {count(), (u32)STEPS, blockIdx.x / CLUSTER, gridDim.x / CLUSTER};
#endif
    DEVICE TileScheduler(const Args &args) : TileOrder{args} {}
};

struct Producer {
    const Args &args;
    const TensorMap &a_map, &other_map;
    const Shared shared;
    const TileScheduler scheduler;

    static constexpr u64 SLICE_PITCH = (u64)PACKED_COLUMNS * B_ROW_BYTES;

    // The first slice of a step.
    DEVICE const char *weights(OutputTile tile, u32 step) const {
        const u64 matrix = SHARED_WEIGHTS ? 0 : tile.batch, within = (u64)tile.column_tile * B_SLICE;
        step += scheduler.part * STEPS;
#if HAS_ADDEND
        if (step >= OWN_STEPS)
            return (const char *)args.ports[ADDEND_PORT] + within +
                   (matrix * (SPLIT_K * STEPS - OWN_STEPS) + (step - OWN_STEPS)) * SLICES_PER_STEP * SLICE_PITCH;
#endif
        return (const char *)args.ports[B_PORT] + within + (matrix * OWN_STEPS + step) * SLICES_PER_STEP * SLICE_PITCH;
    }

    template <typename Source>
    DEVICE void load_slices(const TensorMap &map, OutputTile tile, u32 step, u32 stage) const {
        UNROLLED_FOR (int i = 0; i < SLICES_PER_STEP; i++)
            load_slice<Source>(args, map, tile.batch, tile.row(), step * SLICES_PER_STEP + i,
                               shared.a(stage) + i * A_SLICE, shared.full(stage));
    }

    DEVICE void load_a(OutputTile tile, u32 step, u32 stage) const {
        step += scheduler.part * STEPS;
#if HAS_ADDEND
        if (step >= OWN_STEPS)
            return load_slices<Addend>(other_map, tile, step - OWN_STEPS, stage);
#endif
        load_slices<OperandA>(a_map, tile, step, stage);
    }

    DEVICE void load_b(OutputTile tile, u32 step, u32 to, u32 barrier) const {
#if PACKED
        constexpr int BYTES = B_SLICE / MULTICAST;
        const u32 share = scheduler.multicast_rank * BYTES;
        UNROLLED_FOR (int i = 0; i < SLICES_PER_STEP; i++)
            bulk_load<MULTICAST>(to + i * B_SLICE + share, weights(tile, step) + i * SLICE_PITCH + share, BYTES,
                                 barrier, scheduler.part * MULTICAST);
#else
        static_assert(SLICES_PER_STEP == 1, "only weights are loaded several slices at a time");
        UNROLLED_FOR (int panel = 0; panel < (B_TRANSPOSED ? TILE_N / PANEL_COLUMNS : 1); panel++)
            load_slice<OperandB>(args, other_map, tile.batch, tile.column() + panel * PANEL_COLUMNS,
                                 scheduler.part * STEPS + step, to + panel * PANEL_BYTES, barrier);
#endif
    }

    // Weights do not depend on the previous kernel, so they load while it still runs. Returns how many steps' worth.
    DEVICE u32 load_early_weights(Share share) const {
        if (!PACKED)
            return 0;
        const OutputTile tile = scheduler[share.tile];
        const u32 early = RESIDENT ? STEPS : min(share.end - share.begin, (u32)STAGES);
        if (RESIDENT)
            barrier_arrive_expecting(shared.weights_came(), STEPS * B_STAGE);
        for (u32 step = 0; step < early; step++) {
            if (!RESIDENT)
                barrier_arrive_expecting(shared.full(step), A_STAGE + B_STAGE);
            load_b(tile, share.begin + step, shared.b(step), RESIDENT ? shared.weights_came() : shared.full(step));
        }
        // The blocks that have these columns take turns to bring the rest as far as the L2 cache.
        const u32 row_tiles = scheduler.row_tiles * MULTICAST, prefetchers = min(row_tiles, (u32)PREFETCHERS);
        const u32 place = BACKWARDS ? row_tiles - 1 - tile.row_tile : tile.row_tile;
        if (!STREAM_K && place < prefetchers)
            for (u32 step = early + place; step < STEPS; step += prefetchers)
                for (int i = 0; i < SLICES_PER_STEP; i++)
                    prefetch_to_l2(weights(tile, step) + i * SLICE_PITCH, B_SLICE);
        return RESIDENT ? 0 : early;
    }

    DEVICE void run() const {
        prefetch_map(a_map);
        if (!PACKED || HAS_ADDEND)
            prefetch_map(other_map);
        const auto &shares = scheduler.shares;
        Share share = shares.first();
        u32 early = load_early_weights(share);
        pdl_wait();
        if (!LATE_TRIGGER)
            pdl_trigger();
        Pipeline<Shared, STAGES> pipe = {shared};
        for (u32 step = 0; step < early; step++, pipe.advance())
            load_a(scheduler[share.tile], share.begin + step, step);
        for (; share.tile < shares.tiles; share = shares.after(share), early = 0) {
            const OutputTile tile = scheduler[share.tile];
#pragma unroll 1
            for (u32 step = share.begin + early; step < share.end; step++, pipe.advance()) {
                pipe.wait_until_empty();
                barrier_arrive_expecting(pipe.full(), A_STAGE + (RESIDENT ? 0 : B_STAGE));
                load_a(tile, step, pipe.stage);
                if (!RESIDENT)
                    load_b(tile, step, shared.b(pipe.stage), pipe.full());
            }
        }
        // The block must outlive the last arrivals from the others of its cluster.
        for (u32 stage = 0; MULTICAST > 1 && stage < STAGES; stage++, pipe.advance())
            pipe.wait_until_empty();
    }
};

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE u32 bits_of(int x) { return x; }

struct Consumer {
    const Args &args;
    const Shared shared;
    const TileScheduler scheduler;
    const u32 group, warp; // the warp's place in its group
    const u64 token;
    typedef Accumulator Accumulators[BLOCKS][TILE_N / 2];

    DEVICE void release(u32 stage) const {
        if (MULTICAST == 1 && elected())
            barrier_arrive(shared.empty(stage));
        if (MULTICAST > 1 && threadIdx.x % 32 < MULTICAST)
            barrier_arrive_in_block(shared.empty(stage), scheduler.part * MULTICAST + threadIdx.x % 32);
    }

    DEVICE void pass_turn() const {
        if (PINGPONG_GROUPS > 1 && elected())
            barrier_arrive(shared.turn((group + 1) % PINGPONG_GROUPS));
    }

#if IS_SPLIT
    template <typename Meanwhile>
    DEVICE void multiply_tile(Accumulators &sums, Pipeline<Shared, STAGES> &pipe, u32 steps,
                              Meanwhile meanwhile) const {
        SplitSums split(sums[0]);
        u32 previous = 0;
#pragma unroll 1
        for (u32 step = 0; step < steps; step++, pipe.advance()) {
            pipe.wait_until_full();
            split.multiply_step<A_SLICE, B_SLICE>(shared.a(pipe.stage) + warp * 16 * ROW_BYTES,
                                                  shared.b(RESIDENT ? step : pipe.stage), [&] {
                                                      if (step > 0)
                                                          release(previous);
                                                  });
            previous = pipe.stage;
        }
        pass_turn();
        meanwhile();
        split.finish();
        release(previous);
    }
#else
    DEVICE void multiply_step(Accumulators &sums, u32 stage, u32 step) const {
        const u64 a = tile_descriptor<ROW_BYTES>(shared.a(stage) + warp / 4 * BLOCKS * 64 * ROW_BYTES);
        const u64 b = tile_descriptor<ROW_BYTES>(shared.b(RESIDENT ? step : stage), B_TRANSPOSED ? PANEL_BYTES : 16);
        wgmma_begin();
        UNROLLED_FOR (int slice = 0; slice < SLICES_PER_STEP; slice++) {
            UNROLLED_FOR (int byte = 0; byte < ROW_BYTES; byte += 32) {
                const int b_offset = slice * B_SLICE + byte * (B_TRANSPOSED ? PANEL_COLUMNS : 1);
                UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                    multiply<Operand, B_TRANSPOSED>(sums[block],
                                                    a + (slice * A_SLICE + block * 64 * ROW_BYTES + byte) / 16,
                                                    b + b_offset / 16, true);
            }
        }
        wgmma_commit();
    }

    template <typename Meanwhile>
    DEVICE void multiply_tile(Accumulators &sums, Pipeline<Shared, STAGES> &pipe, u32 steps,
                              Meanwhile meanwhile) const {
        u32 previous = 0;
#pragma unroll 1
        for (u32 step = 0; step < steps; step++, pipe.advance()) {
            pipe.wait_until_full();
            multiply_step(sums, pipe.stage, step);
            // This step's wgmma runs on, but the one before has ended, so its stage is free.
            wgmma_wait<1>();
            if (step > 0)
                release(previous);
            previous = pipe.stage;
        }
        pass_turn();
        meanwhile();
        wgmma_wait<0>();
        UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
            pin_registers(sums[block]);
        release(previous);
    }
#endif

    // Each warp's rows belong to one block of the cluster. The others send it their sums, which it adds in a fixed
    // order.
    DEVICE u32 owner() const { return warp % SPLIT_K; }
    DEVICE u32 partial_sums(u32 sender) const {
        return SUMS_AT + (warp / SPLIT_K * (SPLIT_K - 1) + sender) * WARP_SUM_BYTES + threadIdx.x % 32 * 16;
    }

    DEVICE void send_sums(const Accumulator *sums) const {
        const u32 rank = owner() * MULTICAST + scheduler.multicast_rank;
        const u32 to = in_block(shared.base + partial_sums(scheduler.part - (scheduler.part > owner())), rank);
        const u32 barrier = in_block(shared.sums_came(warp), rank);
        UNROLLED_FOR (int i = 0; i < TILE_N / 2; i += 4)
            send_to_block(to + i * 128, barrier, bits_of(sums[i]), bits_of(sums[i + 1]), bits_of(sums[i + 2]),
                          bits_of(sums[i + 3]));
    }

    DEVICE void add_received_sums(Accumulator *sums) const {
        if (elected())
            barrier_arrive_expecting(shared.sums_came(warp), (SPLIT_K - 1) * WARP_SUM_BYTES);
        barrier_wait<true>(shared.sums_came(warp), 0);
        UNROLLED_FOR (int sender = 0; sender < SPLIT_K - 1; sender++) {
            UNROLLED_FOR (int i = 0; i < TILE_N / 2; i += 4) {
                const Vector<Accumulator, 4> received =
                    *(const Vector<Accumulator, 4> *)(dynamic_shared() + partial_sums(sender) + i * 128);
                UNROLLED_FOR (int j = 0; j < 4; j++)
                    sums[i + j] += received.at[j];
            }
        }
    }

    // Leaves the sums to a later block, or adds those of earlier ones.
    DEVICE void join_shares(Accumulators &sums, Share share) const {
        const auto of_worker = [&](u32 worker) {
            return PartialSums<Accumulator, BLOCKS * TILE_N / 2>(
                args, (worker * MULTICAST + scheduler.multicast_rank) * GROUP_WARPS + warp);
        };
        const auto &shares = scheduler.shares;
        if (share.end < share.tile_end)
            of_worker(shares.worker).leave(sums[0], token);
        else if (share.begin > 0)
            for (u32 worker = shares.worker; shares.start_of(worker) > share.tile_at; worker--)
                of_worker(worker - 1).add_to(sums[0], token);
    }

    DEVICE void run() const {
        const auto &shares = scheduler.shares;
        Pipeline<Shared, STAGES> pipe = {shared};
        pipe.skip(group * STEPS);
        u32 turn_phase = group == 0; // the first turn needs no arrival
        u32 tiles_begun = 0;
        if (RESIDENT)
            barrier_wait(shared.weights_came(), 0);
        for (Share share = STREAM_K ? shares.first() : shares.after(shares.first(), group); share.tile < shares.tiles;
             share = shares.after(share, PINGPONG_GROUPS)) {
            const OutputTile tile = scheduler[share.tile];
            const bool finishes = !STREAM_K || share.end == share.tile_end;
            Epilogue<Result, BLOCKS, MatrixRows<64>, TILE_N> epilogue(
                args, tile.batch, tile.row() + warp / 4 * BLOCKS * 64 + warp % 4 * 16, tile.column());
            epilogue.fetch_early_constants();
            const bool stages = Result::STAGED && !(RESIDENT && tiles_begun);
            if (Result::STAGED) {
                const u32 buffer = RESIDENT ? group : 2 * group + tiles_begun % 2;
                static_assert(!Result::STAGED || TILE_N / Result::WIDTH * sizeof(*epilogue.staged) <= STAGED_BYTES);
                epilogue.stage_constants(dynamic_shared() + STAGED_AT + buffer * STAGED_BYTES, stages && warp == 0);
                tiles_begun++;
            }
            pdl_wait();
            const auto compute_rows = epilogue.load_rows();
            if (finishes && scheduler.part == owner()) {
                epilogue.fetch_early_inputs<false>();
                epilogue.prefetch_later_inputs();
            }
            // If undefined, the sums would hold on to their registers throughout the epilogue.
            Accumulators sums = {};
            UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                pin_registers(sums[block]);
            if (PINGPONG_GROUPS > 1) {
                barrier_wait(shared.turn(group), turn_phase);
                turn_phase ^= 1;
            }
            multiply_tile(sums, pipe, STREAM_K ? share.end - share.begin : STEPS, [&] {
                compute_rows();
                if (stages) {
                    wait_for_copies<0>();
                    sync_group(1 + group, 32 * GROUP_WARPS);
                }
            });
            if (PINGPONG_GROUPS > 1)
                pipe.skip((PINGPONG_GROUPS - 1) * STEPS);
            if (LATE_TRIGGER && shares.after(share).tile >= shares.tiles)
                pdl_trigger();
            if (scheduler.part != owner()) {
                send_sums(sums[0]);
                return;
            }
            if (SPLIT_K > 1)
                add_received_sums(sums[0]);
            if (STREAM_K && epilogue.rows.warp_has(args, 0))
                join_shares(sums, share);
#if IS_SPLIT
            if (finishes)
                redo_sums(args, sums[0], tile.batch, epilogue.rows, tile.column());
#endif
            if (finishes)
                epilogue.run(sums);
            if (SPLIT_K > 1)
                return;
        }
    }
};

// With SPLIT_K, the grid has a cluster for each MULTICAST tiles. If RESIDENT, it has a multiple of the number of column
// tiles.
KERNEL(THREADS, BLOCKS_PER_SM)
gemm(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap a_map, GRID_CONSTANT TensorMap other_map,
     WeightPrefetch weight_prefetch, u64 token) {
    const Shared shared = {shared_address(dynamic_shared())};
    const u32 warp = __shfl_sync(~0U, threadIdx.x / 32, 0); // the shuffle tells the compiler that the lanes agree
    init_barriers<Shared::FROM_GROUP>(shared.barrier(0), 1, warp);
    init_barriers<STAGES>(shared.empty(0), MULTICAST * GROUP_WARPS, warp);
    init_barriers<PINGPONG_GROUPS>(shared.turn(0), GROUP_WARPS, warp);
    if (TileScheduler::CLUSTER > 1) {
        cluster_arrive<false>();
        cluster_wait();
    }
    __syncthreads();

    if (warp >= PRODUCER_WARP) {
        if constexpr (CONSUMER_REGISTERS > 0)
            shrink_registers<PRODUCER_REGISTERS>();
        if (warp != PRODUCER_WARP)
            return;
        const Producer producer = {args, a_map, other_map, shared, TileScheduler(args)};
        if (elected()) {
            producer.run();
            prefetch_in_bulk(weight_prefetch);
        }
    } else {
        if constexpr (CONSUMER_REGISTERS > 0)
            grow_registers<CONSUMER_REGISTERS>();
        Consumer{args, shared, TileScheduler(args), PINGPONG_GROUPS > 1 ? warp / GROUP_WARPS : 0, warp % GROUP_WARPS,
                 token}
            .run();
    }
}
