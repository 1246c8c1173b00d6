#include "cuda/gemm/packing.h"

#include "base/scalar.h"
#include "base/threads.h"
#include "cuda/gemm/gemm_chains.h"

enum { WIDEST_TILE = 256, SHORTEST_RUN = 2, TASK_PLACES = 64, LEAST_SHARED_BYTES = 1 << 20 };

// Where the weights lie before they are packed, in elements.
typedef struct {
    int64_t port, offset, matrices, columns, depth, joins_halves, is_split, column_stride, depth_stride;
    int64_t batch_rank, batch_sizes[MAX_RANK], batch_strides[MAX_RANK];
} DenseWeights;

static bool find_weights(const GemmProblem *problem, DenseWeights *weights) {
    const Gemm *gemm = &problem->gemm;
    const Node *operand = gemm->node->in[SIDE_B];
    StridedView view;
    if (gemm->node->attrs.gemm.shares_weights || !group_operand(problem->group, operand, &view) ||
        !problem->group->ports[view.port].is_constant || !dim_is_constant(view.offset) || !dim_is_constant(gemm->n) ||
        !dim_is_constant(gemm->k) || dim_is(gemm->k, 0))
        return false;
    for (const Node *node = operand; node; node = node->n_in ? node->in[0] : NULL)
        if (!only_user(problem->group, node))
            return false;
    *weights = (DenseWeights){view.port,        view.offset.constant, 1,
                              gemm->n.constant, gemm->k.constant,     problem->joins_halves,
                              problem->is_split};
    if (gemm->node->op == OP_CONV) {
        weights->column_stride = weights->depth;
        weights->depth_stride = weights->batch_rank = 1;
        weights->matrices = weights->batch_sizes[0] = gemm->batch.constant;
        weights->batch_strides[0] = weights->columns * weights->depth;
        return true;
    }
    const int batch_rank = operand->shape.rank - 2;
    bool is_shared = true;
    for (int axis = 0; axis < operand->shape.rank; axis++) {
        if (!dim_is_constant(view.strides[axis]))
            return false;
        is_shared &= axis >= batch_rank || dim_is(view.strides[axis], 0) || dim_is(operand->shape.dims[axis], 1);
        weights->batch_sizes[axis] = operand->shape.dims[axis].constant;
        weights->batch_strides[axis] = view.strides[axis].constant;
    }
    weights->column_stride = view.strides[batch_rank].constant;
    weights->depth_stride = view.strides[batch_rank + 1].constant;
    if (is_shared)
        return true;
    weights->batch_rank = batch_rank;
    weights->matrices = gemm->batch.constant;
    // Matrices that are partly broadcast would be stored many times over.
    return dim_is_constant(gemm->batch) && weights->matrices * weights->columns * weights->depth <=
                                               port_span(&problem->group->ports[view.port]).constant;
}

static DenseWeights weights_of(const GemmProblem *problem) {
    DenseWeights weights = {0};
    const bool found = find_weights(problem, &weights);
    assert(found);
    (void)found;
    return weights;
}

bool weights_can_be_packed(const GemmProblem *problem) {
    DenseWeights weights;
    return find_weights(problem, &weights);
}

int weights_port(const GemmProblem *problem) { return (int)weights_of(problem).port; }

static int64_t panel_columns(const DenseWeights *weights, WeightOrder order) {
    return order.panel == ONE_PANEL ? round_up(max_i64(weights->columns, 1), THREADS_IN_ROW * order.run) : order.panel;
}

void weights_define(Prelude *prelude, const GemmProblem *problem, int run) {
    DenseWeights weights = {0};
    prelude_int(prelude, "PACKED", find_weights(problem, &weights));
    prelude_int(prelude, "B_PORT", weights.port);
    prelude_int(prelude, "PACKED_COLUMNS", panel_columns(&weights, (WeightOrder){.run = run}));
    prelude_int(prelude, "SHARED_WEIGHTS", weights.matrices == 1);
}

static size_t packed_size(const DenseWeights *weights, WeightOrder order) {
    const int64_t rows = weights->matrices * round_up(weights->columns, panel_columns(weights, order)) * order.slices;
    return (size_t)((rows + (order.panel == ONE_PANEL ? WIDEST_TILE : 0)) *
                    packed_row_bytes(weights->is_split, order.row_bytes));
}

static Packing packing_of(DenseWeights weights, WeightOrder order) {
    weights.port = 0;
    Key format = {0};
    key_put_bytes(&format, &order, sizeof order);
    key_put_bytes(&format, &weights, sizeof weights);
    return (Packing){packed_size(&weights, order), key_digest(&format)};
}

void weights_request(Kernel *kernel, const GemmProblem *problem, WeightOrder order) {
    const DenseWeights weights = weights_of(problem);
    kernel->packings[weights.port] = packing_of(weights, order);
}

bool weights_fit(const Proposals *proposals, const GemmProblem *problem, WeightOrder order, int32_t *run) {
    if (!proposals->packings)
        return true;
    const DenseWeights weights = weights_of(problem);
    for (const int64_t shortest = problem->span ? order.run : SHORTEST_RUN; order.run >= shortest; order.run /= 2)
        if (packing_same(packing_of(weights, order), proposals->packings[weights.port])) {
            *run = (int32_t)order.run;
            return true;
        }
    return false;
}

// The tensor cores give thread q of four the columns 2q and 2q + 1 of each 8. This makes `run` of those neighbours.
static int64_t column_at(int64_t place, int64_t run) {
    const int64_t within = place % (4 * run);
    return place - within + within % 8 / 2 * run + within / 8 * 2 + within % 2;
}

// Runs of the two halves of the columns take turns.
static int64_t column_of_halves(int64_t place, int64_t columns, int64_t run) {
    const int64_t length = THREADS_IN_ROW * run;
    return place / length % 2 * (columns / 2) + place / length / 2 * length + place % length;
}

// As swizzle() in cuda/primitives/tiles.cuh.
static int64_t swizzled(int64_t offset, int64_t row_bytes) {
    return offset ^ (offset >> 7 & (row_bytes / 16 - 1)) << 4;
}

static void round_to_tf32(uint32_t *values, size_t count) {
    const uint32_t exponent = 0x7f800000, dropped = 0x1fff;
    for (size_t i = 0; i < count; i++)
        if ((values[i] & exponent) != exponent)
            values[i] = (values[i] + dropped / 2 + 1) & ~dropped;
}

// `from` is the column's first element, and `to` the first slice of its panel.
static void pack_column(const DenseWeights *weights, WeightOrder order, int64_t element, const char *from, char *to,
                        int64_t place) {
    const int64_t channels = weights->depth / order.taps, chunk = VECTOR_BYTES / element;
    const int64_t tap_slices = divide_up(channels * element, order.row_bytes), stride = weights->depth_stride * element;
    for (int64_t tap = 0; tap < order.taps; tap++)
        for (int64_t channel = 0; channel < channels; channel += chunk) {
            const int64_t slice = tap * tap_slices + channel * element / order.row_bytes;
            const int64_t offset = place * order.row_bytes + channel * element % order.row_bytes;
            char *target = to + slice * order.panel * order.row_bytes + swizzled(offset, order.row_bytes);
            const char *source = from + (tap * channels + channel) * stride;
            if (stride == element && channel + chunk <= channels)
                memcpy(target, source, VECTOR_BYTES);
            else
                for (int64_t i = 0; i < min_i64(chunk, channels - channel); i++)
                    memcpy(target + i * element, source + i * stride, (size_t)element);
        }
}

static void split_weight(float weight, uint16_t *terms) {
    float rest = weight * 0x1p16F;
    for (int i = 0; i < SPLIT_TERMS; i++) {
        terms[i] = (uint16_t)bfloat_encode(rest);
        rest -= bfloat_decode(terms[i]);
    }
    if (rest != 0) {
        terms[0] = (uint16_t)bfloat_encode(NAN);
        memcpy(terms + 1, &weight, sizeof weight);
    }
}

// The same as terms. Of every 16 depths, d and d + 8 are a pair.
static void pack_split_column(const DenseWeights *weights, WeightOrder order, const float *from, char *to,
                              int64_t place) {
    const int64_t channels = weights->depth / order.taps, row_bytes = order.row_bytes / 2, slice_depth = row_bytes / 2;
    const int64_t slice_bytes = order.panel * packed_row_bytes(weights->is_split, order.row_bytes);
    const int64_t row_start = (place / 8 * 8 * SPLIT_TERMS + place % 8) * row_bytes;
    for (int64_t tap = 0; tap < order.taps; tap++)
        for (int64_t first = 0; first < channels; first += slice_depth, to += slice_bytes)
            for (int64_t depth = 0; depth < min_i64(slice_depth, channels - first); depth++) {
                const int64_t position = depth / SPLIT_DEPTH * SPLIT_DEPTH + depth % 8 * 2 + depth / 8 % 2;
                char *target = to + swizzled(row_start + position * 2, row_bytes);
                uint16_t terms[SPLIT_TERMS];
                split_weight(from[(tap * channels + first + depth) * weights->depth_stride], terms);
                for (int64_t i = 0; i < SPLIT_TERMS; i++)
                    memcpy(target + i * 8 * row_bytes, &terms[i], sizeof *terms);
            }
}

typedef struct {
    DenseWeights weights;
    WeightOrder order;
    int64_t element, panels, tasks_per_panel; // the panels of one matrix
    const char *dense;
    char *packed;
} Packer;

static void pack_places(void *argument, int64_t task, int worker) {
    (void)worker;
    const Packer *packer = argument;
    const DenseWeights *weights = &packer->weights;
    const WeightOrder order = packer->order;
    const int64_t panel = task / packer->tasks_per_panel, first = task % packer->tasks_per_panel * TASK_PLACES;
    int64_t offset = weights->offset, rest = panel / packer->panels;
    for (int64_t axis = weights->batch_rank - 1; axis >= 0; rest /= weights->batch_sizes[axis--])
        offset += rest % weights->batch_sizes[axis] * weights->batch_strides[axis];
    for (int64_t place = first; place < min_i64(first + TASK_PLACES, order.panel); place++) {
        int64_t column = panel % packer->panels * order.panel + column_at(place, order.run);
        if (weights->joins_halves)
            column = column_of_halves(column, weights->columns, order.run);
        if (column >= weights->columns)
            continue;
        const char *from = packer->dense + (offset + column * weights->column_stride) * packer->element;
        char *to =
            packer->packed + panel * order.slices * order.panel * packed_row_bytes(weights->is_split, order.row_bytes);
        if (weights->is_split)
            pack_split_column(weights, order, (const float *)from, to, place);
        else
            pack_column(weights, order, packer->element, from, to, place);
    }
}

void weights_pack(const Kernel *kernel, const GemmProblem *problem, WeightOrder order, const void *dense,
                  void *packed) {
    const DenseWeights weights = weights_of(problem);
    const size_t size = packed_size(&weights, order);
    order.panel = panel_columns(&weights, order);
    Packer packer = {
        weights, order, problem->element, divide_up(weights.columns, order.panel), divide_up(order.panel, TASK_PLACES),
        dense,   packed};
    parallel_for(size < LEAST_SHARED_BYTES ? 1 : kernel->device->threads,
                 weights.matrices * packer.panels * packer.tasks_per_panel, pack_places, &packer);
    if (problem->dtype == KILN_FLOAT32 && !problem->is_split)
        round_to_tf32(packed, size / sizeof(uint32_t));
}
