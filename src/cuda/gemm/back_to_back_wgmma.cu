// The back-to-back GEMMs of gemm/back_to_back.cuh with wgmma and TMA: sm_90a. Blocks are persistent, and one thread
// fills the pipeline. RESIDENT weights are loaded once instead, to each term's WEIGHTS_AT.
//
// Barrier              Count                     Arrives                                   Waits
// full[stage]          1, and the stage's bytes  the producer, and TMA                     every consumer
// empty[stage]         WARPS                     each consumer warp, once its wgmma ends   the producer
// weights_came         1, and all their bytes    the producer, and TMA; if RESIDENT        every consumer, once
// named 1 + WARPS / 4  all consumers             each, once the constants are staged       the same
// named 1 + warpgroup  128                       its threads, once they have written an A  the same
#include "prelude.cuh"

#include "gemm/back_to_back.cuh"
#include "gemm/tma_loads.cuh"

DEFINE_WGMMA(multiply, TILE_N)
#if HEAD_N && HEAD_N != TILE_N
DEFINE_WGMMA(multiply, HEAD_N)
#endif
#if TAIL_N && TAIL_N != TILE_N && TAIL_N != HEAD_N
DEFINE_WGMMA(multiply, TAIL_N)
#endif

DEVICE u32 barrier_at(u32 index) { return BARRIERS_AT + 8 * index; }

struct Barriers {
    u32 base;
    DEVICE u32 full(u32 stage) const { return base + barrier_at(stage); }
    DEVICE u32 weights_came() const { return base + barrier_at(STAGES); }
    DEVICE u32 empty(u32 stage) const { return base + barrier_at(STAGES + 1 + stage); }
};

struct Producer {
    const Args &args;
    const TensorMap &first_map, &addend_map;
    const u32 base;
    Pipeline<Barriers, STAGES> pipe = {{base}};

    template <typename Term> DEVICE void load_weights(u32 part, u32 slice, u32 stage) const {
        barrier_arrive_expecting(pipe.barriers.full(stage),
                                 (RESIDENT ? 0 : WEIGHT_BYTES<Term>)+(IS_HELD<Term> ? 0 : TILE_M * Term::ROW_BYTES));
        if (!RESIDENT)
            bulk_load(base + b_stage(stage), weights_of<Term>(args, part, slice), WEIGHT_BYTES<Term>,
                      pipe.barriers.full(stage));
    }

    // The weights of the first `early` slices are on their way already.
    template <typename Term> DEVICE void load(const TensorMap &map, int row, u32 part, u32 early = 0) {
        if (RESIDENT && IS_HELD<Term>)
            return;
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++, pipe.advance()) {
            if (slice >= early) {
                pipe.wait_until_empty();
                load_weights<Term>(part, slice, pipe.stage);
            }
            if constexpr (!IS_HELD<Term>)
                load_slice<typename Term::Source>(args, map, 0, row, slice, base + a_stage(pipe.stage), pipe.full());
        }
    }

    // While the previous kernel still runs, the blocks load the weights, or take turns to bring them into the L2 cache.
    template <typename Term> DEVICE void prefetch_weights(u32 parts) const {
        if (RESIDENT)
            return bulk_load(base + Term::WEIGHTS_AT, weights_of<Term>(args, 0, 0),
                             parts * Term::SLICES * WEIGHT_BYTES<Term>, pipe.barriers.weights_came());
        for (u32 slice = blockIdx.x; slice < parts * Term::SLICES; slice += gridDim.x)
            prefetch_to_l2(weights_of<Term>(args, 0, slice), WEIGHT_BYTES<Term>);
    }

    DEVICE void run() {
        prefetch_map(first_map);
        if (RESIDENT)
            barrier_arrive_expecting(pipe.barriers.weights_came(), RESIDENT_BYTES);
        u32 early = FirstTerm::SLICES < STAGES ? FirstTerm::SLICES : STAGES;
        for (u32 slice = 0; slice < early; slice++)
            load_weights<FirstTerm>(0, slice, slice);
#if HEAD_N
        prefetch_weights<HeadTerm>(1);
#endif
        prefetch_weights<OwnTerm>(PARTS);
#if HAS_ADDEND
        prefetch_map(addend_map);
        prefetch_weights<AddendTerm>(PARTS);
#endif
#if TAIL_N
        prefetch_weights<TailTerm>(PARTS);
#endif
        pdl_wait();
        if (!LATE_TRIGGER)
            pdl_trigger();
        for (Index row = (Index)blockIdx.x * TILE_M; row < SHAPE_M; row += (Index)gridDim.x * TILE_M) {
#if HEAD_N
            load<HeadTerm>(first_map, row, 0, early);
            early = 0;
#endif
#pragma unroll 1
            for (u32 part = 0; part < PARTS; part++, early = 0) {
                load<OwnTerm>(first_map, row, part, early);
#if HAS_ADDEND
                load<AddendTerm>(addend_map, row, part);
#endif
#if TAIL_N
                load<TailTerm>(first_map, row, part);
#endif
            }
        }
    }
};

struct Products {
    const u32 base, warp;
    Pipeline<Barriers, STAGES> pipe = {{base}};
    u32 unreleased = STAGES; // the stage that the last wgmma read, if there is one

    DEVICE void release() {
        if (unreleased < STAGES && elected())
            barrier_arrive(pipe.barriers.empty(unreleased));
        unreleased = STAGES;
    }

    // Starts the term's products, and leaves the last of them running.
    template <typename Term, typename Accumulators> DEVICE void start(Accumulators &sums, u32 part) {
        constexpr int BYTES = Term::ROW_BYTES;
        constexpr bool TAKES_STAGES = !RESIDENT || !IS_HELD<Term>;
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++) {
            const u32 rows = (IS_HELD<Term> ? held<Term>(slice) : a_stage(pipe.stage)) + warp / 4 * 64 * BYTES;
            const u32 weights =
                RESIDENT ? Term::WEIGHTS_AT + (part * Term::SLICES + slice) * WEIGHT_BYTES<Term> : b_stage(pipe.stage);
            const u64 a = tile_descriptor<BYTES>(base + rows), b = tile_descriptor<BYTES>(base + weights);
            if (TAKES_STAGES)
                pipe.wait_until_full();
            wgmma_begin();
            UNROLLED_FOR (int byte = 0; byte < BYTES; byte += 32) {
                multiply<typename Term::Operand>(sums[0], a + byte / 16, b + byte / 16, true);
            }
            wgmma_commit();
            if (TAKES_STAGES) {
                wgmma_wait<1>();
                release();
                unreleased = pipe.stage;
                pipe.advance();
            }
        }
    }

    template <typename Accumulators> DEVICE void complete(Accumulators &sums) {
        wgmma_wait<0>();
        pin_registers(sums[0]);
        release();
    }

    DEVICE void publish() const {
        publish_shared_writes();
        sync_group(1 + warp / 4, 128);
    }
};

KERNEL(THREADS, BLOCKS_PER_SM)
gemm(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap first_map, GRID_CONSTANT TensorMap addend_map,
     WeightPrefetch weight_prefetch) {
    const u32 base = shared_address(dynamic_shared());
    const u32 warp = __shfl_sync(~0U, threadIdx.x / 32, 0); // the shuffle tells the compiler that the lanes agree
    init_barriers<STAGES + 1>(Barriers{base}.full(0), 1, warp);
    init_barriers<STAGES>(Barriers{base}.empty(0), WARPS, warp);
    __syncthreads();

    if (warp >= WARPS) {
        if constexpr (CONSUMER_REGISTERS > 0)
            shrink_registers<PRODUCER_REGISTERS>();
        if (warp == WARPS && elected()) {
            Producer{args, first_map, addend_map, base}.run();
            prefetch_in_bulk(weight_prefetch);
        }
    } else {
        if constexpr (CONSUMER_REGISTERS > 0)
            grow_registers<CONSUMER_REGISTERS>();
        Products products = {base, warp};
        const BackToBack<Products> chain = {args, products, 16 * warp};
        chain.prepare();
        wait_for_copies<0>();
        sync_group(1 + WARPS / 4, 32 * WARPS);
        if (RESIDENT)
            barrier_wait(Barriers{base}.weights_came(), 0);
        pdl_wait();
        const Index stride = (Index)gridDim.x * TILE_M;
        for (Index row = (Index)blockIdx.x * TILE_M; row < SHAPE_M; row += stride)
            chain.run_tile(row, row + stride >= SHAPE_M);
    }
}
