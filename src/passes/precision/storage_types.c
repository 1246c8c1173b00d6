// Chooses how float32 tensors are stored under a narrower precision.
//
// Products, attention and recurrences take narrow operands and give narrow results. A map is narrow if an operand is,
// so what comes before the first product, and what is computed from reductions alone, stays float32 by itself.
// All arithmetic is in float32 either way, so changing a node's type needs no cast.
#include "ir/magnitude.h"
#include "passes/pass.h"

typedef struct {
    bool must_be_wide;  // whatever reads it needs float32
    bool is_exact;      // index arithmetic, or raised: so do the maps that it is computed from
    bool is_unbounded;  // it may hold values beyond the narrow range
    bool feeds_map;     // a constant whose range matters
    bool feeds_softmax; // a maximum is taken over it
    bool needs_low;     // something that reads it tells one large negative value from another
    DType weights_of;   // the narrow type in which a product reads it as weights, or as their scales; or 0
    DType operand_of;   // the narrow type in which an anchor reads it, or 0
} WidthFacts;

typedef struct {
    const PassContext *context;
    WidthFacts *facts;
    int n_facts; // newer nodes have none
} Typing;

static WidthFacts facts_of(const Typing *typing, const Node *node) {
    return node->id < typing->n_facts ? typing->facts[node->id] : (WidthFacts){0};
}

// The type of a layer's operands, unless they are quantised.
static DType narrow_type(const Typing *typing, const Node *node) {
    if (node->is_constant)
        return KILN_FLOAT32;
    switch (node_float_precision(typing->context, node)) {
    case PRECISION_FP32:
    case PRECISION_TF32: return KILN_FLOAT32;
    case PRECISION_BF16: return KILN_BFLOAT16;
    default: return KILN_FLOAT16;
    }
}

// Whether the node was singled out for float32. So is all that it reads, back to the layers before it, since a
// layer is often raised for the size of its operands.
static bool is_raised(const Typing *typing, const Node *node) {
    return !unbroadcast((Node *)node)->is_constant && node_has_own_precision(typing->context, node) &&
           narrow_type(typing, node) == KILN_FLOAT32;
}

// The sums of an 8-bit product, which are too large for a narrow type until they are scaled.
static bool is_raw_sum(const Node *node) {
    node = node_is_map(node, MAP_CAST) ? node->in[0] : node;
    return op_has(node->op, IS_GEMM) && dtype_size(node->in[0]->dtype) == 1;
}

static bool is_narrow(DType dtype) { return dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16; }

// Views store what their operand stores.
static bool passes_through(const Node *node, int operand) {
    return node->op == OP_CONCAT || (op_has(node->op, IS_VIEW) && operand == 0);
}

static bool makes_index(const Node *node) {
    bool to_index = node_is_map(node, MAP_CAST) && dtype_is_integer(node->dtype) && dtype_size(node->dtype) >= 4;
    return to_index || node_is_map(node, MAP_FLOOR) || node_is_map(node, MAP_CEIL);
}

static bool keeps_its_types(const Node *node) {
    return op_has(node->op, IS_HOST) || node->op == OP_SORT || node->op == OP_SCAN || node->op == OP_SCATTER ||
           node->op == OP_NMS || node->op == OP_PLUGIN || node_is_map(node, MAP_BITCAST);
}

// Whether the node's value could change if minus infinity stood for an operand that is below float16's range.
static bool needs_low(const Node *node, int operand, const WidthFacts *own) {
    if (node_is_map(node, MAP_EXP) || node_is_map(node, MAP_SIGMOID) || node_is_map(node, MAP_TANH))
        return false;
    Scalar floor;
    if (node_is_map(node, MAP_MAX) && node->dtype == KILN_FLOAT32 && constant_uniform(node->in[1 - operand], &floor) &&
        floor.f > -FLOAT16_OVERFLOW)
        return false;
    bool selects = passes_through(node, operand) || node_is_map(node, MAP_MAX) || node_is_map(node, MAP_MIN) ||
                   (node->op == OP_POOL && node->attrs.pool.combine == COMBINE_MAX);
    return !selects || own->needs_low;
}

static void find_needs(const Graph *g, const Typing *typing) {
    WidthFacts *facts = typing->facts;
    for (int i = 0; i < g->outputs.count; i++)
        facts[g->outputs.items[i]->id] = (WidthFacts){.must_be_wide = true, .needs_low = true};
    for (const Node *node = g->last; node; node = node->prev) {
        WidthFacts *own = &facts[node->id];
        bool raised = is_raised(typing, node);
        own->is_exact |= makes_index(node) || (raised && !op_has(node->op, IS_VIEW));
        own->must_be_wide |= own->is_exact || keeps_its_types(node);
        for (int i = 0; i < node->n_in; i++) {
            if (!node->in[i])
                continue;
            WidthFacts *operand = &facts[node->in[i]->id];
            bool through = passes_through(node, i);
            operand->is_exact |= own->is_exact && (through || raised || node->op == OP_MAP);
            operand->must_be_wide |= keeps_its_types(node) || (through && own->must_be_wide);
            operand->feeds_map |= node->is_constant ? own->feeds_map
                                                    : !node_is_layer(node) && (node->op == OP_MAP ||
                                                                               node->op == OP_CONCAT || own->feeds_map);
            operand->feeds_softmax |= node->op == OP_REDUCE ? node->attrs.reduce.combine == COMBINE_MAX
                                                            : (through || node->op == OP_MAP) && own->feeds_softmax;
            operand->needs_low |= needs_low(node, i, own);
            if (node_is_layer(node) && i < multiplied_operands(node)) {
                DType dtype = narrow_type(typing, node);
                operand->must_be_wide |= dtype == KILN_FLOAT32;
                operand->operand_of = dtype;
                const Node *weights =
                    node->in[i]->op == OP_DEQUANTIZE ? node->in[i]->in[DEQUANTIZE_SCALES] : node->in[i];
                if (weights->is_constant && is_narrow(dtype))
                    facts[weights->id].weights_of = dtype;
            } else if (through && own->operand_of) {
                operand->operand_of = own->operand_of;
            }
        }
    }
}

// A mask shows its fill within its first rows, so the rest of a large table is left unread.
static bool exceeds_half_range(const Node *constant) {
    enum { MAX_INSPECTED = 1 << 16 };
    double limit = dtype_highest(KILN_FLOAT16).f;
    for (int64_t i = 0, count = min_i64(shape_elements(&constant->shape).constant, MAX_INSPECTED); i < count; i++)
        if (fabs(scalar_load(KILN_FLOAT32, constant->attrs.data, i).f) > limit)
            return true;
    return false;
}

static bool is_unbounded(const Typing *typing, const Node *node) {
    if (node->op == OP_CONSTANT)
        return node->dtype == KILN_FLOAT32 && typing->facts[node->id].feeds_map && exceeds_half_range(node);
    if (node->op == OP_DEQUANTIZE)
        return false;
    if (node_is_layer(node) || is_raised(typing, node))
        return narrow_type(typing, node) == KILN_FLOAT32;
    bool squashes = node_is_map(node, MAP_EXP) || node_is_map(node, MAP_SIGMOID) || node_is_map(node, MAP_TANH) ||
                    node_is_map(node, MAP_ERF) || !dtype_is_float(node->dtype);
    bool clips = node_is_map(node, MAP_MIN) || node_is_map(node, MAP_MAX);
    for (int i = 0; i < node->n_in && !squashes && !op_has(node->op, IS_HOST); i++)
        if (typing->facts[node->in[i]->id].is_unbounded && !(clips && unbroadcast(node->in[i])->is_constant))
            return true;
    return false;
}

// Squares and exponentials of ordinary values overflow, and so may scores with a mask that comes from outside.
static bool may_overflow(const Node *node, const WidthFacts *own) {
    if (node_is_map(node, MAP_EXP) || node_is_map(node, MAP_POW) ||
        (node_is_map(node, MAP_MUL) && node->in[0] == node->in[1]))
        return true;
    for (int i = 0; i < node->n_in && own->feeds_softmax; i++)
        if (node->in[i]->dtype == KILN_FLOAT32 && !unbroadcast(node->in[i])->is_constant)
            return true;
    return own->is_unbounded;
}

static DType map_type(const Typing *typing, const Node *node, const WidthFacts *own) {
    if (own->must_be_wide)
        return KILN_FLOAT32;
    if (own->operand_of)
        return own->operand_of;
    // A cast to float32 is the model's own way to ask for it.
    for (int i = 0; i < node->n_in && !may_overflow(node, own) && !node_is_map(node, MAP_CAST); i++)
        if (is_narrow(node->in[i]->dtype))
            return node->in[i]->dtype;
    bool scales_sums = node_is_map(node, MAP_MUL) && is_raw_sum(node->in[0]) && !own->is_unbounded;
    return scales_sums ? narrow_type(typing, node) : KILN_FLOAT32;
}

// Whether the node is the sequence that a recurrence gives, and its gates keep that within -1 .. 1.
static bool is_squashed_sequence(const Node *node) {
    if (node->op != OP_RESULT || node->attrs.index != 0 || node->in[0]->op != OP_RECURRENCE)
        return false;
    const Node *layer = node->in[0];
    const Recurrence *recurrence = layer->attrs.recurrence;
    const int n_functions = recurrence->cell == CELL_LSTM ? 3 : recurrence->cell == CELL_GRU ? 2 : 1;
    for (int direction = 0; direction < recurrence->directions; direction++)
        for (int i = 0; i < n_functions; i++) {
            const GateKind kind = recurrence->functions[direction][i].kind;
            if (kind != GATE_SIGMOID && (kind != GATE_TANH || (i == 0 && recurrence->cell == CELL_GRU)))
                return false;
        }
    // A GRU mixes in the state that it starts with.
    return recurrence->cell != CELL_GRU || layer->n_in <= RECURRENCE_H || !layer->in[RECURRENCE_H];
}

static bool is_gate(const Node *node) {
    while (op_has(node->op, IS_STRIDED))
        node = node->in[0];
    return node_is_map(node, MAP_SIGMOID) || node_is_map(node, MAP_TANH);
}

// It puts a gate second.
static OverflowCheck check_for(Node *node, const WidthFacts *own) {
    if (node_is_map(node, MAP_MUL) && node->dtype == KILN_FLOAT16 && own->needs_low && is_gate(node->in[0])) {
        Node *gate = node->in[0];
        node->in[0] = node->in[1];
        node->in[1] = gate;
    }
    return !own->needs_low                                      ? OVERFLOW_UPWARD
           : node_is_map(node, MAP_MUL) && is_gate(node->in[1]) ? OVERFLOW_GATED
                                                                : OVERFLOW_CHECKED;
}

static void mark_narrowed(Node *node, OverflowCheck overflow_check) {
    bool was_float16 = node_is_map(node, MAP_CAST) && node->in[0]->dtype == KILN_FLOAT16;
    if (node->dtype == KILN_FLOAT16 && !node->is_constant && !was_float16 && !is_squashed_sequence(node))
        node->overflow_check = overflow_check;
}

static Node *cast_operand(Graph *g, Node *x, DType dtype) {
    Node *cast = build_cast(g, x, dtype), *source = unbroadcast(x);
    // The cast may only undo one that widened x.
    if (cast != x && !(node_is_map(source, MAP_CAST) && source->in[0]->dtype == dtype))
        mark_narrowed(unbroadcast(cast), OVERFLOW_CHECKED);
    return cast;
}

// Narrow scales blur the weights no more than narrowing those would, unless all of them are near the type's least.
static bool scales_fit(const Graph *g, const Node *scales, DType dtype) {
    const double near_least_half = 0x1p-12;
    return constant_within(g, scales, 0, dtype_highest(dtype).f) &&
           (dtype != KILN_FLOAT16 || !constant_within(g, scales, 0, near_least_half));
}

static Node *narrow_packed(Graph *g, const Node *weights, DType dtype) {
    Node narrow = *weights, *in[3] = {0};
    memcpy((void *)in, (const void *)weights->in, (size_t)weights->n_in * sizeof *in);
    Node **scales = &in[DEQUANTIZE_SCALES];
    if (is_narrow(dtype) && (*scales)->dtype == KILN_FLOAT32 && scales_fit(g, *scales, dtype))
        *scales = build_cast(g, *scales, dtype);
    narrow.dtype = dtype;
    return build_like(g, &narrow, in);
}

// An embedding that is tied to a product's weights reads them as narrow as the product does, so that there is one copy.
static void share_narrow_table(Graph *g, Node *gather, const Typing *typing) {
    const WidthFacts table = facts_of(typing, gather->in[0]);
    if (table.weights_of && !table.must_be_wide)
        gather->in[0] = build_cast(g, gather->in[0], table.weights_of);
}

static void type_layer(Graph *g, Node *node, const Typing *typing, const WidthFacts *own) {
    DType dtype = narrow_type(typing, node);
    for (int i = 0; i < multiplied_operands(node); i++)
        node->in[i] = node->in[i]->op == OP_DEQUANTIZE && node->in[i]->dtype != dtype
                          ? narrow_packed(g, node->in[i], dtype)
                          : cast_operand(g, node->in[i], dtype);
    // A recurrence has no epilogue to store another type than its operands have.
    if (node->op == OP_RECURRENCE || !own->must_be_wide)
        node->dtype = dtype;
    bool tf32 = node_float_precision(typing->context, node) == PRECISION_TF32;
    if (node->op == OP_ATTENTION)
        node->attrs.attention.tf32 = tf32;
    else if (node->op != OP_RECURRENCE)
        node->attrs.gemm.tf32 = tf32;
}

static void type_concat(Graph *g, Node *node, const WidthFacts *own) {
    for (int i = 0; i < node->n_in && !own->must_be_wide && !own->is_unbounded; i++)
        if (is_narrow(node->in[i]->dtype))
            node->dtype = node->in[i]->dtype;
    for (int i = 0; i < node->n_in; i++)
        node->in[i] = cast_operand(g, node->in[i], node->dtype);
}

// Types change in place; the only new nodes are casts.
static Node *retype(Graph *g, Node *node, void *argument) {
    const Typing *typing = argument;
    const WidthFacts *own = &typing->facts[node->id];
    if (node->dtype != KILN_FLOAT32 || unbroadcast(node)->is_constant || is_raw_sum(node))
        return node;
    if (node->op == OP_DEQUANTIZE) {
        const DType dtype = facts_of(typing, node->in[DEQUANTIZE_SCALES]).weights_of;
        return dtype && !own->must_be_wide ? narrow_packed(g, node, dtype) : node;
    }
    if (node->op == OP_GATHER)
        share_narrow_table(g, node, typing);
    if (node_is_layer(node))
        type_layer(g, node, typing, own);
    else if (node->op == OP_MAP || node->op == OP_POOL)
        node->dtype = map_type(typing, node, own);
    else if (node->op == OP_CONCAT)
        type_concat(g, node, own);
    else if (op_has(node->op, IS_VIEW) || (node->op == OP_RESULT && node->in[0]->op == OP_RECURRENCE))
        node->dtype = node->in[0]->dtype;
    if (node_is_map(node, MAP_CAST) && is_narrow(node->dtype) && node->dtype == node->in[0]->dtype)
        return node->in[0];
    // Of the views, only these two can hold what their first operand does not.
    if (!op_has(node->op, IS_VIEW) || node->op == OP_PAD || node->op == OP_CONCAT)
        mark_narrowed(node, check_for(node, own));
    return own->must_be_wide && node->op == OP_RESULT ? build_cast(g, node, KILN_FLOAT32) : node;
}

void pass_precision(Graph *g, const PassContext *context) {
    if (context->options.precision == PRECISION_FP32 && !context->options.decisions.size)
        return;
    g->model->may_approximate = true;
    Arena *scratch = arena_scratch();
    Typing typing = {context, NEW_ARRAY(scratch, WidthFacts, g->next_id), g->next_id};
    find_needs(g, &typing);
    FOR_EACH_NODE (node, g) {
        typing.facts[node->id].is_unbounded = is_unbounded(&typing, node);
    }
    graph_rewrite(g, retype, &typing);
    arena_destroy(scratch);
}
