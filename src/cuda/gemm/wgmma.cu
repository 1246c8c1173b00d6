// A product on Hopper's tensor cores, with its operands brought by TMA: for a convolution, in its im2col mode.
//
// One thread fills a ring of STAGES slots, each with the SLICES_PER_STEP slices of one step along the depth. A slice is
// ROW_BYTES of each of a tile's rows and columns. TEAMS teams take the block's tiles in turn, so that one team's
// epilogue overlaps the next one's products. A team has WARPGROUPS warpgroups, each with BLOCKS blocks of 64 rows.
//
// Also from the prelude:
//     SPLIT            the blocks of a cluster that divide one tile's depth, each taking STEPS steps
//     SHARERS          the blocks of a cluster that take tiles one below another, each loading its part of the weights
//                      for all of them
//     RESIDENT         the block stays with one tile of columns, whose weights it loads once
//     PACKED           the right operand is weights, packed as slices; else TMA brings it, perhaps RIGHT_TRANSPOSED
//     HAS_ADDEND       after the product's OWN_STEPS come those of a second one, which is added to it
//     TEAM_REGISTERS   if not 0, the producer gives up registers so that the teams' threads have this many
//     LATE_TRIGGER     the next kernel may start at this one's last epilogue, rather than when its inputs are ready
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/tma_loads.cuh"

DEFINE_WGMMA(multiply, TILE_COLUMNS)

constexpr int TEAM_WARPS = 4 * WARPGROUPS, PRODUCER_WARP = TEAMS * TEAM_WARPS;
constexpr int TILE_ROWS = 64 * BLOCKS * WARPGROUPS;
constexpr int LEFT_SLICE = TILE_ROWS * ROW_BYTES, LEFT_STEP = SLICES_PER_STEP * LEFT_SLICE;
constexpr int RIGHT_SLICE = TILE_COLUMNS * ROW_BYTES, RIGHT_STEP = SLICES_PER_STEP * RIGHT_SLICE;
constexpr int PANEL_COLUMNS = 64, PANEL_BYTES = PANEL_COLUMNS * ROW_BYTES; // of a transposed right operand
constexpr int WARP_SUM_BYTES = 16 * TILE_COLUMNS * 4;

// Addresses in shared memory.
struct Shared {
    u32 base;
    DEVICE u32 left(u32 slot) const { return base + slot * LEFT_STEP; }
    DEVICE u32 right(u32 slot) const { return base + STAGES * LEFT_STEP + slot * RIGHT_STEP; }
    DEVICE u32 barrier(u32 index) const { return base + BARRIERS_AT + 8 * index; }
    DEVICE u32 full(u32 slot) const { return barrier(slot); }
    DEVICE u32 weights_came() const { return barrier(STAGES); }
    DEVICE u32 sums_came(u32 warp) const { return barrier(STAGES + 1 + warp); }
    // The barriers from here on hear from each warp of a team.
    static constexpr int FROM_TEAM = STAGES + 1 + TEAM_WARPS, BARRIERS = FROM_TEAM + STAGES + TEAMS;
    DEVICE u32 empty(u32 slot) const { return barrier(FROM_TEAM + slot); } // and from the sharers' teams
    DEVICE u32 turn(u32 team) const { return barrier(FROM_TEAM + STAGES + team); }
};
static_assert(BARRIERS_AT + 8 * Shared::BARRIERS <= SHARED_BYTES, "too many barriers");

struct OutputTile {
    u32 batch, row_tile, column_tile;
    DEVICE int row() const { return row_tile * TILE_ROWS; }
    DEVICE int column() const { return column_tile * TILE_COLUMNS; }
};

// The order of the tiles, and this block's share of them.
struct TileScheduler {
    static constexpr int CLUSTER = SPLIT * SHARERS;
    u32 row_tiles, column_tiles, count, first, stride, part, sharer; // the sharers' tiles count as one
    DEVICE TileScheduler(const Args &args)
        : row_tiles(divide_up<u32>(ROWS, SHARERS * TILE_ROWS)), column_tiles(divide_up<u32>(COLUMNS, TILE_COLUMNS)),
          count((u32)BATCH * row_tiles * column_tiles), first(blockIdx.x / CLUSTER), stride(gridDim.x / CLUSTER),
          part(blockIdx.x % SPLIT), sharer(blockIdx.x % SHARERS) {}

    DEVICE OutputTile operator[](u32 index) const {
        const u32 batch = BATCH == 1 ? 0 : index / (row_tiles * column_tiles);
        index -= batch * row_tiles * column_tiles;
        const u32 row_tile = ROWS_FIRST ? index % row_tiles : index / column_tiles;
        return {batch, (BACKWARDS ? row_tiles - 1 - row_tile : row_tile) * SHARERS + sharer,
                ROWS_FIRST ? index / row_tiles : index % column_tiles};
    }
};

struct Producer {
    const Args &args;
    const TensorMap &left_map, &other_map;
    const Shared shared;
    const TileScheduler scheduler;

    DEVICE const char *weights(OutputTile tile, u32 step) const {
        const u64 panel = (SHARED_WEIGHTS ? 0 : tile.batch * scheduler.column_tiles) + tile.column_tile;
        step += scheduler.part * STEPS;
#if HAS_ADDEND
        if (step >= OWN_STEPS)
            return (const char *)args.ports[ADDEND_PORT] +
                   (panel * (SPLIT * STEPS - OWN_STEPS) + (step - OWN_STEPS)) * RIGHT_STEP;
#endif
        return (const char *)args.ports[RIGHT_PORT] + (panel * OWN_STEPS + step) * RIGHT_STEP;
    }

    template <typename Source>
    DEVICE void load_slices(const TensorMap &map, OutputTile tile, u32 step, u32 slot) const {
        UNROLLED_FOR (int i = 0; i < SLICES_PER_STEP; i++)
            load_slice<Source>(args, map, tile.batch, tile.row(), step * SLICES_PER_STEP + i,
                               shared.left(slot) + i * LEFT_SLICE, shared.full(slot));
    }

    DEVICE void load_left(OutputTile tile, u32 step, u32 slot) const {
        step += scheduler.part * STEPS;
#if HAS_ADDEND
        if (step >= OWN_STEPS)
            return load_slices<Addend>(other_map, tile, step - OWN_STEPS, slot);
#endif
        load_slices<Left>(left_map, tile, step, slot);
    }

    DEVICE void load_right(OutputTile tile, u32 step, u32 to, u32 barrier) const {
#if PACKED
        constexpr int BYTES = RIGHT_STEP / SHARERS;
        bulk_load<SHARERS>(to + scheduler.sharer * BYTES, weights(tile, step) + scheduler.sharer * BYTES, BYTES,
                           barrier);
#else
        static_assert(SLICES_PER_STEP == 1, "only weights are loaded several slices at a time");
        UNROLLED_FOR (int panel = 0; panel < (RIGHT_TRANSPOSED ? TILE_COLUMNS / PANEL_COLUMNS : 1); panel++)
            load_slice<Right>(args, other_map, tile.batch, tile.column() + panel * PANEL_COLUMNS,
                              scheduler.part * STEPS + step, to + panel * PANEL_BYTES, barrier);
#endif
    }

    // Weights do not depend on the previous kernel, so they load while it still runs. Returns how many steps' worth.
    DEVICE u32 load_early_weights() const {
        if (!PACKED)
            return 0;
        const OutputTile tile = scheduler[scheduler.first];
        const u32 early = RESIDENT || STEPS < STAGES ? STEPS : STAGES;
        if (RESIDENT)
            barrier_arrive_expecting(shared.weights_came(), STEPS * RIGHT_STEP);
        for (u32 step = 0; step < early; step++) {
            if (!RESIDENT)
                barrier_arrive_expecting(shared.full(step), LEFT_STEP + RIGHT_STEP);
            load_right(tile, step, shared.right(step), RESIDENT ? shared.weights_came() : shared.full(step));
        }
        // The blocks that have these columns take turns to bring the rest as far as the L2 cache.
        const u32 row_tiles = scheduler.row_tiles * SHARERS, prefetchers = min(row_tiles, (u32)PREFETCHERS);
        const u32 place = BACKWARDS ? row_tiles - 1 - tile.row_tile : tile.row_tile;
        if (place < prefetchers)
            for (u32 step = early + place; step < STEPS; step += prefetchers)
                prefetch_to_l2(weights(tile, step), RIGHT_STEP);
        return RESIDENT ? 0 : early;
    }

    DEVICE void run() const {
        prefetch_map(left_map);
        if (!PACKED || HAS_ADDEND)
            prefetch_map(other_map);
        const u32 early = load_early_weights();
        pdl_wait();
        if (!LATE_TRIGGER)
            pdl_trigger();
        Ring ring;
        u32 step = 0;
        for (; step < early; step++, ring.advance())
            load_left(scheduler[scheduler.first], step, step);
        for (u32 index = scheduler.first; index < scheduler.count; index += scheduler.stride, step = 0) {
            const OutputTile tile = scheduler[index];
#pragma unroll 1
            for (; step < STEPS; step++, ring.advance()) {
                barrier_wait(shared.empty(ring.slot), ring.parity ^ 1);
                barrier_arrive_expecting(shared.full(ring.slot), LEFT_STEP + (RESIDENT ? 0 : RIGHT_STEP));
                load_left(tile, step, ring.slot);
                if (!RESIDENT)
                    load_right(tile, step, shared.right(ring.slot), shared.full(ring.slot));
            }
        }
        // The block must outlive the last signals of the sharers.
        for (u32 slot = 0; SHARERS > 1 && slot < STAGES; slot++, ring.advance())
            barrier_wait(shared.empty(ring.slot), ring.parity ^ 1);
    }
};

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE u32 bits_of(int x) { return x; }

struct Consumer {
    const Args &args;
    const Shared shared;
    const TileScheduler scheduler;
    const u32 team, warp; // the warp's place in its team
    typedef Sum Sums[BLOCKS][TILE_COLUMNS / 2];

    DEVICE void multiply_step(Sums &sums, u32 slot, u32 step) const {
        const u64 left = tile_descriptor<ROW_BYTES>(shared.left(slot) + warp / 4 * BLOCKS * 64 * ROW_BYTES);
        const u64 right =
            tile_descriptor<ROW_BYTES>(shared.right(RESIDENT ? step : slot), RIGHT_TRANSPOSED ? PANEL_BYTES : 16);
        wgmma_begin();
        UNROLLED_FOR (int slice = 0; slice < SLICES_PER_STEP; slice++) {
            UNROLLED_FOR (int byte = 0; byte < ROW_BYTES; byte += 32) {
                const int right_offset = slice * RIGHT_SLICE + byte * (RIGHT_TRANSPOSED ? PANEL_COLUMNS : 1);
                UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                    multiply<Operand, RIGHT_TRANSPOSED>(
                        sums[block], left + (slice * LEFT_SLICE + block * 64 * ROW_BYTES + byte) / 16,
                        right + right_offset / 16, true);
            }
        }
        wgmma_commit();
    }

    DEVICE void release(u32 slot) const {
        if (SHARERS == 1 && elected())
            barrier_arrive(shared.empty(slot));
        if (SHARERS > 1 && threadIdx.x % 32 < SHARERS)
            barrier_arrive_in_block(shared.empty(slot), threadIdx.x % 32);
    }

    DEVICE void multiply_tile(Sums &sums, Ring &ring) const {
        u32 previous = 0;
#pragma unroll 1
        for (u32 step = 0; step < STEPS; step++, ring.advance()) {
            barrier_wait(shared.full(ring.slot), ring.parity);
            multiply_step(sums, ring.slot, step);
            wgmma_wait<1>();
            if (step > 0)
                release(previous);
            previous = ring.slot;
        }
        if (TEAMS > 1 && elected())
            barrier_arrive(shared.turn((team + 1) % TEAMS));
        wgmma_wait<0>();
        UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
            pin_registers(sums[block]);
        release(previous);
    }

    // Each warp's rows belong to one block of the cluster. The others send it their sums, which it adds in a fixed
    // order.
    DEVICE u32 owner() const { return warp % SPLIT; }
    DEVICE u32 partial_sums(u32 sender) const {
        return SUMS_AT + (warp / SPLIT * (SPLIT - 1) + sender) * WARP_SUM_BYTES + threadIdx.x % 32 * 16;
    }

    DEVICE void send_sums(const Sum *sums) const {
        const u32 to = in_block(shared.base + partial_sums(scheduler.part - (scheduler.part > owner())), owner());
        const u32 barrier = in_block(shared.sums_came(warp), owner());
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 4)
            send_to_block(to + i * 128, barrier, bits_of(sums[i]), bits_of(sums[i + 1]), bits_of(sums[i + 2]),
                          bits_of(sums[i + 3]));
    }

    DEVICE void add_received_sums(Sum *sums) const {
        if (elected())
            barrier_arrive_expecting(shared.sums_came(warp), (SPLIT - 1) * WARP_SUM_BYTES);
        barrier_wait<true>(shared.sums_came(warp), 0);
        UNROLLED_FOR (int sender = 0; sender < SPLIT - 1; sender++) {
            UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 4) {
                const Vector<Sum, 4> received =
                    *(const Vector<Sum, 4> *)(dynamic_shared() + partial_sums(sender) + i * 128);
                UNROLLED_FOR (int j = 0; j < 4; j++)
                    sums[i + j] += received.at[j];
            }
        }
    }

    DEVICE void run() const {
        Ring ring;
        ring.skip(team * STEPS);
        u32 turn_parity = team == 0;
        if (RESIDENT)
            barrier_wait(shared.weights_came(), 0);
        for (u32 index = scheduler.first + team * scheduler.stride; index < scheduler.count;
             index += TEAMS * scheduler.stride) {
            const OutputTile tile = scheduler[index];
            Epilogue<Result, BLOCKS, 64, TILE_COLUMNS> epilogue(
                args, tile.batch, tile.row() + warp / 4 * BLOCKS * 64 + warp % 4 * 16, tile.column());
            epilogue.fetch_early_constants();
            pdl_wait();
            if (scheduler.part == owner()) {
                epilogue.fetch_early_inputs();
                epilogue.prefetch_later_inputs();
            }
            // Left undefined, the sums would hold on to their registers throughout the epilogue.
            Sums sums = {};
            UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                pin_registers(sums[block]);
            if (TEAMS > 1) {
                barrier_wait(shared.turn(team), turn_parity);
                turn_parity ^= 1;
            }
            multiply_tile(sums, ring);
            if (TEAMS > 1)
                ring.skip((TEAMS - 1) * STEPS);
            if (LATE_TRIGGER && index + scheduler.stride >= scheduler.count)
                pdl_trigger();
            if (scheduler.part != owner()) {
                send_sums(sums[0]);
                return;
            }
            if (SPLIT > 1)
                add_received_sums(sums[0]);
            epilogue.run(sums);
            if (SPLIT > 1)
                return;
        }
    }
};

// With SPLIT, the grid has a cluster for each tile. If RESIDENT, it has a multiple of the number of column tiles.
KERNEL(THREADS, BLOCKS_PER_SM)
gemm(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap left_map, GRID_CONSTANT TensorMap other_map,
     WeightPrefetch weight_prefetch) {
    const Shared shared = {shared_address(dynamic_shared())};
    const u32 warp = __shfl_sync(~0U, threadIdx.x / 32, 0); // the shuffle tells the compiler that the lanes agree
    init_barriers<Shared::FROM_TEAM>(shared.barrier(0), 1, warp);
    init_barriers<STAGES>(shared.empty(0), SHARERS * TEAM_WARPS, warp);
    init_barriers<TEAMS>(shared.turn(0), TEAM_WARPS, warp);
    if (TileScheduler::CLUSTER > 1) {
        cluster_arrive<false>();
        cluster_wait();
    }
    __syncthreads();

    if (warp >= PRODUCER_WARP) {
        if constexpr (TEAM_REGISTERS > 0)
            shrink_registers<PRODUCER_REGISTERS>();
        if (warp == PRODUCER_WARP && elected()) {
            Producer{args, left_map, other_map, shared, TileScheduler(args)}.run();
            weight_prefetch.prefetch();
        }
    } else {
        if constexpr (TEAM_REGISTERS > 0)
            grow_registers<TEAM_REGISTERS>();
        Consumer{args, shared, TileScheduler(args), TEAMS > 1 ? warp / TEAM_WARPS : 0, warp % TEAM_WARPS}.run();
    }
}
