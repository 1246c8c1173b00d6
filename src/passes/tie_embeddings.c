// Finds products whose weights equal an embedding's table, and has them read that table. Exporters often write a tied
// table twice, one of them transposed, and it is a language model's largest tensor.
#include "base/snapshot.h"
#include "base/threads.h"
#include "passes/pass.h"

enum { LEAST_TIED_ELEMENTS = 1 << 16, MAX_TABLES = 8, TILE = 64 };

typedef struct {
    const char *table, *weights;
    int64_t rows, columns, size;
    bool is_transposed;
    _Atomic bool differs;
} TableComparison;

static inline bool tile_differs(const TableComparison *both, int64_t first_row, int64_t first_column, size_t size) {
    bool differs = false;
    for (int64_t column = first_column; column < min_i64(first_column + TILE, both->columns); column++)
        for (int64_t row = first_row; row < min_i64(first_row + TILE, both->rows); row++) {
            const int64_t own = row * both->columns + column;
            const int64_t other = both->is_transposed ? column * both->rows + row : own;
            differs |= memcmp(both->table + own * size, both->weights + other * size, size) != 0;
        }
    return differs;
}

static void compare_rows(void *argument, int64_t task, int worker) {
    (void)worker;
    TableComparison *both = argument;
    for (int64_t column = 0; column < both->columns && !both->differs; column += TILE)
        if (both->size == sizeof(float) ? tile_differs(both, task * TILE, column, sizeof(float))
                                        : tile_differs(both, task * TILE, column, sizeof(uint16_t)))
            both->differs = true;
}

static bool holds_the_same(const Graph *g, const Node *table, const Node *weights) {
    const Node *stored = weights->op == OP_TRANSPOSE ? weights->in[0] : weights;
    if (stored->op != OP_CONSTANT || weights->dtype != table->dtype || !shape_same(&weights->shape, &table->shape))
        return false;
    if (table->is_refittable && stored->attrs.data != table->attrs.data)
        return false;
    TableComparison both = {table->attrs.data,         stored->attrs.data,       table->shape.dims[0].constant,
                            last_size(table).constant, dtype_size(table->dtype), stored != weights};
    parallel_for(g->model->threads, divide_up(both.rows, TILE), compare_rows, &both);
    const size_t size = (size_t)(both.rows * both.columns * both.size);
    snapshot_release_pages((Bytes){both.table, size});
    snapshot_release_pages((Bytes){both.weights, size});
    if (!both.differs)
        VEC_PUSH(g->model->arena, &g->model->twins, (Twin){stored, table, both.is_transposed});
    return !both.differs;
}

static bool is_large_table(const Node *node) {
    return node->op == OP_CONSTANT && node->shape.rank == 2 && dtype_compute(node->dtype) == KILN_FLOAT32 &&
           dtype_size(node->dtype) > 1 && shape_elements(&node->shape).constant >= LEAST_TIED_ELEMENTS;
}

// In the graph's order, so a table is known before the product that ends the model.
typedef struct {
    Node *tables[MAX_TABLES];
    int count;
} Tables;

static Node *visit(Graph *g, Node *node, void *argument) {
    Tables *seen = argument;
    if (node->is_constant)
        return node;
    if (node->op == OP_GATHER && is_large_table(node->in[0]) && seen->count < MAX_TABLES)
        seen->tables[seen->count++] = node->in[0];
    for (int i = 0; node->op == OP_MATMUL && i < seen->count && node->in[1] != seen->tables[i]; i++)
        if (holds_the_same(g, seen->tables[i], node->in[1]))
            return build_like(g, node, (Node *[]){node->in[0], seen->tables[i]});
    return node;
}

void pass_tie_embeddings(Graph *g, const PassContext *context) {
    (void)context;
    graph_rewrite(g, visit, &(Tables){0});
}
