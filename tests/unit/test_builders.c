// The builders' checks and simplifications, and the algebra of reshapes and transposes.
#include "check.h"

#include "cpu/cpu.h"
#include "passes/precision/decisions.h"
#include "passes/shuffle.h"

static Graph *new_graph(void) { return model_create(arena_scratch(), NULL, cpu_evaluate, 1)->main; }

static Dim new_size(Graph *g, const char *name) {
    return dim_symbol(g->model->dims, model_add_symbol(g->model, name, 0, INT64_MAX, 8));
}

static Node *floats(Graph *g, Shape shape) { return build_input(g, KILN_FLOAT32, &shape); }

static void test_identities(void) {
    Graph *g = new_graph();
    Node *x = floats(g, SHAPE(dim_of(2), dim_of(3)));
    CHECK(build_binary_with(g, MAP_MUL, x, 1) == x);
    CHECK(build_binary_with(g, MAP_POW, x, 2) == build_mul(g, x, x));
    CHECK(build_cast(g, build_cast(g, x, KILN_FLOAT64), KILN_FLOAT32) == x);
    CHECK(build_cast(g, build_cast(g, x, KILN_FLOAT16), KILN_FLOAT32) != x);
    CHECK(build_move_axis(g, build_move_axis(g, x, 0, 1), 0, 1) == x);
    Node *joined = build_concat(g, (Node *[]){build_unary(g, MAP_NEG, x), x}, 2, 1);
    CHECK(build_slice_axis(g, joined, 1, dim_of(3), dim_of(3)) == x);
    CHECK(build_take(g, x, build_int(g, KILN_INT64, -1), 1, INDEX_CHECKED)->in[0]->op == OP_SLICE);
    CHECK(build_take(g, x, build_int(g, KILN_INT64, 3), 1, INDEX_CHECKED)->op == OP_GATHER);
}

static void test_shape_arithmetic(void) {
    Graph *g = new_graph();
    Dim n = new_size(g, "n");
    Node *sizes = build_dims(g, KILN_INT64, &SHAPE(dim_of(2)), (Dim[]){n, dim_of(6)});
    Node *half = build_binary_with(g, MAP_DIV, build_reduce(g, sizes, COMBINE_PRODUCT, 1), 2);
    CHECK(dim_same(*known_values(g, half), dim_times(n, 3)));
    Node *negative = build_binary_with(g, MAP_DIV, build_dim(g, KILN_INT64, dim_times(n, -1)), 2);
    CHECK(dim_eval(*known_values(g, negative), (int64_t[]){5}, NULL) == -2);
    // What overflows a Dim wraps, as it does on a device.
    Node *wrapped = build_binary_with(g, MAP_ADD, build_int(g, KILN_INT64, INT64_MAX), 1);
    CHECK(dim_is(*known_values(g, wrapped), INT64_MIN));
}

static void test_dynamic_broadcasts(void) {
    Graph *g = new_graph();
    Dim n = new_size(g, "n");
    Node *a = floats(g, SHAPE(n)), *b = floats(g, SHAPE(new_size(g, "m")));
    Node *sum = build_add(g, a, b);
    CHECK(dim_eval(sum->shape.dims[0], (int64_t[]){1, 0}, NULL) == 0);
    CHECK(dim_eval(sum->shape.dims[0], (int64_t[]){7, 1}, NULL) == 7);
    CHECK(!dim_eval(g->requirements.items[0].holds, (int64_t[]){7, 2}, NULL));
    CHECK(shape_same(&build_add(g, build_add(g, sum, b), a)->shape, &sum->shape));
    CHECK(g->requirements.count == 1);
    CHECK(dim_same(build_add(g, floats(g, SHAPE(dim_min(n, dim_of(512)))), a)->shape.dims[0], n));
    CHECK(!dim_eval(g->requirements.items[1].holds, (int64_t[]){513, 1}, NULL));
    CHECK_FAILS(build_add(g, floats(g, SHAPE(dim_of(2))), floats(g, SHAPE(dim_of(3)))), KILN_BAD_MODEL, "[2] and [3]");
}

static void test_sweep_keeps_definers(void) {
    Graph *g = new_graph();
    Node *count = build_input(g, KILN_INT64, &(Shape){0});
    build_unary(g, MAP_NEG, count);
    Node *ones = build_full(g, KILN_FLOAT32, &SHAPE(*build_values(g, count, 0)), (Scalar){.f = 1});
    VEC_PUSH(g->model->arena, &g->outputs, ones);
    graph_dce(g);
    graph_verify(g);
    Text text = text_create(arena_scratch());
    FOR_EACH_NODE (node, g)
        node_print(&text, node);
    CHECK(strstr(text.data, "measure") && !strstr(text.data, "neg"));
}

static void test_shuffles_cancel(void) {
    Graph *g = new_graph();
    Dim batch = new_size(g, "batch"), length = new_size(g, "length"), heads = dim_of(4), width = dim_of(8);
    Node *x = floats(g, SHAPE(batch, length, dim_mul(heads, width)));
    Node *y = build_reshape(g, build_move_axis(g, x, 1, 0), &SHAPE(length, dim_mul(batch, heads), width));
    y = build_reshape(g, build_move_axis(g, y, 1, 0), &SHAPE(batch, heads, length, width));
    y = build_reshape(g, build_move_axis(g, y, 2, 1), &x->shape);
    CHECK(build_tidy(g, y) == x);

    // Cutting 6 x 4 as 4 x 6 leaves no common pieces, so these two transposes must both stay.
    Node *first = build_move_axis(g, floats(g, SHAPE(dim_of(4), dim_of(6))), 0, 1);
    Node *second = build_move_axis(g, build_reshape(g, first, &SHAPE(dim_of(4), dim_of(6))), 0, 1);
    CHECK(build_tidy(g, second) == second);
}

static void test_damaged_decisions(void) {
    Arena *arena = arena_scratch();
    Text encoded = text_create(arena);
    decide_precision(&encoded, DECISION_PATTERN, "/a*/c*", PRECISION_BF16);
    Decisions decisions = decisions_read(arena, (Bytes){encoded.data, encoded.size});
    Precision precision = PRECISION_FP32;
    CHECK(decisions_precision(&decisions, "/a/b/c", &precision) && precision == PRECISION_BF16);
    CHECK(!decisions_precision(&decisions, "/a/b", &precision));
    for (size_t size = 1; size < encoded.size; size++)
        CHECK_FAILS(decisions_read(arena, (Bytes){encoded.data, size}), KILN_BAD_ENGINE, "damaged");
}

int main(void) {
    RUN(test_identities);
    RUN(test_shape_arithmetic);
    RUN(test_dynamic_broadcasts);
    RUN(test_sweep_keeps_definers);
    RUN(test_shuffles_cancel);
    RUN(test_damaged_decisions);
    return 0;
}
