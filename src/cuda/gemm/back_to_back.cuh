// Two or three back-to-back GEMMs, where each takes the rows that the one before has made: a narrow head, a wide layer
// and a narrow tail, as in a residual block or a small MLP. Either end may be missing.
//
// A warp takes BLOCKS of 16 rows through all of them. It holds the head's result in shared memory, makes the wide layer
// TILE_N at a time, and adds each such part's share to the tail's sums at once. So the wide tensor is at most
// written, and never read. The weights, and the operands that come from memory, stream through one pipeline.
//
// From the prelude: the epilogues Head, Wide and Tail, and for each product a term: HeadTerm, OwnTerm and AddendTerm,
// which make the wide layer, and TailTerm. A term has Operand, ROW_BYTES, SLICES for a tile of WIDTH columns, PORT, the
// place of its weights, and Source, which is void if its A is held. A layer's constants may be STAGED, for all its
// columns.
//
// Shared memory: STAGES times a slice of A and one of B | each held A, by slice | any resident weights | staged
// constants | any barriers
#pragma once

#include "gemm/epilogue.cuh"

constexpr int WARPS = TILE_M / 16 / BLOCKS, PARTS = (SHAPE_N + TILE_N - 1) / TILE_N;

template <typename Term> constexpr bool IS_HELD = is_type<typename Term::Source, void>;
template <typename Term> constexpr int WEIGHT_BYTES = Term::WIDTH *Term::ROW_BYTES;

// Offsets in shared memory.
DEVICE u32 a_stage(u32 stage) { return stage * (A_STAGE + B_STAGE); }
DEVICE u32 b_stage(u32 stage) { return a_stage(stage) + A_STAGE; }
template <typename Term> DEVICE u32 held(u32 slice) { return Term::HELD_AT + slice * TILE_M * Term::ROW_BYTES; }

template <typename Term> DEVICE const char *weights_of(const Args &args, u32 part, u32 slice) {
    return (const char *)args.ports[Term::PORT] + (u64)(part * Term::SLICES + slice) * WEIGHT_BYTES<Term>;
}

// Products has start<Term>(sums, part), complete(sums), and publish(), after which what the warp has held may be
// multiplied.
template <typename Products> struct BackToBack {
    template <typename Layer, int COLUMNS> using LayerEpilogue = Epilogue<Layer, BLOCKS, MatrixRows<16>, COLUMNS>;
    const Args &args;
    Products &products;
    const u32 warp_row;

    // Columns beyond a layer's last are never written, and must not be NaN.
    template <typename Term> DEVICE void clear_held() const {
        for (u32 slice = 0; slice < Term::SLICES; slice++)
            for (u32 byte = threadIdx.x % 32 * 16; byte < 16 * BLOCKS * Term::ROW_BYTES; byte += 32 * 16)
                *(Vector<u32, 4> *)(dynamic_shared() + held<Term>(slice) + warp_row * Term::ROW_BYTES + byte) = {};
        __syncwarp();
    }

    // If it `fills` the constants' place, wait_for_copies() and a barrier must follow.
    template <typename Layer, int COLUMNS>
    DEVICE auto epilogue_of(u32 staged_at, Index row, u32 part = 0, bool fills = false) const {
        LayerEpilogue<Layer, COLUMNS> epilogue(args, 0, row, part * COLUMNS);
        if constexpr (Layer::STAGED) {
            constexpr int PART_BYTES = COLUMNS / Layer::WIDTH * sizeof *epilogue.staged;
            epilogue.stage_constants(dynamic_shared() + staged_at + part * PART_BYTES, fills);
        }
        return epilogue;
    }

    DEVICE void prepare() const {
#if HEAD_N
        clear_held<OwnTerm>();
        epilogue_of<Head, HEAD_N>(HEAD_STAGED_AT, 0, 0, warp_row == 0);
#endif
#pragma unroll 1
        for (u32 part = 0; Wide::STAGED && part < PARTS; part++)
            epilogue_of<Wide, TILE_N>(WIDE_STAGED_AT, 0, part, warp_row == 0);
#if TAIL_N
        clear_held<TailTerm>();
        epilogue_of<Tail, TAIL_N>(TAIL_STAGED_AT, 0, 0, warp_row == 0);
#endif
    }

    // Runs an epilogue whose result is operand A of Term.
    template <typename Term, typename Finish>
    DEVICE void hold(Finish &epilogue, const typename Finish::Accumulators &sums) const {
        constexpr int BYTES = Term::ROW_BYTES;
        epilogue.run(sums, [&](u32 row, u32 column) {
            const u32 byte = column * sizeof(typename Term::Operand);
            return dynamic_shared() + held<Term>(byte / BYTES) +
                   swizzle<BYTES>((warp_row + row) * BYTES + byte % BYTES);
        });
        products.publish();
    }

    DEVICE void run_tile(Index tile_row, bool is_last) const {
        typedef LayerEpilogue<Wide, TILE_N> WideEpilogue;
        const Index row = tile_row + warp_row;
        WideEpilogue whole(args, 0, row, 0);
        whole.prefetch_inputs(SHAPE_N);
        whole.load_rows()();
#if HEAD_N
        auto head = epilogue_of<Head, HEAD_N>(HEAD_STAGED_AT, row);
        head.fetch_early_constants();
        head.fetch_early_inputs();
        typename decltype(head)::Accumulators head_sums = {};
        products.template start<HeadTerm>(head_sums, 0);
        products.complete(head_sums);
        hold<OwnTerm>(head, head_sums);
#endif
#if TAIL_N
        auto tail = epilogue_of<Tail, TAIL_N>(TAIL_STAGED_AT, row);
        typename decltype(tail)::Accumulators tail_sums = {};
#endif
#pragma unroll 1
        for (u32 part = 0; part < PARTS; part++) {
            auto wide = epilogue_of<Wide, TILE_N>(WIDE_STAGED_AT, row, part);
            wide.fetch_early_constants();
            wide.template fetch_early_inputs<false>();
            wide.take_rows(whole);
            typename WideEpilogue::Accumulators sums = {};
            products.template start<OwnTerm>(sums, part);
#if HAS_ADDEND
            products.template start<AddendTerm>(sums, part);
#endif
            products.complete(sums);
            if (LATE_TRIGGER && is_last && part == PARTS - 1)
                pdl_trigger();
#if TAIL_N
            hold<TailTerm>(wide, sums);
            products.template start<TailTerm>(tail_sums, part);
#else
            wide.run(sums);
#endif
        }
#if TAIL_N
        tail.fetch_early_constants();
        tail.fetch_early_inputs();
        products.complete(tail_sums);
        tail.run(tail_sums);
#endif
    }
};
