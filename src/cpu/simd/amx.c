// Products of bfloat16 or bytes in AMX's tile registers.
//
// There are eight registers, each of 16 rows of 64 bytes. Four hold 32 x 32 sums, and two each of the others one step
// of either operand, which is 16 words deep:
//
//            tmm6  tmm7
//     tmm4   tmm0  tmm1
//     tmm5   tmm2  tmm3
//
// The registers are not renamed, so a load waits for the last product that read its register. Loads and products
// therefore alternate, and the sums are stored between the products of the last step.
#include "cpu/simd/isa.h"
#include "cpu/simd/staged.h"

#if defined(__x86_64__)
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    SIDE = 16, // a register's rows, and its words in a row
    TILE_REGISTERS = 8,
    WIDTH = 2 * SIDE,
    PANEL_ROW = WIDTH * WORD,
    STEP_SIZE = SIDE * PANEL_ROW,
    MOST_FETCHED = 8, // cache lines in a step; more would only queue up in front of its loads
};

// ---- The state of the process and the thread ----

static bool is_granted;

// Linux refuses if some thread's signal stack has no room for the registers. Its consent outlasts a fork.
static void request_permission(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    is_granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

static bool is_permitted(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, request_permission);
    return is_granted;
}

#define EIGHT_TIMES(x) \
    { x, x, x, x, x, x, x, x }

static void configure_tiles(void) {
    static const struct {
        _Alignas(CACHE_LINE) uint8_t palette;
        _Alignas(2 * TILE_REGISTERS) uint16_t row_sizes[2 * TILE_REGISTERS];
        uint8_t rows[2 * TILE_REGISTERS];
    } CONFIGURATION = {1, EIGHT_TIMES(CACHE_LINE), EIGHT_TIMES(SIDE)};
    __asm__ volatile("ldtilecfg %0" : : "m"(CONFIGURATION));
}

// Otherwise every context switch would save 8 KiB more, and the core could not sleep deeply.
static void release_tiles(void) { __asm__ volatile("tilerelease"); }

// ---- Multiplying ----

#define INLINE static inline __attribute__((always_inline))

// Not intrinsics, which in GCC do not say that they touch memory.
#define MOVE(text, data, step) __asm__ volatile(text : : "r"(data), "r"((ptrdiff_t)(step)) : "memory")
#define LOAD(tile, data, step) MOVE("tileloadd (%0,%1), %%tmm" #tile, data, step)
// The operands of a deep product do not fit in the first-level cache. This keeps them from flushing it.
#define STREAM(tile, data, step) MOVE("tileloaddt1 (%0,%1), %%tmm" #tile, data, step)
#define STORE(tile, data, step) MOVE("tilestored %%tmm" #tile ", (%0,%1)", data, step)
#define ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define DOT(name, sums, left, right) __asm__ volatile(name " %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
#define MULTIPLY(operands, ...)              \
    do {                                     \
        if ((operands) == BFLOATS)           \
            DOT("tdpbf16ps", __VA_ARGS__);   \
        else if ((operands) == SIGNED_BYTES) \
            DOT("tdpbssd", __VA_ARGS__);     \
        else                                 \
            DOT("tdpbusd", __VA_ARGS__);     \
    } while (0)

typedef enum { BFLOATS, SIGNED_BYTES, UNSIGNED_BYTES } Operands;

typedef struct {
    const char *next, *end;
    int64_t lines; // for each step
} Prefetch;

INLINE void prefetch_step(Prefetch *prefetch) {
    enum { READ = 0, SECOND_LEVEL = 2 };
    for (int64_t line = 0; line < prefetch->lines && prefetch->next < prefetch->end; line++) {
        __builtin_prefetch(prefetch->next, READ, SECOND_LEVEL);
        prefetch->next += CACHE_LINE;
    }
}

// A tile that is not tall has only the upper 16 rows. The last step is given the `sums` to store.
INLINE void multiply_step(Operands operands, bool is_tall, Rows left, const char *right, const Rows *sums) {
    STREAM(4, left.data, left.step);
    STREAM(6, right, PANEL_ROW);
    MULTIPLY(operands, 0, 4, 6);
    STREAM(7, right + CACHE_LINE, PANEL_ROW);
    MULTIPLY(operands, 1, 4, 7);
    if (is_tall) {
        STREAM(5, left.data + SIDE * left.step, left.step);
        MULTIPLY(operands, 2, 5, 6);
    }
    if (sums)
        STORE(0, sums->data, sums->step);
    if (is_tall)
        MULTIPLY(operands, 3, 5, 7);
    if (sums)
        STORE(1, sums->data + CACHE_LINE, sums->step);
    if (sums && is_tall) {
        STORE(2, sums->data + SIDE * sums->step, sums->step);
        STORE(3, sums->data + SIDE * sums->step + CACHE_LINE, sums->step);
    }
}

INLINE void start_sums(bool is_tall, Rows sums, bool accumulates) {
    if (!accumulates) {
        ZERO(0);
        ZERO(1);
        ZERO(2);
        ZERO(3);
        return;
    }
    LOAD(0, sums.data, sums.step);
    LOAD(1, sums.data + CACHE_LINE, sums.step);
    if (is_tall) {
        LOAD(2, sums.data + SIDE * sums.step, sums.step);
        LOAD(3, sums.data + SIDE * sums.step + CACHE_LINE, sums.step);
    }
}

INLINE void multiply_rows(const StagedGemm *gemm, Operands operands, bool is_tall, int64_t row, Prefetch *prefetch) {
    for (int64_t done = 0; done < gemm->columns; done += WIDTH) {
        const char *right = gemm->weights->panels + (gemm->column + done) * gemm->weights->words * WORD;
        const Rows sums = {gemm->sums.data + row * gemm->sums.step + done * WORD, gemm->sums.step};
        Rows left = {gemm->left.data + row * gemm->left.step, gemm->left.step};
        start_sums(is_tall, sums, gemm->accumulates);
        for (int64_t word = SIDE; word < gemm->words; word += SIDE, left.data += CACHE_LINE, right += STEP_SIZE) {
            multiply_step(operands, is_tall, left, right, NULL);
            prefetch_step(prefetch);
        }
        multiply_step(operands, is_tall, left, right, &sums);
        prefetch_step(prefetch);
    }
}

INLINE void multiply(const StagedGemm *gemm, Operands operands) {
    const int64_t steps = divide_up(gemm->rows, 2 * SIDE) * (gemm->columns / WIDTH) * (gemm->words / SIDE);
    const char *const ahead = gemm->weight_prefetch.data;
    const int64_t size = (int64_t)gemm->weight_prefetch.size;
    Prefetch prefetch = {0};
    if (size)
        prefetch = (Prefetch){ahead, ahead + size, min_i64(MOST_FETCHED, divide_up(size, steps * CACHE_LINE))};
    int64_t row = 0;
    for (; row + SIDE < gemm->rows; row += 2 * SIDE)
        multiply_rows(gemm, operands, true, row, &prefetch);
    if (row < gemm->rows)
        multiply_rows(gemm, operands, false, row, &prefetch);
}

static void multiply_bfloats(const StagedGemm *gemm) { multiply(gemm, BFLOATS); }

static void multiply_bytes(const StagedGemm *gemm) {
    if (gemm->left_is_signed)
        multiply(gemm, SIGNED_BYTES);
    else
        multiply(gemm, UNSIGNED_BYTES);
}

#define TILE_ROUTINES(routine)                                                                                   \
    {                                                                                                            \
        .tile_rows = 2 * SIDE, .panel_width = WIDTH, .step_words = SIDE, .word_ns = 0.07, .multiply = (routine), \
        .is_permitted = is_permitted, .begin = configure_tiles, .end = release_tiles                             \
    }

const StagedRoutines staged_amx_bfloats = TILE_ROUTINES(multiply_bfloats);
const StagedRoutines staged_amx_bytes = TILE_ROUTINES(multiply_bytes);
#endif
