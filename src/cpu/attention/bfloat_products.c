#include "cpu/attention/bfloat_products.h"

#include "cpu/gemm/panels.h"

enum { BFLOAT = 2, PER_WORD = WORD / BFLOAT };

const StagedRoutines *bfloat_products_for(const Routines *routines, const Node *attention) {
    const Shape *keys = &attention->in[KEYS]->shape;
    if (attention->in[VALUES]->dtype != KILN_BFLOAT16 || dim_lower_bound(keys->dims[keys->rank - 1]) < 1)
        return NULL;
    return staged_routines_for(routines, attention->in[QUERIES]->dtype, attention->in[KEYS]->dtype);
}

Dim bfloat_products_size(const StagedRoutines *staged, const Node *attention, BlockLimits limits) {
    const int last = attention->shape.rank - 1;
    const Dim lines = dim_div_up(attention->in[KEYS]->shape.dims[last], dim_of(CACHE_LINE / BFLOAT));
    const Dim panels = dim_div_up(attention->shape.dims[last], dim_of(staged->panel_width));
    const Dim queries_and_keys = dim_times(dim_plus(lines, 1), (limits.queries + limits.keys) * CACHE_LINE);
    return dim_plus(dim_add(queries_and_keys, dim_times(panels, staged->panel_width * limits.keys * BFLOAT)),
                    staged->tile_rows * staged_row_step(limits.keys * BFLOAT));
}

BfloatProducts bfloat_products_at(char *memory, const Routines *routines, const StagedRoutines *staged,
                                  const AttentionRun *attention, BlockLimits limits) {
    BfloatProducts products = {routines, staged, attention->depth, attention->width};
    products.queries = (Rows){memory, staged_row_step(attention->depth * BFLOAT)};
    products.weights = (Rows){rows_at(products.queries, limits.queries, 0).data, staged_row_step(limits.keys * BFLOAT)};
    products.keys.panels = rows_at(products.weights, staged->tile_rows, 0).data;
    products.values.panels = products.keys.panels + limits.keys * round_up(attention->depth * BFLOAT, CACHE_LINE);
    return products;
}

// Rounds rows of float32, and pads them with zeros to whole cache lines.
static void stage_floats(const Routines *routines, Rows to, Rows from, int64_t rows, int64_t columns) {
    const int64_t size = columns * BFLOAT;
    for (int64_t row = 0; size % CACHE_LINE && row < rows; row++)
        memset(rows_at(to, row, 0).data + size / CACHE_LINE * CACHE_LINE, 0, CACHE_LINE);
    routines->block[ROUTINE_TO_BFLOAT16]((StridedBlock[]){{to.data, to.step, BFLOAT}, {from.data, from.step, WORD}},
                                         rows, columns);
}

void bfloat_products_set_queries(const BfloatProducts *products, Rows queries, int64_t count) {
    stage_floats(products->routines, products->queries, queries, count, products->depth);
}

// The keys are this product's depth, so a word has one column of two neighbouring keys.
static void pack_values(const BfloatProducts *products, StridedBlock values, int64_t count) {
    const BlockRoutine pair = products->routines->block[ROUTINE_PAIR_SHORTS];
    const int64_t width = products->staged->panel_width, words = products->values.words, pairs = count / PER_WORD;
    for (int64_t column = 0; column < products->width; column += width) {
        const int64_t columns = min_i64(width, products->width - column), filled = columns < width ? 0 : pairs;
        const Rows panel = {products->values.panels + column * words * WORD, width * WORD};
        memset(rows_at(panel, filled, 0).data, 0, (size_t)((words - filled) * panel.step));
        const StridedBlock even = {values.data + column * BFLOAT, PER_WORD * values.row_step, BFLOAT};
        const StridedBlock odd = {even.data + values.row_step, even.row_step, BFLOAT};
        pair((StridedBlock[]){{panel.data, panel.step, WORD}, even, odd}, pairs, columns);
        if (count % PER_WORD) {
            const StridedBlock last = {even.data + pairs * even.row_step, 0, BFLOAT}, zeros = {(char *)&(uint16_t){0}};
            pair((StridedBlock[]){{rows_at(panel, pairs, 0).data, 0, WORD}, last, zeros}, 1, columns);
        }
    }
}

void bfloat_products_set_keys(BfloatProducts *products, StridedBlock keys, StridedBlock values, int64_t count) {
    const StagedRoutines *staged = products->staged;
    products->keys = staged_weights(staged, products->keys.panels, count, products->depth * BFLOAT);
    pack_words(products->routines, staged, &products->keys, (Rows){keys.data, keys.row_step}, count,
               products->depth * BFLOAT);
    products->values = staged_weights(staged, products->values.panels, products->width, count * BFLOAT);
    pack_values(products, values, count);
}

void bfloat_products_score(const BfloatProducts *products, Rows scores, int64_t first, int64_t count, int64_t keys) {
    products->staged->multiply(&(StagedGemm){.left = rows_at(products->queries, first, 0),
                                             .weights = &products->keys,
                                             .rows = count,
                                             .columns = round_up(keys, products->staged->panel_width),
                                             .sums = scores,
                                             .words = products->keys.words});
}

void bfloat_products_add_values(const BfloatProducts *products, Rows sums, Rows weights, int64_t count, int64_t keys) {
    stage_floats(products->routines, products->weights, weights, count, keys);
    products->staged->multiply(&(StagedGemm){.left = products->weights,
                                             .weights = &products->values,
                                             .rows = count,
                                             .columns = products->values.columns,
                                             .sums = sums,
                                             .words = round_up(divide_up(keys, PER_WORD), products->staged->step_words),
                                             .accumulates = true});
}
