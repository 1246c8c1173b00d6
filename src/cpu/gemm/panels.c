#include "cpu/gemm/panels.h"

#include "cpu/interpreter/elementwise.h"

enum { CHUNK = 256, SIGN_SHIFT = 128 };

static bool is_small_integer(DType dtype) { return dtype == KILN_INT8 || dtype == KILN_UINT8; }

bool arithmetic_for(const Routines *routines, DType left, DType right, Arithmetic *arithmetic) {
    if (dtype_compute(left) == KILN_FLOAT32 && dtype_compute(right) == KILN_FLOAT32) {
        *arithmetic = float_arithmetic(routines);
        return true;
    }
    if (!is_small_integer(left) || !is_small_integer(right))
        return false;
    const QuadRoutines *quads = right == KILN_INT8 ? routines->quads : NULL;
    if (quads)
        *arithmetic =
            (Arithmetic){routines, quads->multiply, WORD, ((left == KILN_INT8) - quads->left_is_signed) * SIGN_SHIFT};
    else
        *arithmetic = (Arithmetic){routines, routines->multiply_pairs, 2};
    return true;
}

void read_floats(const Routines *routines, Rows to, StridedBlock from, DType dtype, int64_t rows, int64_t columns) {
    const int size = dtype_size(dtype);
    const bool is_float32 = dtype == KILN_FLOAT32;
    const StridedBlock target = {to.data, to.step, sizeof(float)};
    const BlockRoutine convert =
        is_float32 ? routines->block[ROUTINE_COPY] : routine_for_cast(routines, KILN_FLOAT32, dtype);
    if (from.column_step == size || !from.column_step) {
        const bool is_one_run = from.column_step && from.row_step == columns * size && to.step == columns * WORD;
        convert((StridedBlock[]){target, from}, is_one_run ? 1 : rows, is_one_run ? rows * columns : columns);
        return;
    }
    if (from.row_step != size) {
        for (int64_t column = 0; column < columns; column++) {
            StridedBlock one[] = {{to.data + column * WORD, to.step, sizeof(float)},
                                  {from.data + column * from.column_step, from.row_step, size}};
            convert(one, rows, 1);
        }
        return;
    }
    if (is_float32) {
        routines->block[ROUTINE_TRANSPOSE]((StridedBlock[]){target, from}, rows, columns);
        return;
    }
    enum { STRIP = 16 };
    float strip[STRIP][CHUNK];
    const StridedBlock converted = {(char *)strip, sizeof strip[0], sizeof(float)};
    for (int64_t column = 0; column < columns; column += STRIP) {
        for (int64_t row = 0; row < rows; row += CHUNK) {
            const int64_t height = min_i64(CHUNK, rows - row);
            const int64_t width = min_i64(STRIP, columns - column);
            convert((StridedBlock[]){converted,
                                     {from.data + column * from.column_step + row * size, from.column_step, size}},
                    width, height);
            read_floats(routines, rows_at(to, row, column), transposed(converted), KILN_FLOAT32, height, width);
        }
    }
}

static inline int16_t integer_at(const char *address, DType dtype) {
    return dtype == KILN_INT8 ? (int16_t) * (const int8_t *)address : (int16_t) * (const uint8_t *)address;
}

// Adding 128 to a byte, or taking it away, flips its top bit.
static void flip_bytes(char *to, const char *from, int64_t count, uint8_t flip) {
    typedef uint8_t Chunk __attribute__((vector_size(16)));
    int64_t at = 0;
    for (Chunk chunk; at + (int64_t)sizeof chunk <= count; at += sizeof chunk) {
        memcpy(&chunk, from + at, sizeof chunk);
        chunk ^= flip;
        memcpy(to + at, &chunk, sizeof chunk);
    }
    for (; at < count; at++)
        to[at] = (char)(from[at] ^ flip);
}

void read_left(const Arithmetic *arithmetic, Rows to, StridedBlock from, DType dtype, int64_t rows, int64_t depth) {
    if (arithmetic->per_word == 1) {
        read_floats(arithmetic->routines, to, from, dtype, rows, depth);
        return;
    }
    const uint8_t zero = left_zero(arithmetic);
    for (int64_t row = 0; row < rows; row++, to.data += to.step, from.data += from.row_step) {
        if (depth % arithmetic->per_word)
            memset(to.data + depth / arithmetic->per_word * WORD, zero, WORD);
        if (arithmetic->per_word == WORD && from.column_step == 1) {
            flip_bytes(to.data, from.data, depth, zero);
        } else if (arithmetic->per_word == WORD) {
            for (int64_t i = 0; i < depth; i++)
                to.data[i] = (char)(from.data[i * from.column_step] ^ zero);
        } else {
            for (int64_t i = 0; i < depth; i++)
                ((int16_t *)to.data)[i] = integer_at(from.data + i * from.column_step, dtype);
        }
    }
}

void pack_panel(const Arithmetic *arithmetic, Rows panel, StridedBlock from, DType dtype, int64_t columns,
                int64_t depth) {
    const int per_word = arithmetic->per_word;
    if (!from.data || columns * WORD < panel.step || depth % per_word)
        memset(panel.data, 0, (size_t)(divide_up(depth, per_word) * panel.step));
    if (!from.data)
        return;
    if (per_word == 1) {
        read_floats(arithmetic->routines, panel, transposed(from), dtype, depth, columns);
        return;
    }
    for (int64_t first = 0; first < depth; first += per_word, panel.data += panel.step) {
        const int64_t count = min_i64(per_word, depth - first);
        for (int64_t column = 0; column < columns; column++) {
            const char *source = from.data + column * from.row_step + first * from.column_step;
            char *word = panel.data + column * WORD;
            for (int64_t i = 0; i < count; i++, source += from.column_step) {
                if (per_word == WORD)
                    word[i] = *source;
                else
                    ((int16_t *)word)[i] = integer_at(source, dtype);
            }
        }
    }
}

void pack_correction(const Arithmetic *arithmetic, Rows panel, int64_t words) {
    // The product of the panel with a row of shifted zeros is what every sum has too much.
    char zeros[CHUNK * WORD];
    memset(zeros, left_zero(arithmetic), sizeof zeros);
    const Rows sums = rows_at(panel, words, 0);
    const int64_t width = panel.step / WORD;
    memset(sums.data, 0, (size_t)panel.step);
    for (int64_t word = 0; word < words; word += CHUNK) {
        PanelGemm gemm = plain_panel_gemm((Rows){zeros}, rows_at(panel, word, 0), 1, width,
                                          min_i64(CHUNK, words - word), (Finish){sums, .out = sums});
        arithmetic->multiply(&gemm);
    }
    for (int64_t column = 0; column < width; column++)
        ((uint32_t *)sums.data)[column] *= UINT32_MAX;
}

void pack_floats(const Routines *routines, void *packed, StridedBlock from, DType dtype, int64_t columns,
                 int64_t depth) {
    const Arithmetic arithmetic = float_arithmetic(routines);
    for (int64_t column = 0; column < columns; column += routines->panel_width) {
        pack_panel(&arithmetic, panel_at(routines, packed, depth, columns, column), from, dtype,
                   min_i64(routines->panel_width, columns - column), depth);
        from.data += routines->panel_width * from.row_step;
    }
}

void pack_words(const Routines *routines, const StagedRoutines *staged, const StagedWeights *to, Rows from,
                int64_t columns, int64_t size) {
    const int64_t width = staged->panel_width, whole = size / WORD;
    for (int64_t column = 0; column < columns; column += width) {
        const int64_t count = min_i64(width, columns - column), filled = count < width ? 0 : whole;
        const Rows panel = {to->panels + column * to->words * WORD, width * WORD};
        memset(rows_at(panel, filled, 0).data, 0, (size_t)((to->words - filled) * panel.step));
        const StridedBlock blocks[] = {{panel.data, panel.step, WORD},
                                       {rows_at(from, column, 0).data, WORD, from.step}};
        routines->block[ROUTINE_TRANSPOSE](blocks, whole, count);
        for (int64_t i = 0; size % WORD && i < count; i++)
            memcpy(rows_at(panel, whole, i).data, rows_at(from, column + i, whole).data, (size_t)(size % WORD));
    }
}

PanelGemm plain_panel_gemm(Rows left, Rows right, int64_t rows, int64_t columns, int64_t depth, Finish finish) {
    static const ptrdiff_t WHOLE_ROW[] = {0};
    return (PanelGemm){.left = left,
                       .segments = WHOLE_ROW,
                       .n_segments = 1,
                       .length = depth,
                       .right = right,
                       .rows = rows,
                       .columns = columns,
                       .finish = finish};
}

// Does the whole panels of a product of one row, and returns the column after them.
static int64_t multiply_one_row(const Routines *routines, const FloatGemm *gemm, int64_t first, int64_t end) {
    const int width = routines->panel_width;
    PanelGemm panels = plain_panel_gemm(gemm->left, panel_at(routines, gemm->packed, gemm->depth, gemm->columns, first),
                                        (end - first) / width, width, gemm->depth, gemm->finish);
    finish_move(&panels.finish, 0, first);
    panels.finish.initial.step = panels.finish.addend.step = panels.finish.out.step = width * WORD;
    routines->multiply_row(&panels);
    return first + panels.rows * width;
}

void multiply_packed(const Routines *routines, const FloatGemm *gemm, int64_t first, int64_t end) {
    if (gemm->rows == 1)
        first = multiply_one_row(routines, gemm, first, end);
    PanelGemm panel = plain_panel_gemm(gemm->left, (Rows){0}, gemm->rows, 0, gemm->depth, gemm->finish);
    finish_move(&panel.finish, 0, first);
    for (int64_t column = first; column < end; column += routines->panel_width) {
        panel.right = panel_at(routines, gemm->packed, gemm->depth, gemm->columns, column);
        panel.columns = min_i64(routines->panel_width, end - column);
        const size_t size = (size_t)(gemm->depth * panel.right.step);
        panel.weight_prefetch =
            (Bytes){panel.right.data + size, gemm->rows > WIDE_TILE_ROWS && column + panel.columns < end ? size : 0};
        routines->multiply_floats(&panel);
        finish_move(&panel.finish, 0, routines->panel_width);
    }
}
