// A convolution on wgmma that loads each pixel once, and not once for each tap: sm_90a.
//
// TMA brings a slice, ROW_BYTES of the channels, of a tile's pixels and their halo. Every tap then reads that same
// memory, from another first pixel. An instruction's 64 rows are 8 x 8 pixels, or 64 in a line for one spatial axis.
// The swizzle depends on the address alone, so a block may start at any pixel.
//
// A warpgroup has BLOCKS such blocks side by side. The WARPGROUPS of a group lie one below another, or on along the
// line. PINGPONG_GROUPS, RESIDENT and the registers are as in gemm/wgmma.cu. One thread loads slices and another loads
// weights, STEP_TAPS taps of a slice at a time.
//
// In a chain, MAP_WARPS warps apply the map before the convolution to each slice where it has landed, and the epilogue
// GATHERS_MOMENTS for the norm after it.
//
// Shared memory: A_STAGES slices | B_STAGES steps of weights, which are all of them if RESIDENT | barriers
//
// Barrier        Count                     Arrives                                  Waits
// full[stage]    1, and the stage's bytes  the loading thread, and TMA              the group whose tile it is
//                MAP_WARPS                 for a slice that is mapped, those warps  the same
// landed[stage]  1, and the slice's bytes  the loading thread, and TMA              the warps that map it
// empty[stage]   GROUP_WARPS               that group's warps                       the loading thread
// turn[group]    GROUP_WARPS               the group before, after its last wgmma   that group, before its first
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/tma_loads.cuh"
#if GATHERS_MOMENTS
#include "conv/halo_moments.cuh"
#endif

DEFINE_WGMMA(multiply, TILE_N)

constexpr int GROUP_WARPS = 4 * WARPGROUPS, PRODUCER_WARP = PINGPONG_GROUPS * GROUP_WARPS;
constexpr bool IS_LINE = SPATIAL_RANK == 1;
constexpr int BLOCK_X = IS_LINE ? 64 : 8, HALO_PIXELS = HALO_X * HALO_Y * HALO_Z;
constexpr int SLICE_STEPS = WINDOW_X * WINDOW_Y * WINDOW_Z / STEP_TAPS, STEPS = SLICES * SLICE_STEPS;
constexpr int B_SLICE = TILE_N * ROW_BYTES, B_STAGE = STEP_TAPS * B_SLICE;

// A pipeline's barriers.
template <int COUNT> struct Ring {
    u32 barriers;
    DEVICE u32 full(u32 stage) const { return barriers + 8 * stage; }
    DEVICE u32 empty(u32 stage) const { return barriers + 8 * (COUNT + stage); }
    DEVICE void init(u32 warp, u32 fillers = 1) const {
        init_barriers<COUNT>(full(0), fillers, warp);
        init_barriers<COUNT>(empty(0), GROUP_WARPS, warp);
    }
};
constexpr int B_BARRIERS = RESIDENT ? 1 : B_STAGES;
typedef Pipeline<Ring<A_STAGES>, A_STAGES> SlicePipeline;
typedef Pipeline<Ring<B_BARRIERS>, B_BARRIERS> WeightPipeline;

// Addresses in shared memory.
struct Shared {
    u32 base;
    DEVICE u32 a(u32 stage) const { return base + stage * A_STAGE; }
    DEVICE u32 b(u32 stage) const { return base + A_STAGES * A_STAGE + stage * B_STAGE; }
    DEVICE Ring<A_STAGES> slices() const { return {base + BARRIERS_AT}; }
    DEVICE Ring<B_BARRIERS> weights() const { return {base + BARRIERS_AT + 16 * A_STAGES}; }
    DEVICE u32 turn(u32 group) const { return base + BARRIERS_AT + 16 * (A_STAGES + B_BARRIERS) + 8 * group; }
    DEVICE u32 landed(u32 stage) const { return turn(PINGPONG_GROUPS + stage); }
};
static_assert(BARRIERS_AT + 24 * A_STAGES + 16 * B_BARRIERS + 8 * PINGPONG_GROUPS <= SHARED_BYTES, "too many barriers");

struct OutputTile {
    int column, x, y, z, image;
};

struct Tiles {
    u32 columns, along_x, along_y, along_z, count;
    DEVICE Tiles(const Args &args)
        : columns(divide_up<u32>(SHAPE_N, TILE_N)), along_x(divide_up<u32>(SIZE_X, TILE_X)),
          along_y(divide_up<u32>(SIZE_Y, TILE_Y)), along_z(SIZE_Z),
          count(columns * along_x * along_y * along_z * (u32)IMAGES) {}

    DEVICE OutputTile operator[](u32 index) const {
        const auto take = [&](u32 size) {
            const int place = index % size;
            index /= size;
            return place;
        };
        return {take(columns) * TILE_N, take(along_x) * TILE_X, take(along_y) * TILE_Y, take(along_z), (int)index};
    }
};

// The Rows of gemm/epilogue.cuh.
struct TileRows {
    Index plane;
    int warp_x, warp_y;

    DEVICE TileRows(const Args &args, OutputTile tile, u32 warp)
        : plane((Index)tile.image * SIZE_Z + tile.z),
          warp_x(tile.x + (IS_LINE ? warp / 4 * BLOCKS * 64 + warp % 4 * 16 : 0)),
          warp_y(IS_LINE ? 0 : tile.y + 2 * warp) {}
    DEVICE int x(int block, int half) const {
        return warp_x + threadIdx.x % 32 / 4 + block * BLOCK_X + IS_LINE * half * 8;
    }
    DEVICE int y(int half) const { return IS_LINE ? 0 : warp_y + half; }
    DEVICE Index at(const Args &args, int block, int half) const {
        return (plane * SIZE_Y + y(half)) * SIZE_X + x(block, half);
    }
    DEVICE bool has(const Args &args, int block, int half) const {
        return (WHOLE_X || x(block, half) < SIZE_X) && (WHOLE_Y || y(half) < SIZE_Y);
    }
    DEVICE bool warp_has(const Args &args, int block) const {
        return (WHOLE_X || warp_x + block * BLOCK_X < SIZE_X) && (WHOLE_Y || warp_y < SIZE_Y);
    }
};

// Goes through the block's slices.
struct SliceCursor {
    const Tiles tiles;
    SlicePipeline pipe;
    u32 index = blockIdx.x;
    int slice = 0;
    OutputTile tile = tiles[index];

    DEVICE SliceCursor(const Args &args, Shared shared) : tiles(args), pipe{shared.slices()} {}
    DEVICE bool has_slice() const { return index < tiles.count; }
    DEVICE void advance() {
        pipe.advance();
        if (++slice == SLICES)
            slice = 0, tile = tiles[index += gridDim.x];
    }
};

DEVICE void load_next_slice(const TensorMap &map, Shared shared, const SliceCursor &cursor) {
    const OutputTile tile = cursor.tile;
    const u32 stage = cursor.pipe.stage, barrier = MAP_WARPS ? shared.landed(stage) : cursor.pipe.full();
    cursor.pipe.wait_until_empty();
    barrier_arrive_expecting(barrier, HALO_PIXELS * ROW_BYTES);
    // A line may be longer than one load can be.
    UNROLLED_FOR (int x = 0; x < HALO_X; x += BOX_X) {
        const int corner[] = {tile.x + x - BEFORE_X, tile.y - BEFORE_Y, tile.z - BEFORE_Z};
        int at[SPATIAL_RANK + 2] = {cursor.slice * (ROW_BYTES / (int)sizeof(Operand))};
        UNROLLED_FOR (int axis = 0; axis < SPATIAL_RANK; axis++)
            at[1 + axis] = corner[axis];
        at[1 + SPATIAL_RANK] = tile.image;
        tma_load(shared.a(stage) + x * ROW_BYTES, map, barrier, at);
    }
}

DEVICE void wait_for_image(const TensorMap &map) {
    prefetch_map(map);
    pdl_wait();
    if (!LATE_TRIGGER)
        pdl_trigger();
}

DEVICE void load_slices(const Args &args, const TensorMap &map, Shared shared) {
    wait_for_image(map);
#pragma unroll 1
    for (SliceCursor cursor(args, shared); cursor.has_slice(); cursor.advance())
        load_next_slice(map, shared, cursor);
}

#if MAP_WARPS
// A thread stays with one vector of channels. Padding stays zero, as TMA filled it.
DEVICE void map_slice(const Args &args, Shared shared, const SliceCursor &cursor, u32 thread) {
    constexpr int VECTORS = ROW_BYTES / 16, SPACING = 32 * MAP_WARPS / VECTORS;
    const OutputTile tile = cursor.tile;
    const int vector = cursor.slice * VECTORS + thread % VECTORS;
    const bool has_channels = vector < CHANNELS / 8;
    const auto apply = map_channels(args, tile.image, has_channels ? vector : 0);
    // In vectors.
    const auto place = [&](int pixel) { return swizzle<ROW_BYTES>(pixel * ROW_BYTES + thread % VECTORS * 16) / 16; };
    char *stage = dynamic_shared() + cursor.pipe.stage * A_STAGE;
    const auto is_inside = [&](u32 pixel) {
        // With && it would branch.
        return (pixel < HALO_PIXELS) & ((u32)(tile.x - BEFORE_X + pixel % HALO_X) < (u32)INPUT_X) &
               ((u32)(tile.y - BEFORE_Y + pixel / HALO_X % HALO_Y) < (u32)INPUT_Y) &
               ((u32)(tile.z - BEFORE_Z + pixel / (HALO_X * HALO_Y)) < (u32)INPUT_Z);
    };
    const auto read = [&](int pixel) {
        return load_packed<8>((const Operand *)stage + 8 * place(pixel), pixel < HALO_PIXELS);
    };
    barrier_wait(shared.landed(cursor.pipe.stage), cursor.pipe.phase);
    Packed<Operand, 8> raw[MAP_BATCH], next[MAP_BATCH];
    UNROLLED_FOR (int i = 0; i < MAP_BATCH; i++)
        next[i] = read(thread / VECTORS + i * SPACING);
#pragma unroll 1
    for (int first = thread / VECTORS; first < HALO_PIXELS; first += MAP_BATCH * SPACING) {
        bool exists[MAP_BATCH];
        int places[MAP_BATCH];
        UNROLLED_FOR (int i = 0; i < MAP_BATCH; i++) {
            const int pixel = first + i * SPACING;
            raw[i] = next[i];
            next[i] = read(pixel + MAP_BATCH * SPACING);
            exists[i] = has_channels & is_inside(pixel);
            places[i] = place(pixel);
        }
        apply(raw, exists, places, stage);
    }
    publish_shared_writes();
    __syncwarp();
    if (elected())
        barrier_arrive(cursor.pipe.full());
}

// The first warp also loads. After a slice, it refills the stage of the one before, which the consumers then leave.
DEVICE void load_and_map_slices(const Args &args, const TensorMap &map, Shared shared, u32 warp) {
    SliceCursor loading(args, shared);
    const auto load = [&] {
        if (warp == 0 && loading.has_slice() && elected())
            load_next_slice(map, shared, loading);
        __syncwarp();
        loading.advance();
    };
    wait_for_image(map);
    for (int i = 0; i < (A_STAGES > 1 ? A_STAGES - 1 : 1); i++)
        load();
#pragma unroll 1
    for (SliceCursor mapping(args, shared); mapping.has_slice(); mapping.advance()) {
        map_slice(args, shared, mapping, 32 * warp + threadIdx.x % 32);
        load();
    }
}
#endif

// Weights do not depend on the previous kernel, so the first stages load while it still runs.
DEVICE void load_weights(const Args &args, Shared shared) {
    const Tiles tiles(args);
    WeightPipeline pipe = {shared.weights()};
    const auto load_step = [&](int column, u32 step, u32 stage) {
        UNROLLED_FOR (int i = 0; i < STEP_TAPS; i++) {
            const u64 slice = (step % SLICE_STEPS * STEP_TAPS + i) * SLICES + step / SLICE_STEPS;
            bulk_load(shared.b(stage) + i * B_SLICE,
                      (const char *)args.ports[B_PORT] + (slice * PACKED_COLUMNS + column) * ROW_BYTES, B_SLICE,
                      pipe.full());
        }
    };
    if (RESIDENT) {
        barrier_arrive_expecting(pipe.full(), STEPS * B_STAGE);
#pragma unroll 1
        for (u32 step = 0; step < STEPS; step++)
            load_step(tiles[blockIdx.x].column, step, step);
        return;
    }
    u32 loaded = 0;
    for (u32 index = blockIdx.x; index < tiles.count; index += gridDim.x) {
#pragma unroll 1
        for (u32 step = 0; step < STEPS; step++, pipe.advance()) {
            if (loaded++ == B_STAGES)
                pdl_wait();
            pipe.wait_until_empty();
            barrier_arrive_expecting(pipe.full(), B_STAGE);
            load_step(tiles[index].column, step, pipe.stage);
        }
    }
}

struct Consumer {
    const Args &args;
    const Shared shared;
    const u32 group, warp; // the warp's place in its group
    SlicePipeline slices = {shared.slices()};
    WeightPipeline weights = {shared.weights()};
    typedef Accumulator Accumulators[BLOCKS][TILE_N / 2];

    // From a block's own pixels to those that a tap reads.
    static DEVICE u32 tap_offset(u32 tap) {
        const u32 x = tap % WINDOW_X, y = tap / WINDOW_X % WINDOW_Y, z = tap / (WINDOW_X * WINDOW_Y);
        return ((z * DILATION_Z * HALO_Y + y * DILATION_Y) * HALO_X + x * DILATION_X) * ROW_BYTES;
    }

    // A step's taps lie in one row of the window.
    DEVICE void multiply_step(Accumulators &sums, u32 step, u32 b_stage) const {
        constexpr int WARPGROUP_PIXELS = IS_LINE ? BLOCKS * 64 : 8 * HALO_X;
        const u64 a = tile_descriptor<ROW_BYTES>(shared.a(slices.stage) + warp / 4 * WARPGROUP_PIXELS * ROW_BYTES +
                                                     tap_offset(step * STEP_TAPS),
                                                 16, (IS_LINE ? 8 : HALO_X) * ROW_BYTES);
        const u64 b = tile_descriptor<ROW_BYTES>(shared.b(b_stage));
        wgmma_begin();
        UNROLLED_FOR (int tap = 0; tap < STEP_TAPS; tap++) {
            UNROLLED_FOR (int byte = 0; byte < ROW_BYTES; byte += 32) {
                UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                    multiply<Operand>(sums[block], a + ((tap * DILATION_X + block * BLOCK_X) * ROW_BYTES + byte) / 16,
                                      b + (tap * B_SLICE + byte) / 16, true);
            }
        }
        wgmma_commit();
    }

    static DEVICE void release(u32 barrier) {
        if (elected())
            barrier_arrive(barrier);
    }

    DEVICE void multiply_tile(Accumulators &sums) {
        u32 slice_in_use = 0, weights_in_use = 0; // their `empty` barriers
#pragma unroll 1
        for (u32 slice = 0; slice < SLICES; slice++, slices.advance()) {
            slices.wait_until_full();
#pragma unroll 1
            for (u32 step = 0; step < SLICE_STEPS; step++) {
                if (!RESIDENT)
                    weights.wait_until_full();
                multiply_step(sums, step, RESIDENT ? slice * SLICE_STEPS + step : weights.stage);
                // This step's wgmma runs on, but the one before has ended.
                wgmma_wait<1>();
                if (step == 0 && slice > 0)
                    release(slice_in_use);
                if (!RESIDENT && step + slice > 0)
                    release(weights_in_use);
                weights_in_use = weights.empty();
                if (!RESIDENT)
                    weights.advance();
            }
            slice_in_use = slices.empty();
        }
        if (PINGPONG_GROUPS > 1)
            release(shared.turn((group + 1) % PINGPONG_GROUPS));
        wgmma_wait<0>();
        UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
            pin_registers(sums[block]);
        release(slice_in_use);
        if (!RESIDENT)
            release(weights_in_use);
    }

    DEVICE void skip_tiles(u32 count) {
        slices.skip(count * SLICES);
        if (!RESIDENT)
            weights.skip(count * STEPS);
    }

    DEVICE void run() {
        const Tiles tiles(args);
        skip_tiles(group);
        u32 turn_phase = group == 0; // the first turn needs no arrival
        if (RESIDENT)
            weights.wait_until_full();
        for (u32 index = blockIdx.x + group * gridDim.x; index < tiles.count; index += PINGPONG_GROUPS * gridDim.x) {
            const OutputTile tile = tiles[index];
            Epilogue<Result, BLOCKS, TileRows, TILE_N> epilogue(args, 0, TileRows(args, tile, warp), tile.column);
            epilogue.fetch_early_constants();
            pdl_wait();
            epilogue.fetch_early_inputs();
            epilogue.prefetch_later_inputs();
            Accumulators sums = {};
            UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                pin_registers(sums[block]);
            if (PINGPONG_GROUPS > 1) {
                barrier_wait(shared.turn(group), turn_phase);
                turn_phase ^= 1;
            }
            multiply_tile(sums);
            skip_tiles(PINGPONG_GROUPS - 1);
            if (LATE_TRIGGER && index + gridDim.x >= tiles.count)
                pdl_trigger();
#if GATHERS_MOMENTS
            HeldResults<BLOCKS> held;
            epilogue.run(sums, [&](u32 row, u32 column) { return held.place(row, column); });
            const u32 of_image = tiles.along_x * tiles.along_y * tiles.along_z;
            const i64 pitch = (i64)of_image * GROUP_WARPS;
            held.leave(args, epilogue.rows, tile.column,
                       (Moments *)args.workspace + tile.image * (SHAPE_N / PART) * pitch +
                           (i64)(index / tiles.columns % of_image) * GROUP_WARPS + warp,
                       pitch);
#else
            epilogue.run(sums);
#endif
        }
    }
};

// If RESIDENT, the grid has a multiple of the number of column tiles.
KERNEL(THREADS, BLOCKS_PER_SM)
convolve(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap map, WeightPrefetch weight_prefetch) {
    const Shared shared = {shared_address(dynamic_shared())};
    const u32 warp = __shfl_sync(~0U, threadIdx.x / 32, 0); // the shuffle tells the compiler that the lanes agree
    shared.slices().init(warp, MAP_WARPS ? MAP_WARPS : 1);
    init_barriers<MAP_WARPS ? A_STAGES : 0>(shared.landed(0), 1, warp);
    shared.weights().init(warp);
    init_barriers<PINGPONG_GROUPS>(shared.turn(0), GROUP_WARPS, warp);
    __syncthreads();

    if (warp >= PRODUCER_WARP) {
        if constexpr (CONSUMER_REGISTERS > 0)
            shrink_registers<PRODUCER_REGISTERS>();
        if (warp == PRODUCER_WARP) {
            if (elected())
                load_weights(args, shared);
            return;
        }
#if MAP_WARPS
        load_and_map_slices(args, map, shared, warp - PRODUCER_WARP - 1);
#else
        if (warp == PRODUCER_WARP + 1 && elected())
            load_slices(args, map, shared);
#endif
        if (warp == PRODUCER_WARP + 1 && elected())
            prefetch_in_bulk(weight_prefetch);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0)
            grow_registers<CONSUMER_REGISTERS>();
        Consumer{args, shared, PINGPONG_GROUPS > 1 ? warp / GROUP_WARPS : 0, warp % GROUP_WARPS}.run();
    }
}
