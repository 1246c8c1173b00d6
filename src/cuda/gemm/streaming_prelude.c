// The prelude of cuda/gemm/streaming.cu.
#include "cuda/gemm/streaming.h"

#include <inttypes.h>

static const char *port_text(Arena *arena, const char *type, int port) {
    return port < 0 ? "nullptr" : arena_format(arena, "(const %s *)args.ports[%d]", type, port);
}

static void define_weights(Prelude *prelude, const StreamingProblem *problem) {
    const StreamedMatrix *first = problem->matrices;
    const Port *ports = problem->group->ports;
    const int64_t block = first->scales < 0 ? OCTET : problem->format.block;
    prelude_type(prelude, "Operand", problem->gemm.node->in[SIDE_A]->dtype);
    prelude_type(prelude, "Scale", first->scales < 0 ? KILN_FLOAT16 : ports[first->scales].node->dtype);
    prelude_type(prelude, "Zero", first->zeros < 0 ? KILN_UINT8 : ports[first->zeros].node->dtype);
    prelude_int(prelude, "BITS", problem->format.bits);
    prelude_int(prelude, "BLOCK", block);
    prelude_int(prelude, "BLOCKS", divide_up(problem->gemm.k.constant, block));
    prelude_int(prelude, "HAS_ZEROS", first->zeros >= 0);
    prelude_int(prelude, "ZERO_POINT", problem->format.zero);
    prelude_int(prelude, "ROW_BYTES", problem->row_bytes);
    prelude_int(prelude, "MATRICES", problem->n_matrices);
    text_format(&prelude->text, "#define WEIGHTS {");
    for (const StreamedMatrix *matrix = first; matrix < first + problem->n_matrices; matrix++)
        text_format(&prelude->text, "{%s + %" PRId64 ", %s, %s}, ", port_text(prelude->arena, "char", matrix->rows),
                    matrix->offset, port_text(prelude->arena, "Scale", matrix->scales),
                    port_text(prelude->arena, "Zero", matrix->zeros));
    text_format(&prelude->text, "}\n");
}

// ---- A row of activations ----

typedef struct {
    const StreamingProblem *problem;
    const StreamingLayout *layout;
    Formula *formula;
    Dim row, thread, part;
} RowWriter;

// The thread's octet number `turn` among the block's. It sets the formula's guard to whether that exists.
static Dim own_octet(const RowWriter *writer, int64_t turn, Dim *depth) {
    const Dim octet = dim_plus(writer->thread, turn * writer->layout->row_threads);
    *depth = dim_add(dim_times(writer->part, writer->layout->staged), dim_times(octet, OCTET));
    writer->formula->guard =
        dim_mul(dim_less(octet, dim_of(writer->layout->staged / OCTET)), dim_less(*depth, writer->problem->gemm.k));
    return octet;
}

static int64_t turns_of(const RowWriter *writer) {
    return divide_up(min_i64(writer->layout->staged, writer->problem->gemm.k.constant) / OCTET,
                     writer->layout->row_threads);
}

static void provide_reduction(Prelude *prelude, const RowWriter *writer, const Node *reduction) {
    Formula *formula = writer->formula;
    const Shape *shape = &reduction->in[0]->shape;
    const Combine combine = reduction->attrs.reduce.combine;
    const MapOp map = combine_map(combine);
    const Value identity = formula_literal(formula, KILN_FLOAT32, combine_identity(combine, KILN_FLOAT32));
    Value total = identity;
    Dim coordinates[MAX_RANK], depth;
    index_split(shape->rank - 1, shape->dims, writer->row, coordinates);
    for (int64_t turn = 0; turn < turns_of(writer); turn++) {
        own_octet(writer, turn, &depth);
        Value part = identity;
        for (int i = 0; i < OCTET; i++) {
            coordinates[shape->rank - 1] = dim_plus(depth, i);
            const Value element = formula_value(formula, reduction->in[0], coordinates);
            part = i ? formula_map(formula, map, KILN_FLOAT32, (Value[]){part, element}) : element;
        }
        part = formula_map(formula, MAP_SELECT, KILN_FLOAT32,
                           (Value[]){formula_from_index(formula, KILN_BOOL, formula->guard), part, identity});
        total = turn ? formula_map(formula, map, KILN_FLOAT32, (Value[]){total, part}) : part;
    }
    text_format(&prelude->text, "#define share_%d(x) across_row<%d>(x, [](float a, float b) { return %s(a, b); })\n",
                reduction->id, reduction->id, cuda_map_function(prelude, map, KILN_FLOAT32));
    formula_provide(formula, reduction,
                    formula_call(formula, arena_format(prelude->arena, "share_%d", reduction->id), total));
}

// The four lanes of a quad read neighbouring octets at once, though their packed weights lie several octets apart.
static Dim staged_place(const StreamingProblem *problem, Dim octet, int element) {
    enum { QUAD = 4 };
    const Dim each = dim_of(2 * CHAR_BIT / problem->format.bits), run = dim_times(each, QUAD);
    const Dim place = dim_add(dim_mul(dim_div(octet, run), run), dim_add(dim_times(dim_mod(octet, each), QUAD),
                                                                         dim_mod(dim_div(octet, each), dim_of(QUAD))));
    return dim_plus(dim_times(place, OCTET), problem->format.bits == 4 ? element % 4 * 2 + element / 4 : element);
}

static void define_stage_row(Prelude *prelude, const StreamingProblem *problem, const StreamingConfig *config,
                             const StreamingLayout *layout) {
    const Group *group = problem->group;
    Formula *formula = formula_create(prelude->arena, group);
    RowWriter writer = {problem, layout, formula, formula_variable(formula, "row", problem->gemm.m)};
    writer.thread = formula_variable(formula, "thread", dim_of(layout->row_threads));
    writer.part = formula_variable(formula, "part", dim_of(config->split_k));
    formula->store_guard = formula_variable(formula, "is_real", dim_of(2));
    for (int i = 0; i < group->n_nodes; i++)
        if (group->nodes[i]->op == OP_REDUCE)
            provide_reduction(prelude, &writer, group->nodes[i]);
    const Node *stored = problem->gemm.node->in[SIDE_A];
    while (op_has(stored->op, IS_STRIDED))
        stored = stored->in[0];
    for (int64_t turn = 0; turn < turns_of(&writer); turn++) {
        Dim depth;
        const Dim octet = own_octet(&writer, turn, &depth);
        for (int i = 0; i < OCTET; i++)
            formula_store_local(formula, stored, staged_place(problem, octet, i),
                                gemm_a(formula, &problem->gemm, dim_of(0), writer.row, dim_plus(depth, i)));
    }
    prelude_formula_staged(prelude, "stage_row", "Index row, int thread, int part, char *local, bool is_real", "",
                           formula);
}

// ---- The epilogue ----

typedef struct {
    Dim coordinates[2];
    Value sum;
} HeldSum;

static Value read_sum(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    (void)formula, (void)node;
    const HeldSum *held = argument;
    if (!dim_same(dim_recombine(coordinates[0]), held->coordinates[0]) ||
        !dim_same(dim_recombine(coordinates[1]), held->coordinates[1]))
        fail(KILN_UNSUPPORTED, "the epilogue reads another element of the first product than of the second");
    return held->sum;
}

static void define_finish(Prelude *prelude, const StreamingProblem *problem) {
    Formula *formula = formula_create(prelude->arena, problem->group);
    const Dim row = formula_variable(formula, "row", problem->gemm.m);
    const Dim pair = formula_variable(formula, "pair", dim_div_up(problem->gemm.n, dim_of(2)));
    HeldSum twin;
    for (int i = 0; i < 2; i++) {
        twin = (HeldSum){{row, dim_plus(dim_times(pair, 2), i)}};
        formula->guard = dim_less(twin.coordinates[1], problem->gemm.n);
        formula_provide(formula, problem->gemm.node,
                        formula_given(formula, KILN_FLOAT32, arena_format(prelude->arena, "sums[%d]", i)));
        if (problem->n_matrices > 1) {
            twin.sum = formula_given(formula, KILN_FLOAT32, arena_format(prelude->arena, "sums[%d]", 2 + i));
            formula_intercept(formula, problem->matrices[1].product, read_sum, &twin);
        }
        for (int port = problem->last->n_inputs; port < problem->last->n_ports; port++)
            formula_store_part_output(formula, problem->last, port, twin.coordinates);
    }
    prelude_formula_loading_first(prelude, "finish", "Index row, Index pair", "const float *sums", formula);
}

Prelude streaming_prelude(Arena *arena, const GpuTarget *target, const StreamingProblem *problem,
                          const StreamingConfig *config) {
    // A longer prefetch would hold up the loads that the previous kernel still waits for.
    enum { MOST_UNROLLED_OCTETS = 8, PREFETCHED_BYTES = 32 << 10 };
    const StreamingLayout layout = streaming_layout(problem, config);
    const bool has_clusters = target_has(target, GPU_CLUSTERS);
    Prelude prelude = prelude_create(arena, problem->group);
    text_format(&prelude.text, "#include \"ptx/%s.cuh\"\n", has_clusters ? "hopper" : "mma");
    prelude_need_type(&prelude, KILN_INT32);
    prelude_need_type(&prelude, KILN_INT64);
    prelude_dim(&prelude, "SHAPE_M", problem->gemm.m);
    prelude_dim(&prelude, "SHAPE_N", problem->gemm.n);
    prelude_ints(&prelude, "ROWS SPLIT_K N_WARPS K_WARPS", &config->rows);
    prelude_int(&prelude, "DEPTH", config->depth);
    prelude_int(&prelude, "BLOCKS_PER_SM", RESIDENT_BLOCKS);
    prelude_int(&prelude, "ROW_THREADS", layout.row_threads);
    prelude_int(&prelude, "STEPS", layout.steps);
    prelude_int(&prelude, "SLABS_EACH", layout.slabs_each);
    prelude_int(&prelude, "ROUND", layout.round);
    prelude_int(&prelude, "PITCH", layout.pitch);
    const int step_bytes = problem->n_matrices * layout.threads / WARP * SLAB_COLUMNS * STEP_BYTES;
    prelude_int(&prelude, "PREFETCHED_STEPS", has_clusters ? PREFETCHED_BYTES / step_bytes : 0);
    const int64_t octets = divide_up(layout.staged / OCTET, layout.row_threads);
    text_format(&prelude.text, "#define ROW_UNROLLING \"unroll %" PRId64 "\"\n",
                problem->norm ? 1 : max_i64(MOST_UNROLLED_OCTETS / octets, 1));
    define_weights(&prelude, problem);
    text_format(&prelude.text, "#include \"gemm/streaming_row.cuh\"\n");
    define_stage_row(&prelude, problem, config, &layout);
    define_finish(&prelude, problem);
    return prelude;
}
