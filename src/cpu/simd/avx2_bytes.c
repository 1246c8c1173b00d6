// Exact byte products for AVX2 without VNNI, which sum in 16 bits wherever that is proved to be enough.
//
// pmaddubsw and an add do 32 products, twice as many as any pair of instructions with sums of 32 bits. But the first
// saturates and the second wraps. So:
//
// - Each row of operand A loses its mean, and is the signed operand. The weights, plus 128, are the unsigned one.
// - A word of A with a pair large enough to saturate is an outlier. It becomes zero, and is multiplied apart.
// - The depth is cut into runs, after each of which the sums are widened. They start from minus what the weights' 128
//   adds, so wrapping does no harm if the true sum of the run fits in 16 bits. By the Cauchy-Schwarz inequality it does
//   if the product of the two operands' norms fits. The weights' norms are found when they are packed.
#include "cpu/simd/isa.h"
#include "cpu/simd/staged.h"

#if defined(__x86_64__)
BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/simd/avx2.h"
#include "cpu/simd/math.h"

enum {
    TILE_ROWS = 6,
    VECTORS = 2,
    WIDTH = VECTORS * LANES,
    PANEL_ROW = WIDTH * WORD,
    SIGN = 128,
    // Of the sum of a pair's magnitudes. A byte that saturated as it was centred is beyond this too.
    LARGEST_PAIR = 126,
    // Two such pairs fit in 16 bits with any weights, so no run is shorter than this many words.
    STEP_WORDS = 2,
    // The runs of a span are nodes of a binary tree, numbered from 1, whose leaves are its steps.
    SPAN_STEPS = 16,
    SPAN_WORDS = SPAN_STEPS * STEP_WORDS,
    NODES = 2 * SPAN_STEPS,
};

// ---- The weights ----

// The notes are the sum of each column, and then these for each span: by node, the largest sum of squares of operand
// A that a lane of 16 bits may meet in that run.
typedef uint16_t Limits[SPAN_STEPS];

static int64_t notes_size(int64_t words, int64_t columns) {
    return columns * WORD + divide_up(words, SPAN_WORDS) * (int64_t)sizeof(Limits);
}

static Limits *limits_of(const StagedWeights *weights) { return (Limits *)(weights->notes + weights->columns * WORD); }

INLINE __m256i load_integers(const void *from) { return (__m256i)load(from); }
INLINE __m256i flipped(__m256i bytes) { return bytes ^ _mm256_set1_epi8(-SIGN); }
INLINE __m256i even_bytes(__m256i x) { return _mm256_srai_epi16(_mm256_slli_epi16(x, CHAR_BIT), CHAR_BIT); }
INLINE __m256i odd_bytes(__m256i x) { return _mm256_srai_epi16(x, CHAR_BIT); }
INLINE __m256i add_signed_pairs(__m256i bytes) { return _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes); }
INLINE Words add_halves(__m256i shorts) { return (Words)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

// Recodes one span of one vector of columns, adds to their totals, and raises each node's largest sum of squares.
static void annotate_vector(char *bytes, int64_t words, char *totals, Words largest[SPAN_STEPS]) {
    Words squares[NODES][2] = {0}, total = (Words)load(totals);
    for (int64_t word = 0; word < words; word++, bytes += PANEL_ROW) {
        const __m256i own = load_integers(bytes), even = even_bytes(own), odd = odd_bytes(own);
        const Words pairs = (Words)_mm256_add_epi16(_mm256_mullo_epi16(even, even), _mm256_mullo_epi16(odd, odd));
        squares[SPAN_STEPS + word / STEP_WORDS][0] += pairs & UINT16_MAX;
        squares[SPAN_STEPS + word / STEP_WORDS][1] += pairs / (UINT16_MAX + 1);
        total += add_halves(add_signed_pairs(own));
        store(bytes, (Floats)flipped(own));
    }
    store(totals, (Floats)total);
    for (int node = SPAN_STEPS - 1; node > 0; node--) {
        for (int half = 0; half < 2; half++) {
            squares[node][half] = squares[2 * node][half] + squares[2 * node + 1][half];
            largest[node] = (Words)_mm256_max_epu32((__m256i)largest[node], (__m256i)squares[node][half]);
        }
    }
}

static void annotate(const StagedWeights *weights) {
    memset(weights->notes, 0, (size_t)notes_size(weights->words, weights->columns));
    for (int64_t first = 0; first < weights->words; first += SPAN_WORDS) {
        Words largest[SPAN_STEPS] = {0};
        for (int64_t column = 0; column < weights->columns; column += LANES)
            annotate_vector(weights->panels + (column / WIDTH * weights->words + first) * PANEL_ROW +
                                column % WIDTH * WORD,
                            min_i64(SPAN_WORDS, weights->words - first), weights->notes + column * WORD, largest);
        for (int node = 1; node < SPAN_STEPS; node++) {
            int64_t most = 1;
            for (int lane = 0; lane < LANES; lane++)
                most = max_i64(most, largest[node][lane]);
            // Operand A's squares saturate, and must then be beyond the limit.
            limits_of(weights)[first / SPAN_WORDS][node] =
                (uint16_t)min_i64(UINT16_MAX - 1, INT16_MAX * INT16_MAX / most);
        }
    }
}

// ---- Operand A ----

typedef struct {
    uint32_t starts[TILE_ROWS]; // of both sums in each lane
    int32_t steps, unused;
} Run;

typedef struct {
    int16_t even[2], odd[2]; // its bytes, less the row's centre
    int32_t word, row;
} Outlier;

// A tile is this, then a vector of its rows' words for each word of depth, then the runs, then the outliers.
typedef struct {
    _Alignas(CACHE_LINE) int32_t centres[TILE_ROWS];
    int64_t n_outliers;
} Analysis;

static int64_t analysis_size(int64_t words) {
    return round_up((int64_t)sizeof(Analysis) + words * VECTOR_BYTES + words / STEP_WORDS * (int64_t)sizeof(Run) +
                        words * TILE_ROWS * (int64_t)sizeof(Outlier),
                    CACHE_LINE);
}

INLINE char *words_of(const Analysis *analysis) { return (char *)(analysis + 1); }
INLINE Run *runs_of(const Analysis *analysis, int64_t words) {
    return (Run *)(words_of(analysis) + words * VECTOR_BYTES);
}
INLINE Outlier *outliers_of(const Analysis *analysis, int64_t words) {
    return (Outlier *)(runs_of(analysis, words) + words / STEP_WORDS);
}

// Any value would give the right result. `to_unsigned` flips signed bytes.
static int32_t centre_of(const char *row, int64_t words, __m256i to_unsigned) {
    const int64_t size = max_i64(1, words / LANES) * VECTOR_BYTES;
    Longs sums = {0};
    for (int64_t at = 0; at < size; at += VECTOR_BYTES)
        sums += (Longs)_mm256_sad_epu8(load_integers(row + at) ^ to_unsigned, _mm256_setzero_si256());
    return (int32_t)((sums[0] + sums[1] + sums[2] + sums[3] + size / 2) / size);
}

static void add_outliers(Analysis *analysis, int64_t words, Rows from, int64_t word, unsigned rows, bool is_signed) {
    for (; rows; rows &= rows - 1) {
        const int row = __builtin_ctz(rows);
        const char *bytes = rows_at(from, row, word).data;
        Outlier *outlier = &outliers_of(analysis, words)[analysis->n_outliers++];
        *outlier = (Outlier){.word = (int32_t)word, .row = row};
        for (int i = 0; i < WORD; i++)
            (i % 2 ? outlier->odd : outlier->even)[i / 2] =
                (int16_t)((is_signed ? (int8_t)bytes[i] : (uint8_t)bytes[i]) - analysis->centres[row]);
    }
}

// For each node of a span, and each lane of 16 bits of each row.
typedef struct {
    __m256i squares[NODES]; // these saturate
    __m256i sums[NODES];
} Tree;

// Adds the longest runs that cover the first `steps` steps of a span.
static Run *add_runs(Run *run, Tree *tree, const Limits limits, int64_t steps) {
    for (int node = SPAN_STEPS - 1; node > 0; node--) {
        tree->squares[node] = _mm256_adds_epu16(tree->squares[2 * node], tree->squares[2 * node + 1]);
        tree->sums[node] = _mm256_add_epi16(tree->sums[2 * node], tree->sums[2 * node + 1]);
    }
    for (unsigned step = 0; step < steps; run++) {
        unsigned length = step ? step & -step : SPAN_STEPS, node = (SPAN_STEPS + step) >> __builtin_ctz(length);
        for (; length > 1; length /= 2, node *= 2) {
            const __m256i excess = _mm256_subs_epu16(tree->squares[node], _mm256_set1_epi16((int16_t)limits[node]));
            if (_mm256_testz_si256(excess, excess))
                break;
        }
        store(run, (Floats)_mm256_mullo_epi16(tree->sums[node], _mm256_set1_epi16(-SIGN)));
        run->steps = (int32_t)min_i64(length, steps - step);
        step += length;
    }
    return run;
}

// Eight words of each of eight rows become each word of all of them.
INLINE void transpose_words(__m256i x[LANES]) {
    enum { HALF = LANES / 2, LOW_LANES = 0x20, HIGH_LANES = 0x31 };
    __m256i quads[LANES];
    UNROLLED_FOR (int i = 0; i < LANES; i += HALF) {
        const __m256i low[] = {_mm256_unpacklo_epi32(x[i], x[i + 1]), _mm256_unpacklo_epi32(x[i + 2], x[i + 3])};
        const __m256i high[] = {_mm256_unpackhi_epi32(x[i], x[i + 1]), _mm256_unpackhi_epi32(x[i + 2], x[i + 3])};
        quads[i] = _mm256_unpacklo_epi64(low[0], low[1]);
        quads[i + 1] = _mm256_unpackhi_epi64(low[0], low[1]);
        quads[i + 2] = _mm256_unpacklo_epi64(high[0], high[1]);
        quads[i + 3] = _mm256_unpackhi_epi64(high[0], high[1]);
    }
    UNROLLED_FOR (int i = 0; i < HALF; i++) {
        x[i] = _mm256_permute2x128_si256(quads[i], quads[i + HALF], LOW_LANES);
        x[i + HALF] = _mm256_permute2x128_si256(quads[i], quads[i + HALF], HIGH_LANES);
    }
}

// Writes each word of the rows, less their centres and saturated, up to a multiple of eight words.
INLINE void centre_words(__m256i *to, const Analysis *analysis, Rows from, int64_t rows, int64_t words,
                         bool is_signed) {
    const __m256i to_signed = _mm256_set1_epi8(is_signed ? 0 : -SIGN);
    __m256i centres[TILE_ROWS];
    UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++)
        centres[row] = _mm256_set1_epi8((char)analysis->centres[row]) ^ to_signed;
    for (int64_t word = 0; word < words; word += LANES) {
        __m256i x[LANES] = {0};
        UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
            if (row < rows)
                x[row] = _mm256_subs_epi8(load_integers(from.data + row * from.step + word * WORD) ^ to_signed,
                                          centres[row]);
        }
        transpose_words(x);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            to[word + i] = x[i];
    }
}

static void analyze(const StagedWeights *weights, void *to, Rows from, int64_t rows, bool is_signed) {
    const int64_t words = weights->words;
    Analysis *analysis = to;
    *analysis = (Analysis){0};
    for (int64_t row = 0; row < rows; row++)
        analysis->centres[row] =
            centre_of(rows_at(from, row, 0).data, words, _mm256_set1_epi8(is_signed ? -SIGN : 0)) - is_signed * SIGN;
    Run *run = runs_of(analysis, words);
    for (int64_t first = 0; first < words; first += SPAN_WORDS) {
        const int64_t steps = min_i64(SPAN_WORDS, words - first) / STEP_WORDS;
        __m256i centred[SPAN_WORDS];
        centre_words(centred, analysis, rows_at(from, 0, first), rows, steps * STEP_WORDS, is_signed);
        Tree tree;
        for (int64_t step = 0; step < SPAN_STEPS; step++) {
            __m256i squares = {0}, sums = {0};
            UNROLLED_FOR (int i = 0; i < STEP_WORDS; i++) {
                if (step >= steps)
                    break;
                const int64_t word = first + step * STEP_WORDS + i;
                __m256i x = centred[step * STEP_WORDS + i], sizes = _mm256_abs_epi8(x);
                const __m256i beyond = _mm256_cmpgt_epi16(_mm256_maddubs_epi16(sizes, _mm256_set1_epi8(1)),
                                                          _mm256_set1_epi16(LARGEST_PAIR));
                if (__builtin_expect(_mm256_movemask_epi8(beyond), 0)) {
                    const Mask is_outlier = (Ints)beyond != 0;
                    add_outliers(analysis, words, from, word, mask_bits(is_outlier), is_signed);
                    x &= ~(__m256i)is_outlier;
                    sizes &= ~(__m256i)is_outlier;
                }
                store(words_of(analysis) + word * VECTOR_BYTES, (Floats)x);
                squares = _mm256_add_epi16(squares, _mm256_maddubs_epi16(sizes, sizes));
                sums = _mm256_add_epi16(sums, add_signed_pairs(x));
            }
            tree.squares[SPAN_STEPS + step] = squares;
            tree.sums[SPAN_STEPS + step] = sums;
        }
        run = add_runs(run, &tree, limits_of(weights)[first / SPAN_WORDS], steps);
    }
}

// ---- Multiplying ----

INLINE __m256i splat_word(const void *from) {
    float word;
    memcpy(&word, from, sizeof word);
    return (__m256i)splat(word);
}

INLINE void add_to(char *sums, Words x) { store(sums, (Floats)((Words)load(sums) + x)); }

// Not intrinsics, which GCC reorders until the sums spill: they and the operands take all sixteen registers.
INLINE void add_products(__m256i sums[VECTORS], const __m256i columns[VECTORS], const char *word) {
    __m256i left, products;
    __asm__ volatile("vbroadcastss %6, %2\n\t"
                     "vpmaddubsw %2, %4, %3\n\t"
                     "vpmaddubsw %2, %5, %2\n\t"
                     "vpaddw %3, %0, %0\n\t"
                     "vpaddw %2, %1, %1"
                     : "+x"(sums[0]), "+x"(sums[1]), "=&x"(left), "=&x"(products)
                     : "x"(columns[0]), "x"(columns[1]), "m"(*(const float *)word));
}

typedef struct {
    const char *next;
    ptrdiff_t step; // for each step of depth
} Ahead;

INLINE void multiply_tile(const Analysis *analysis, const char *panel, const char *totals, int64_t words, Rows out,
                          Ahead *prefetch, int rows) {
    enum { READ = 0, SECOND_LEVEL = 2 };
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        UNROLLED_FOR (int i = 0; i < VECTORS; i++)
            store(out.data + row * out.step + i * VECTOR_BYTES,
                  (Floats)((Words)load(totals + i * VECTOR_BYTES) * (uint32_t)analysis->centres[row]));
    }
    const char *left = words_of(analysis), *const end = left + words * VECTOR_BYTES;
    Ahead ahead = *prefetch;
    for (const Run *run = runs_of(analysis, words); left < end; run++) {
        __m256i sums[TILE_ROWS][VECTORS];
        UNROLLED_FOR (int row = 0; row < rows; row++)
            sums[row][0] = sums[row][1] = splat_word(&run->starts[row]);
        const char *const run_end = left + run->steps * STEP_WORDS * VECTOR_BYTES;
        do {
            __builtin_prefetch(ahead.next += ahead.step, READ, SECOND_LEVEL);
            UNROLLED_FOR (int word = 0; word < STEP_WORDS; word++, left += VECTOR_BYTES, panel += PANEL_ROW) {
                const __m256i columns[] = {load_integers(panel), load_integers(panel + VECTOR_BYTES)};
                UNROLLED_FOR (int row = 0; row < rows; row++)
                    add_products(sums[row], columns, left + row * WORD);
            }
        } while (left < run_end);
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            UNROLLED_FOR (int i = 0; i < VECTORS; i++)
                add_to(out.data + row * out.step + i * VECTOR_BYTES, add_halves(sums[row][i]));
        }
    }
    prefetch->next = ahead.next;
}

static void multiply_outliers(const Analysis *analysis, const char *panel, int64_t words, Rows out) {
    const Outlier *outlier = outliers_of(analysis, words);
    for (const Outlier *end = outlier + analysis->n_outliers; outlier < end; outlier++) {
        UNROLLED_FOR (int i = 0; i < VECTORS; i++) {
            const __m256i own = flipped(load_integers(panel + (ptrdiff_t)outlier->word * PANEL_ROW + i * VECTOR_BYTES));
            add_to(out.data + outlier->row * out.step + i * VECTOR_BYTES,
                   (Words)_mm256_madd_epi16(even_bytes(own), splat_word(outlier->even)) +
                       (Words)_mm256_madd_epi16(odd_bytes(own), splat_word(outlier->odd)));
        }
    }
}

INLINE void multiply_panels(const StagedGemm *gemm, const Analysis *analysis, Rows sums, Ahead *ahead, int rows) {
    const StagedWeights *weights = gemm->weights;
    for (int64_t done = 0; done < gemm->columns; done += WIDTH) {
        const int64_t column = gemm->column + done;
        const char *panel = weights->panels + column * weights->words * WORD;
        const Rows out = {sums.data + done * WORD, sums.step};
        multiply_tile(analysis, panel, weights->notes + column * WORD, weights->words, out, ahead, rows);
        multiply_outliers(analysis, panel, weights->words, out);
    }
}

static void multiply(const StagedGemm *gemm) {
    const int64_t steps = divide_up(gemm->rows, TILE_ROWS) * gemm->columns / WIDTH * gemm->weights->words / STEP_WORDS;
    Ahead ahead = {gemm->weight_prefetch.data,
                   min_i64(CACHE_LINE, divide_up((int64_t)gemm->weight_prefetch.size, steps))};
    for (int64_t row = 0; row < gemm->rows; row += TILE_ROWS) {
        const Analysis *analysis = (const Analysis *)rows_at(gemm->left, row / TILE_ROWS, 0).data;
        const Rows sums = rows_at(gemm->sums, row, 0);
        UNROLLED_FOR (int rows = 1; rows <= TILE_ROWS; rows++) {
            if (rows == min_i64(TILE_ROWS, gemm->rows - row))
                multiply_panels(gemm, analysis, sums, &ahead, rows);
        }
    }
}

const StagedRoutines staged_avx2_bytes = {
    .tile_rows = TILE_ROWS,
    .panel_width = WIDTH,
    .step_words = STEP_WORDS,
    .word_ns = 0.4,
    .multiply = multiply,
    .notes_size = notes_size,
    .annotate = annotate,
    .analysis_size = analysis_size,
    .analyze = analyze,
};

END_TARGET
#endif
