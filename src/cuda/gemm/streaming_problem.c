// Which groups cuda/gemm/streaming.cu runs: a product with constant weights, and the chains around one.
#include "cuda/gemm/streaming.h"

// Smaller weights are not worth a kernel that is made for streaming them.
enum { LEAST_WEIGHTS = 4096, MOST_NORM_NODES = 64, MOST_CHAINED_ROWS = 64 };

static bool find_packed(const Group *group, const Node *operand, StreamedMatrix *matrix, BlockFormat *format) {
    *format = operand->attrs.format;
    const int vector_depth = VECTOR_BYTES * CHAR_BIT / format->bits;
    matrix->rows = operand->in[DEQUANTIZE_CODES]->attrs.index;
    matrix->scales = operand->in[DEQUANTIZE_SCALES]->attrs.index;
    matrix->zeros = operand->n_in > DEQUANTIZE_ZEROS ? operand->in[DEQUANTIZE_ZEROS]->attrs.index : -1;
    return format->bits >= 4 && format->block % vector_depth == 0 &&
           group->ports[matrix->rows].alignment >= VECTOR_BYTES;
}

static bool find_matrix(const Group *group, const Node *product, StreamedMatrix *matrix, BlockFormat *format) {
    const Node *operand = product->in[SIDE_B];
    *matrix = (StreamedMatrix){product, .scales = -1, .zeros = -1};
    if (operand->op == OP_DEQUANTIZE)
        return find_packed(group, operand, matrix, format);
    *format = (BlockFormat){.bits = 2 * CHAR_BIT};
    StridedView view;
    if (operand->dtype != product->in[SIDE_A]->dtype || !group_operand(group, operand, &view) ||
        !group->ports[view.port].is_constant || !dim_is_constant(view.offset) || !dim_is(view.strides[1], 1) ||
        !dim_same(view.strides[0], operand->shape.dims[1]))
        return false;
    matrix->rows = view.port;
    matrix->offset = view.offset.constant * dtype_size(operand->dtype);
    return group->ports[view.port].alignment >= VECTOR_BYTES && matrix->offset % VECTOR_BYTES == 0;
}

static DType port_type(const Group *group, int port) { return port < 0 ? 0 : group->ports[port].node->dtype; }

static bool add_matrix(StreamingProblem *problem, const Node *product) {
    const Group *group = problem->group;
    BlockFormat format;
    if (problem->n_matrices == MAX_MATRICES || product->shape.rank != 2 ||
        !find_matrix(group, product, &problem->matrices[problem->n_matrices], &format))
        return false;
    const StreamedMatrix *own = &problem->matrices[problem->n_matrices++], *first = problem->matrices;
    if (own == first)
        problem->format = format;
    return shape_same(&product->in[SIDE_B]->shape, &first->product->in[SIDE_B]->shape) &&
           group->sources[product->in[SIDE_A]->id] == group->sources[first->product->in[SIDE_A]->id] &&
           format.bits == problem->format.bits && format.block == problem->format.block &&
           format.zero == problem->format.zero && port_type(group, own->scales) == port_type(group, first->scales) &&
           port_type(group, own->zeros) == port_type(group, first->zeros);
}

// Whether each of the group's reductions is in float32 over whole rows of the product's operand.
static bool reduces_rows(const Group *part, const Gemm *gemm) {
    const int last = part->domain.rank - 1;
    for (int i = 0; i < part->n_nodes; i++)
        if (part->nodes[i]->op == OP_REDUCE && dtype_compute(part->nodes[i]->dtype) != KILN_FLOAT32)
            return false;
    return part->anchor->attrs.reduce.axes == (Axes)1 << last && dim_same(part->domain.dims[last], gemm->k) &&
           dim_same(shape_product(&part->domain, 0, last), gemm->m);
}

// Whether its one output has the domain's elements in their order.
static bool keeps_order(const Group *part) {
    const Port *output = &part->ports[part->n_inputs];
    for (int i = 0; i < output->n_views; i++)
        if (output->views[i]->op != OP_RESHAPE)
            return false;
    return part->n_ports == part->n_inputs + 1 && !output->per_row;
}

static bool add_producer(StreamingProblem *problem, const Group *part) {
    const Node *operand = problem->gemm.node->in[SIDE_A];
    while (operand->op == OP_RESHAPE && operand != chain_node(problem->group, part, part->ports[part->n_inputs].node))
        operand = operand->in[0];
    if (part->kind == GROUP_REDUCE)
        problem->norm = chain_node(problem->group, part, part->anchor);
    return part->n_nodes <= MOST_NORM_NODES && keeps_order(part) &&
           operand == chain_node(problem->group, part, part->ports[part->n_inputs].node) &&
           (part->kind == GROUP_MAP || (part->kind == GROUP_REDUCE && reduces_rows(part, &problem->gemm)));
}

bool streaming_problem_of(const Group *group, const GpuTarget *target, StreamingProblem *problem) {
    const Group *last = group->n_parts ? group->parts[group->n_parts - 1] : group;
    if (last->kind != GROUP_MATMUL)
        return false;
    const Node *product = group->n_parts ? chain_node(group, last, last->anchor) : group->anchor;
    *problem = (StreamingProblem){group, last, gemm_of(product)};
    const DType dtype = product->in[SIDE_A]->dtype;
    if (dtype_size(dtype) != 2 || !dtype_is_float(dtype) || !target_multiplies(target, dtype) ||
        !add_matrix(problem, product) || !dim_is_constant(problem->gemm.n) || !dim_is_constant(problem->gemm.k) ||
        group->n_ports - group->n_inputs != last->n_ports - last->n_inputs)
        return false;
    for (int i = 0; i < group->n_parts - 1; i++) {
        const Group *part = group->parts[i];
        if (part->kind == GROUP_MATMUL ? !add_matrix(problem, chain_node(group, part, part->anchor))
                                       : i > 0 || !add_producer(problem, part))
            return false;
    }
    const int64_t n = problem->gemm.n.constant, k = problem->gemm.k.constant;
    problem->row_bytes = k * problem->format.bits / CHAR_BIT;
    return k * problem->format.bits % (VECTOR_BYTES * CHAR_BIT) == 0 && n * k >= LEAST_WEIGHTS &&
           max_i64(n, problem->row_bytes) < 1 << 28;
}

// ---- Chains ----

typedef struct {
    const GpuTarget *target;
    bool takes_producer;
} ChainSearch;

static bool accepts(const void *argument, const Group *group, const ChainParts *parts) {
    const ChainSearch *search = argument;
    StreamingProblem problem;
    if (!parts->count)
        return streaming_problem_of(group, search->target, &problem) &&
               dim_typical(problem.gemm.m) <= MOST_CHAINED_ROWS;
    const Group *last = parts->groups[0];
    StridedView operand;
    if (parts->groups[parts->count - 1]->kind != GROUP_MATMUL ||
        !group_operand(last, last->anchor->in[SIDE_A], &operand))
        return false;
    if (group->kind == GROUP_MATMUL)
        return parts->count < MAX_MATRICES && shape_same(&group->domain, &last->domain) &&
               group->sources[group->anchor->in[SIDE_A]->id] == last->sources[last->anchor->in[SIDE_A]->id];
    return search->takes_producer && group->ports[group->n_inputs].buffer == last->ports[operand.port].buffer;
}

static bool has_producer(const ChainParts *parts) { return parts->groups[parts->count - 1]->kind != GROUP_MATMUL; }

void streaming_find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    const GpuTarget *target = gpu_target(device);
    chains_search(schedule, &(ChainRule){2, MAX_MATRICES + 1, .accepts = accepts, .is_worthwhile = has_producer},
                  &(ChainSearch){target, true}, chains);
    chains_search(schedule, &(ChainRule){2, MAX_MATRICES, .accepts = accepts}, &(ChainSearch){target, false}, chains);
}
