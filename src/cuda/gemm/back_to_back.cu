// Two or three products in a line on Hopper, where each takes the rows that the one before has made: a narrow head, a
// wide layer and a narrow tail, as in a residual block or a small MLP. Either end may be missing.
//
// A warpgroup takes 64 rows through all of them. It holds the head's result in shared memory, makes the wide layer
// TILE_COLUMNS at a time, and adds each such part's share to the tail's sums at once. So the wide tensor is at most
// written, and never read. One thread streams the weights, and the operands that come from memory, through a ring.
//
// From the prelude: the epilogues Head, Wide and Tail, and for each product a term: HeadTerm, OwnTerm and AddendTerm,
// which make the wide layer, and TailTerm. A term has Operand, ROW_BYTES, SLICES for a tile of WIDTH columns, PORT, the
// place of its weights, and Source, which is void if its left operand is held.
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/tma_loads.cuh"

DEFINE_WGMMA(multiply, TILE_COLUMNS)
#if HEAD_COLUMNS && HEAD_COLUMNS != TILE_COLUMNS
DEFINE_WGMMA(multiply, HEAD_COLUMNS)
#endif
#if TAIL_COLUMNS && TAIL_COLUMNS != TILE_COLUMNS && TAIL_COLUMNS != HEAD_COLUMNS
DEFINE_WGMMA(multiply, TAIL_COLUMNS)
#endif

constexpr int WARPS = 4 * WARPGROUPS, TILE_ROWS = 64 * WARPGROUPS, PARTS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;

// Offsets in shared memory.
DEVICE u32 left_slot(u32 slot) { return slot * (LEFT_SLOT_BYTES + RIGHT_SLOT_BYTES); }
DEVICE u32 right_slot(u32 slot) { return left_slot(slot) + LEFT_SLOT_BYTES; }
DEVICE u32 full(u32 slot) { return BARRIERS_AT + 8 * slot; }
DEVICE u32 empty(u32 slot) { return full(STAGES + slot); }

template <typename Term> constexpr bool IS_HELD = is_type<typename Term::Source, void>;

struct Producer {
    const Args &args;
    const TensorMap &first_map, &addend_map;
    const u32 base;
    Ring ring;

    template <typename Term> static constexpr int WEIGHT_BYTES = Term::WIDTH *Term::ROW_BYTES;

    template <typename Term> DEVICE void load_weights(u32 slice, u32 slot) const {
        barrier_arrive_expecting(base + full(slot),
                                 WEIGHT_BYTES<Term> + (IS_HELD<Term> ? 0 : TILE_ROWS * Term::ROW_BYTES));
        bulk_load(base + right_slot(slot), (const char *)args.ports[Term::PORT] + (u64)slice * WEIGHT_BYTES<Term>,
                  WEIGHT_BYTES<Term>, base + full(slot));
    }

    // The weights of the first `early` slices are on their way already.
    template <typename Term> DEVICE void load(const TensorMap &map, int row, u32 part, u32 early = 0) {
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++, ring.advance()) {
            if (slice >= early) {
                barrier_wait(base + empty(ring.slot), ring.parity ^ 1);
                load_weights<Term>(part * Term::SLICES + slice, ring.slot);
            }
            if constexpr (!IS_HELD<Term>)
                load_slice<typename Term::Source>(args, map, 0, row, slice, base + left_slot(ring.slot),
                                                  base + full(ring.slot));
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
#if HEAD_COLUMNS
        prefetch_weights<HeadTerm>(1);
#endif
        prefetch_weights<OwnTerm>(PARTS);
#if HAS_ADDEND
        prefetch_map(addend_map);
        prefetch_weights<AddendTerm>(PARTS);
#endif
#if TAIL_COLUMNS
        prefetch_weights<TailTerm>(PARTS);
#endif
        pdl_wait();
        if (!LATE_TRIGGER)
            pdl_trigger();
        for (Index row = (Index)blockIdx.x * TILE_ROWS; row < ROWS; row += (Index)gridDim.x * TILE_ROWS) {
#if HEAD_COLUMNS
            load<HeadTerm>(first_map, row, 0, early);
            early = 0;
#endif
#pragma unroll 1
            for (u32 part = 0; part < PARTS; part++, early = 0) {
                load<OwnTerm>(first_map, row, part, early);
#if HAS_ADDEND
                load<AddendTerm>(addend_map, row, part);
#endif
#if TAIL_COLUMNS
                load<TailTerm>(first_map, row, part);
#endif
            }
        }
    }
};

struct Consumer {
    const Args &args;
    const u32 base, warp;
    Ring ring;
    u32 unreleased = STAGES; // the slot that the last products read, if there is one

    DEVICE void release() {
        if (unreleased < STAGES && elected())
            barrier_arrive(base + empty(unreleased));
        unreleased = STAGES;
    }

    // Where this warpgroup holds a slice of the term's left operand.
    template <typename Term> DEVICE u32 held(u32 slice) const {
        return Term::HELD_AT + (warp / 4 * Term::SLICES + slice) * 64 * Term::ROW_BYTES;
    }

    // Starts the term's products, and leaves the last of them running.
    template <typename Term, typename Sums> DEVICE void start(Sums &sums) {
        constexpr int BYTES = Term::ROW_BYTES;
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++, ring.advance()) {
            const u32 rows = IS_HELD<Term> ? held<Term>(slice) : left_slot(ring.slot) + warp / 4 * 64 * BYTES;
            const u64 left = tile_descriptor<BYTES>(base + rows),
                      right = tile_descriptor<BYTES>(base + right_slot(ring.slot));
            barrier_wait(base + full(ring.slot), ring.parity);
            wgmma_begin();
            UNROLLED_FOR (int byte = 0; byte < BYTES; byte += 32) {
                multiply<typename Term::Operand>(sums[0], left + byte / 16, right + byte / 16, true);
            }
            wgmma_commit();
            wgmma_wait<1>();
            release();
            unreleased = ring.slot;
        }
    }

    template <typename Sums> DEVICE void complete(Sums &sums) {
        wgmma_wait<0>();
        pin_registers(sums[0]);
        release();
    }

    // Runs an epilogue whose result is the left operand of Term.
    template <typename Term, typename Finish>
    DEVICE void hold(Finish &epilogue, const typename Finish::Sums &sums) const {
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
        typedef Epilogue<Wide, 1, 64, TILE_COLUMNS> WideEpilogue;
        pdl_wait();
        WideEpilogue(args, 0, row, 0).prefetch_inputs(COLUMNS);
#if HEAD_COLUMNS
        Epilogue<Head, 1, 64, HEAD_COLUMNS> head(args, 0, row, 0);
        head.fetch_early_constants();
        head.fetch_early_inputs();
        decltype(head)::Sums head_sums = {};
        start<HeadTerm>(head_sums);
        complete(head_sums);
        hold<OwnTerm>(head, head_sums);
#endif
#if TAIL_COLUMNS
        Epilogue<Tail, 1, 64, TAIL_COLUMNS> tail(args, 0, row, 0);
        decltype(tail)::Sums tail_sums = {};
#endif
#pragma unroll 1
        for (u32 part = 0; part < PARTS; part++) {
            WideEpilogue wide(args, 0, row, part * TILE_COLUMNS);
            wide.fetch_early_constants();
            wide.fetch_early_inputs();
            WideEpilogue::Sums sums = {};
            start<OwnTerm>(sums);
#if HAS_ADDEND
            start<AddendTerm>(sums);
#endif
            complete(sums);
            if (LATE_TRIGGER && is_last && part == PARTS - 1)
                pdl_trigger();
#if TAIL_COLUMNS
            hold<TailTerm>(wide, sums);
            start<TailTerm>(tail_sums);
#else
            wide.run(sums);
#endif
        }
#if TAIL_COLUMNS
        tail.fetch_early_constants();
        tail.fetch_early_inputs();
        complete(tail_sums);
        tail.run(tail_sums);
#endif
    }

    DEVICE void run() {
#if HEAD_COLUMNS
        clear_held<OwnTerm>();
#endif
#if TAIL_COLUMNS
        clear_held<TailTerm>();
#endif
        const Index stride = (Index)gridDim.x * TILE_ROWS;
        for (Index row = (Index)blockIdx.x * TILE_ROWS; row < ROWS; row += stride)
            run_tile(row + warp * 16, row + stride >= ROWS);
    }
};

KERNEL(THREADS, BLOCKS_PER_SM)
gemm(GRID_CONSTANT Args args, GRID_CONSTANT TensorMap first_map, GRID_CONSTANT TensorMap addend_map,
     WeightPrefetch weight_prefetch) {
    const u32 base = shared_address(dynamic_shared());
    const u32 warp = __shfl_sync(~0U, threadIdx.x / 32, 0); // the shuffle tells the compiler that the lanes agree
    init_barriers<STAGES>(base + full(0), 1, warp);
    init_barriers<STAGES>(base + empty(0), WARPS, warp);
    __syncthreads();

    if (warp >= WARPS) {
        if constexpr (TEAM_REGISTERS > 0)
            shrink_registers<PRODUCER_REGISTERS>();
        if (warp == WARPS && elected()) {
            Producer{args, first_map, addend_map, base}.run();
            weight_prefetch.prefetch();
        }
    } else {
        if constexpr (TEAM_REGISTERS > 0)
            grow_registers<TEAM_REGISTERS>();
        Consumer{args, base, warp}.run();
    }
}
