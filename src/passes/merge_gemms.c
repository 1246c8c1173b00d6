// Merges products that read one input with constant weights, such as Q, K and V, into one wider product.
//
// Their epilogues are merged too, and the results are slices. Products are left apart if any map would be left behind
// a slice, where it could no longer be fused. The two sides of a gate, as in SwiGLU, merge where an epilogue can join
// them.
#include "passes/pass.h"

// Slices start at multiples of MIN_COLUMNS, which keeps their addresses aligned for wide loads.
enum { MAX_SIBLINGS = 16, MAX_EPILOGUE = 8, MIN_COLUMNS = 16 };
// Gates merge from this many rows, and if their columns come in runs of this length.
enum { GATED_ROWS = 128, GATED_COLUMNS = 32 };

// A scale and then a bias, each with the constant that leaves every value as it is.
enum { AFFINE_STEPS = 2 };
static const struct {
    MapOp map;
    double neutral;
} affine_steps[AFFINE_STEPS] = {{MAP_MUL, 1}, {MAP_ADD, -0.0}};

// A product, and the chain of maps with per-channel constants that follows it.
typedef struct {
    Node *gemm;
    Node *affine[AFFINE_STEPS]; // the constants of the maps that start the chain: siblings without them can still merge
    Node *maps[MAX_EPILOGUE];
    int n_maps;
    Node *end;
    struct Family *family;
    int64_t first_column;
} Sibling;

typedef struct Family {
    Sibling *members[MAX_SIBLINGS];
    int count;
    int64_t columns;
    Node *merged;
} Family;

typedef struct {
    Node *only_user;
    bool feeds_map_or_output;
    Sibling *ends; // the sibling whose chain ends here
    Node *source;  // the one product that maps and reshapes compute this node from; or NULL
    Node *gate;    // for a product: the multiplication in which it meets a sibling
} Usage;

// Which operand of a map is `x`, if all the others are per-channel constants; else -1.
static int chained_operand(const Node *map, const Node *x) {
    int found = -1;
    for (int i = 0; map && map->op == OP_MAP && i < map->n_in; i++) {
        if (map->in[i] == x)
            found = i;
        else if (!is_channel_constant(map->in[i]))
            return -1;
    }
    return found;
}

static bool can_merge(const Node *node) {
    if (!op_has(node->op, IS_GEMM) || node->is_constant || !(node->in[1]->is_constant || node_is_packed_product(node)))
        return false;
    return (node->op == OP_CONV ? node->attrs.gemm.groups == 1 : node->shape.rank == 2) &&
           last_size(node).constant % MIN_COLUMNS == 0;
}

// All but the number of rows.
static void put_packed_weights(Key *key, const Node *weights) {
    Node row = *weights;
    row.shape.dims[0] = dim_of(1);
    key_put_operation(key, &row);
    for (int i = 0; i < weights->n_in; i++)
        key_put(key, weights->in[i]->dtype);
}

// Follows the chain, and returns a digest that is equal for products that can be merged.
static Digest describe(Sibling *sibling, const Usage *usage, Precision precision) {
    Node narrow = *sibling->gemm;
    narrow.shape.dims[last_axis(&narrow)] = dim_of(1);
    Key key = {0};
    key_put_operation(&key, &narrow);
    KEY_PUT(&key, narrow.in[0]->id, narrow.in[1]->dtype, precision);
    if (node_is_packed_product(&narrow))
        put_packed_weights(&key, narrow.in[1]);
    sibling->end = sibling->gemm;
    for (int step = 0; step < AFFINE_STEPS; step++) {
        Node *map = usage[sibling->end->id].only_user;
        int operand = chained_operand(map, sibling->end);
        if (operand >= 0 && map->attrs.map == affine_steps[step].map && map->dtype == narrow.dtype &&
            map->in[0] != map->in[1]) {
            sibling->affine[step] = map->in[1 - operand];
            sibling->end = map;
        }
    }
    const Node *gate = usage[sibling->gemm->id].gate;
    key_put(&key, gate ? gate->id : -1);
    for (Node *map; sibling->n_maps < MAX_EPILOGUE && !gate; sibling->end = map) {
        map = usage[sibling->end->id].only_user;
        int operand = chained_operand(map, sibling->end);
        if (operand < 0)
            break;
        sibling->maps[sibling->n_maps++] = map;
        KEY_PUT(&key, map->attrs.map, map->dtype, operand);
    }
    return key_digest(&key);
}

static bool can_be_gated(const Node *a, const Node *b, const PassContext *context) {
    const Precision precision = node_precision(context, a);
    return a != b && a->in[0] == b->in[0] && a->op == OP_MATMUL && b->op == OP_MATMUL && a->in[1]->is_constant &&
           b->in[1]->is_constant && shape_same(&a->shape, &b->shape) && last_size(a).constant % GATED_COLUMNS == 0 &&
           dim_typical(a->shape.dims[0]) >= GATED_ROWS && (precision == PRECISION_FP16 || precision == PRECISION_BF16);
}

static void find_gates(const Graph *g, const PassContext *context, Usage *usage) {
    FOR_EACH_NODE (node, g) {
        Node *source = can_merge(node) ? node : NULL;
        bool has_others = false;
        for (int i = 0; i < node->n_in && (node->op == OP_MAP || node->op == OP_RESHAPE); i++) {
            Node *own = usage[node->in[i]->id].source;
            if (own && source && node_is_map(node, MAP_MUL) && can_be_gated(source, own, context))
                usage[source->id].gate = usage[own->id].gate = node;
            has_others |= own ? source && source != own : !unbroadcast(node->in[i])->is_constant;
            source = own ? own : source;
        }
        usage[node->id].source = has_others ? NULL : source;
    }
}

// A norm's, which runs in its reduction whether or not there is a slice before it.
static bool is_square(const Node *node) { return node_is_map(node, MAP_MUL) && node->in[0] == node->in[1]; }

static void find_families(Arena *arena, const Graph *g, const PassContext *context, Usage *usage) {
    for (int i = 0; i < g->outputs.count; i++)
        usage[g->outputs.items[i]->id].feeds_map_or_output = true;
    FOR_EACH_NODE (node, g) {
        for (int i = 0; i < node->n_in; i++)
            if (node->in[i]) {
                usage[node->in[i]->id].only_user = node->in[i]->n_uses == 1 ? node : NULL;
                usage[node->in[i]->id].feeds_map_or_output |=
                    (node->op == OP_MAP && !is_square(node)) || node->op == OP_CONCAT;
            }
    }
    Table *families = table_create(arena);
    FOR_EACH_NODE (node, g) {
        if (!can_merge(node))
            continue;
        Sibling *sibling = NEW(arena, Sibling);
        sibling->gemm = node;
        Digest key = describe(sibling, usage, node_precision(context, node));
        if (usage[sibling->end->id].feeds_map_or_output && !usage[node->id].gate)
            continue;
        Family *family = table_get(families, &key, sizeof key);
        if (!family || family->count == MAX_SIBLINGS) {
            family = NEW(arena, Family);
            table_put(families, &key, sizeof key, family);
        }
        family->members[family->count++] = sibling;
        sibling->family = family;
        sibling->first_column = family->columns;
        family->columns += last_size(node).constant;
        usage[sibling->end->id].ends = sibling;
    }
}

// Joins one constant of each sibling; a missing one stands for `neutral`.
static Node *join_constants(Graph *g, const Family *family, Node *const *constants, DType dtype, double neutral) {
    Node *pieces[MAX_SIBLINGS];
    bool all_same_scalar = true;
    for (int i = 0; i < family->count; i++) {
        Shape shape = SHAPE(last_size(family->members[i]->gemm));
        pieces[i] = constants[i] ? build_cast(g, build_channel_values(g, constants[i]), dtype)
                                 : build_full(g, dtype, &shape, scalar_from_double(dtype, neutral));
        all_same_scalar &= pieces[i]->op == OP_BROADCAST && pieces[i]->in[0] == unbroadcast(pieces[0]);
    }
    return all_same_scalar ? unbroadcast(pieces[0]) : build_concat(g, pieces, family->count, 0);
}

static Node *join_weights(Graph *g, const Family *family) {
    Node joined = *family->members[0]->gemm->in[1], *parts[MAX_SIBLINGS] = {0}, *in[3] = {0};
    const bool is_packed = joined.op == OP_DEQUANTIZE;
    for (int operand = 0; operand < (is_packed ? joined.n_in : 1); operand++) {
        for (int i = 0; i < family->count; i++) {
            Node *weights = family->members[i]->gemm->in[1];
            parts[i] = is_packed ? weights->in[operand] : weights;
        }
        in[operand] = build_concat(g, parts, family->count, 0);
    }
    joined.shape.dims[0] = dim_of(family->columns);
    return is_packed ? build_like(g, &joined, in) : in[0];
}

static Node *build_merged(Graph *g, const Family *family) {
    const Sibling *first = family->members[0];
    Node *parts[MAX_SIBLINGS];
    Node wide = *first->gemm;
    wide.shape.dims[last_axis(&wide)] = dim_of(family->columns);
    g->origin = wide.origin;
    Node *y = build_like(g, &wide, (Node *[]){wide.in[0], join_weights(g, family)});

    for (int step = 0; step < AFFINE_STEPS; step++) {
        for (int i = 0; i < family->count; i++)
            parts[i] = family->members[i]->affine[step];
        Node *joined = join_constants(g, family, parts, dtype_compute(y->dtype), affine_steps[step].neutral);
        y = build_map(g, affine_steps[step].map, y->dtype, (Node *[]){y, joined});
    }

    for (int step = 0; step < first->n_maps; step++) {
        const Node *map = first->maps[step];
        Node *operands[3] = {0};
        for (int k = 0; k < map->n_in; k++) {
            for (int i = 0; i < family->count; i++)
                parts[i] = family->members[i]->maps[step]->in[k];
            operands[k] = is_channel_constant(map->in[k])
                              ? join_constants(g, family, parts, dtype_compute(map->in[k]->dtype), 0)
                              : y;
        }
        g->origin = map->origin;
        y = build_map(g, map->attrs.map, map->dtype, operands);
    }
    return y;
}

static Node *merge(Graph *g, Node *node, void *argument) {
    const Sibling *sibling = ((const Usage *)argument)[node->id].ends;
    if (!sibling || sibling->family->count < 2)
        return node;
    Family *family = sibling->family;
    if (!family->merged)
        family->merged = build_merged(g, family);
    g->origin = node->origin;
    return build_slice_axis(g, family->merged, last_axis(node), dim_of(sibling->first_column), last_size(node));
}

void pass_merge_gemms(Graph *g, const PassContext *context) {
    move_constants_first(g);
    graph_dce(g);
    Arena *scratch = arena_scratch();
    Usage *usage = NEW_ARRAY(scratch, Usage, g->next_id);
    if (context->options.joins_columns && !g->model->shares_weights)
        find_gates(g, context, usage);
    find_families(scratch, g, context, usage);
    graph_rewrite(g, merge, usage);
    arena_destroy(scratch);
}
