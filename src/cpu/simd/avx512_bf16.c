// Products of bfloat16 for AVX-512 with BF16.
#include "cpu/simd/isa.h"
#include "cpu/simd/staged.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")

#include "cpu/simd/avx512.h"
#include "cpu/simd/microkernel.h"

INLINE Floats add_bfloat_pairs(Floats left, Floats right, Floats sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
}

PANEL_ROUTINE(multiply_bfloat_pairs, add_bfloat_pairs)

static void multiply_bfloats(const StagedGemm *gemm) {
    static const ptrdiff_t WHOLE_ROW[] = {0};
    const size_t fetched = gemm->weight_prefetch.size / (size_t)(gemm->columns / PANEL_WIDTH);
    for (int64_t done = 0; done < gemm->columns; done += PANEL_WIDTH) {
        const Rows sums = rows_at(gemm->sums, 0, done);
        const char *ahead = fetched ? (const char *)gemm->weight_prefetch.data + done / PANEL_WIDTH * fetched : NULL;
        multiply_bfloat_pairs(&(PanelGemm){
            .left = gemm->left,
            .segments = WHOLE_ROW,
            .n_segments = 1,
            .length = gemm->words,
            .right = {gemm->weights->panels + (gemm->column + done) * gemm->weights->words * WORD, PANEL_WIDTH * WORD},
            .rows = gemm->rows,
            .columns = PANEL_WIDTH,
            .weight_prefetch = {ahead, fetched},
            .finish = {gemm->accumulates ? sums : (Rows){0}, .out = sums},
        });
    }
}

const StagedRoutines staged_avx512_bfloats = {.tile_rows = WHOLE_TILES_ROWS,
                                              .panel_width = PANEL_WIDTH,
                                              .step_words = 1,
                                              .word_ns = 1,
                                              .multiply = multiply_bfloats};

END_TARGET
#endif
