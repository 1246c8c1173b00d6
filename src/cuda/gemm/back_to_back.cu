// Two or three back-to-back GEMMs with wgmma, where each takes the rows that the one before has made: a narrow head, a
// wide layer and a narrow tail, as in a residual block or a small MLP. Either end may be missing.
//
// A warpgroup takes 64 rows through all of them. It holds the head's result in shared memory, makes the wide layer
// TILE_N at a time, and adds each such part's share to the tail's sums at once. So the wide tensor is at most
// written, and never read. One thread streams the weights, and the operands that come from memory, through a pipeline.
//
// From the prelude: the epilogues Head, Wide and Tail, and for each product a term: HeadTerm, OwnTerm and AddendTerm,
// which make the wide layer, and TailTerm. A term has Operand, ROW_BYTES, SLICES for a tile of WIDTH columns, PORT, the
// place of its weights, and Source, which is void if its A is held.
//
// Shared memory: STAGES times a slice of A and one of B | each held A, by warpgroup and slice | barriers
//
// Barrier              Count                     Arrives                                   Waits
// full[stage]          1, and the stage's bytes  the producer, and TMA                     every consumer
// empty[stage]         WARPS                     each consumer warp, once its wgmma ends   the producer
// named 1 + warpgroup  128                       its threads, once they have written an A  the same
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/tma_loads.cuh"

DEFINE_WGMMA(multiply, TILE_N)
#if HEAD_N && HEAD_N != TILE_N
DEFINE_WGMMA(multiply, HEAD_N)
#endif
#if TAIL_N && TAIL_N != TILE_N && TAIL_N != HEAD_N
DEFINE_WGMMA(multiply, TAIL_N)
#endif

constexpr int WARPS = 4 * WARPGROUPS, TILE_M = 64 * WARPGROUPS, PARTS = (SHAPE_N + TILE_N - 1) / TILE_N;

// Offsets in shared memory.
DEVICE u32 a_stage(u32 stage) { return stage * (A_STAGE + B_STAGE); }
DEVICE u32 b_stage(u32 stage) { return a_stage(stage) + A_STAGE; }
DEVICE u32 barrier_at(u32 index) { return BARRIERS_AT + 8 * index; }

struct Barriers {
    u32 base;
    DEVICE u32 full(u32 stage) const { return base + barrier_at(stage); }
    DEVICE u32 empty(u32 stage) const { return base + barrier_at(STAGES + stage); }
};

template <typename Term> constexpr bool IS_HELD = is_type<typename Term::Source, void>;

struct Producer {
    const Args &args;
    const TensorMap &first_map, &addend_map;
    const u32 base;
    Pipeline<Barriers, STAGES> pipe = {{base}};

    template <typename Term> static constexpr int WEIGHT_BYTES = Term::WIDTH *Term::ROW_BYTES;

    template <typename Term> DEVICE void load_weights(u32 slice, u32 stage) const {
        barrier_arrive_expecting(pipe.barriers.full(stage),
                                 WEIGHT_BYTES<Term> + (IS_HELD<Term> ? 0 : TILE_M * Term::ROW_BYTES));
        bulk_load(base + b_stage(stage), (const char *)args.ports[Term::PORT] + (u64)slice * WEIGHT_BYTES<Term>,
                  WEIGHT_BYTES<Term>, pipe.barriers.full(stage));
    }

    // The weights of the first `early` slices are on their way already.
    template <typename Term> DEVICE void load(const TensorMap &map, int row, u32 part, u32 early = 0) {
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++, pipe.advance()) {
            if (slice >= early) {
                pipe.wait_until_empty();
                load_weights<Term>(part * Term::SLICES + slice, pipe.stage);
            }
            if constexpr (!IS_HELD<Term>)
                load_slice<typename Term::Source>(args, map, 0, row, slice, base + a_stage(pipe.stage), pipe.full());
        }
    }

    // The blocks take turns to bring the weights into the L2 cache while the previous kernel still runs.
    template <typename Term> DEVICE void prefetch_weights(u32 parts) const {
        for (u32 slice = blockIdx.x; slice < parts * Term::SLICES; slice += gridDim.x)
            prefetch_to_l2((const char *)args.ports[Term::PORT] + (u64)slice * WEIGHT_BYTES<Term>, WEIGHT_BYTES<Term>);
    }

    DEVICE void run() {
        prefetch_map(first_map);
        u32 early = FirstTerm::SLICES < STAGES ? FirstTerm::SLICES : STAGES;
        for (u32 slice = 0; slice < early; slice++)
            load_weights<FirstTerm>(slice, slice);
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

struct Consumer {
    const Args &args;
    const u32 base, warp;
    Pipeline<Barriers, STAGES> pipe = {{base}};
    u32 unreleased = STAGES; // the stage that the last wgmma read, if there is one

    DEVICE void release() {
        if (unreleased < STAGES && elected())
            barrier_arrive(pipe.barriers.empty(unreleased));
        unreleased = STAGES;
    }

    // Where this warpgroup holds a slice of the term's operand A.
    template <typename Term> DEVICE u32 held(u32 slice) const {
        return Term::HELD_AT + (warp / 4 * Term::SLICES + slice) * 64 * Term::ROW_BYTES;
    }

    // Starts the term's products, and leaves the last of them running.
    template <typename Term, typename Accumulators> DEVICE void start(Accumulators &sums) {
        constexpr int BYTES = Term::ROW_BYTES;
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++, pipe.advance()) {
            const u32 rows = IS_HELD<Term> ? held<Term>(slice) : a_stage(pipe.stage) + warp / 4 * 64 * BYTES;
            const u64 a = tile_descriptor<BYTES>(base + rows), b = tile_descriptor<BYTES>(base + b_stage(pipe.stage));
            pipe.wait_until_full();
            wgmma_begin();
            UNROLLED_FOR (int byte = 0; byte < BYTES; byte += 32) {
                multiply<typename Term::Operand>(sums[0], a + byte / 16, b + byte / 16, true);
            }
            wgmma_commit();
            wgmma_wait<1>();
            release();
            unreleased = pipe.stage;
        }
    }

    template <typename Accumulators> DEVICE void complete(Accumulators &sums) {
        wgmma_wait<0>();
        pin_registers(sums[0]);
        release();
    }

    // Runs an epilogue whose result is operand A of Term.
    template <typename Term, typename Finish>
    DEVICE void hold(Finish &epilogue, const typename Finish::Accumulators &sums) const {
        constexpr int BYTES = Term::ROW_BYTES;
        epilogue.run(sums, [&](u32 row, u32 column) {
            const u32 byte = column * sizeof(typename Term::Operand);
            return dynamic_shared() + held<Term>(byte / BYTES) +
                   swizzle<BYTES>((warp % 4 * 16 + row) * BYTES + byte % BYTES);
        });
        publish_shared_writes();
        sync_group(1 + warp / 4, 128);
    }

    // Columns beyond a layer's last are never written, and must not be NaN.
    template <typename Term> DEVICE void clear_held() const {
        for (u32 byte = threadIdx.x % 128 * 16; byte < Term::SLICES * 64 * Term::ROW_BYTES; byte += 128 * 16)
            *(Vector<u32, 4> *)(dynamic_shared() + held<Term>(0) + byte) = {};
        sync_group(1 + warp / 4, 128);
    }

    DEVICE void run_tile(Index row, bool is_last) {
        typedef Epilogue<Wide, 1, MatrixRows<64>, TILE_N> WideEpilogue;
        pdl_wait();
        WideEpilogue whole(args, 0, row, 0);
        whole.prefetch_inputs(SHAPE_N);
        whole.load_rows()();
#if HEAD_N
        Epilogue<Head, 1, MatrixRows<64>, HEAD_N> head(args, 0, row, 0);
        head.fetch_early_constants();
        head.fetch_early_inputs();
        decltype(head)::Accumulators head_sums = {};
        start<HeadTerm>(head_sums);
        complete(head_sums);
        hold<OwnTerm>(head, head_sums);
#endif
#if TAIL_N
        Epilogue<Tail, 1, MatrixRows<64>, TAIL_N> tail(args, 0, row, 0);
        decltype(tail)::Accumulators tail_sums = {};
#endif
#pragma unroll 1
        for (u32 part = 0; part < PARTS; part++) {
            WideEpilogue wide(args, 0, row, part * TILE_N);
            wide.fetch_early_constants();
            wide.fetch_early_inputs<false>();
            wide.take_rows(whole);
            WideEpilogue::Accumulators sums = {};
            start<OwnTerm>(sums);
#if HAS_ADDEND
            start<AddendTerm>(sums);
#endif
            complete(sums);
            if (LATE_TRIGGER && is_last && part == PARTS - 1)
                pdl_trigger();
#if TAIL_N
            hold<TailTerm>(wide, sums);
            start<TailTerm>(tail_sums);
#else
            wide.run(sums);
#endif
        }
#if TAIL_N
        tail.fetch_early_constants();
        tail.fetch_early_inputs();
        complete(tail_sums);
        tail.run(tail_sums);
#endif
    }

    DEVICE void run() {
#if HEAD_N
        clear_held<OwnTerm>();
#endif
#if TAIL_N
        clear_held<TailTerm>();
#endif
        const Index stride = (Index)gridDim.x * TILE_M;
        for (Index row = (Index)blockIdx.x * TILE_M; row < SHAPE_M; row += stride)
            run_tile(row + warp * 16, row + stride >= SHAPE_M);
    }
};

KERNEL(THREADS, BLOCKS_PER_SM)
gemm(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap first_map, GRID_CONSTANT TensorMap addend_map,
     WeightPrefetch weight_prefetch) {
    const u32 base = shared_address(dynamic_shared());
    const u32 warp = __shfl_sync(~0U, threadIdx.x / 32, 0); // the shuffle tells the compiler that the lanes agree
    init_barriers<STAGES>(Barriers{base}.full(0), 1, warp);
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
        Consumer{args, base, warp}.run();
    }
}
