// The back-to-back GEMMs of gemm/back_to_back.cuh with mma.sync and cp.async: sm_80 and later. A block has one tile.
//
// A step is one slice of one term, and commits one group of cp.async, even an empty one. All THREADS wait for their own
// copies of the oldest step, and then meet at one __syncthreads. That shows them its stage and what each has held, and
// frees the stage before it.
#include "prelude.cuh"

#include "gemm/back_to_back.cuh"
#include "gemm/mma_steps.cuh"
#include "gemm/weight_prefetch.cuh"

template <typename Term> using StepOf = StepShape<typename Term::Operand, Term::ROW_BYTES, 1>;

struct Products {
    const Args &args;
    const Index row;
    u32 stage = 0, free_stage = 0;
    // The step to copy next: its place among those of the head and one part, and that part.
    u32 ahead = 0, part_ahead = 0;

    // Copies the step if `slice` is one of the term's, and moves that on to the next term.
    template <typename Term> DEVICE void copy_if_in(u32 &slice) const {
        if (slice < Term::SLICES) {
            WeightLoader<StepOf<Term>, Term::WIDTH>().begin(weights_of<Term>(args, part_ahead, slice), 0, 1,
                                                            b_stage(free_stage));
            if constexpr (!IS_HELD<Term>) {
                Loader<StepOf<Term>, typename Term::Source, TILE_M, Wide::WHOLE_ROWS> loader;
                loader.begin(args, 0, row, SHAPE_M, slice, a_stage(free_stage));
            }
        }
        slice -= Term::SLICES;
    }

    template <bool IS_IN_HEAD> DEVICE void copy_step() {
        u32 slice = ahead, head_steps = 0;
        if (part_ahead < PARTS) {
#if HEAD_N
            if (IS_IN_HEAD)
                copy_if_in<HeadTerm>(slice);
            else
                slice -= HeadTerm::SLICES;
            head_steps = HeadTerm::SLICES;
#endif
            copy_if_in<OwnTerm>(slice);
#if HAS_ADDEND
            copy_if_in<AddendTerm>(slice);
#endif
#if TAIL_N
            copy_if_in<TailTerm>(slice);
#endif
            const bool ends_part = slice + 1 == 0;
            part_ahead += ends_part;
            ahead = ends_part ? head_steps : ahead + 1;
        }
        commit_copies();
        free_stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
    }

    template <typename Term, typename Accumulators> DEVICE void start(Accumulators &sums, u32) {
        typedef StepOf<Term> Step;
#pragma unroll 1
        for (u32 slice = 0; slice < Term::SLICES; slice++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            copy_step<is_type<Term, FirstTerm>>();
            UNROLLED_FOR (int i = 0; i < Step::UNITS; i++) {
                Unit<Step, BLOCKS, Term::WIDTH> unit;
                unit.template read<SharedLayout<Step, TILE_M>, SharedLayout<Step, Term::WIDTH>>(
                    IS_HELD<Term> ? held<Term>(slice) : a_stage(stage), b_stage(stage), threadIdx.x / 32 * 16 * BLOCKS,
                    0, 0, i);
                unit.template multiply<true>(sums);
            }
        }
    }

    template <typename Accumulators> DEVICE void complete(Accumulators &) const {}
    DEVICE void publish() const {}
};

KERNEL(THREADS, BLOCKS_PER_SM) gemm(GRID_CONSTANT Args args, WeightPrefetch weight_prefetch) {
    Products products = {args, (Index)blockIdx.x * TILE_M};
    const BackToBack<Products> chain = {args, products, threadIdx.x / 32 * 16 * BLOCKS};
    pdl_wait();
    if (!LATE_TRIGGER)
        pdl_trigger();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++)
        products.copy_step<true>();
    chain.prepare();
    prefetch_by_lines(weight_prefetch);
    chain.run_tile(products.row, true);
}
