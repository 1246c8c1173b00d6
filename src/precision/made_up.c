// Inputs that a model is likely to take, for when the caller has given none.
#include "base/hash.h"
#include "precision/calibration_session.h"
#include "runtime/engine.h"

enum { SMALL_BATCH = 2 };

// For each input, the length of the shortest axis that its values index; 0 if there is none.
static int64_t *find_index_bounds(Arena *arena, const Graph *g) {
    int64_t *bounds = NEW_ARRAY(arena, int64_t, g->inputs.count);
    const Node **sources = NEW_ARRAY(arena, const Node *, g->next_id);
    FOR_EACH_NODE (node, g) {
        const bool passes_on = dtype_is_integer(node->dtype) && (node->op == OP_MAP || op_has(node->op, IS_VIEW));
        sources[node->id] = node->op == OP_INPUT ? node : NULL;
        // What is subtracted from an index, such as a prompt's padding, is none itself.
        const int operands = node->op == OP_GATHER || node_is_map(node, MAP_SUB) ? 1 : node->n_in;
        for (int i = 0; passes_on && i < operands && !sources[node->id]; i++)
            sources[node->id] = sources[node->in[i]->id];
        for (int i = 1; node->op == OP_GATHER && i < node->n_in; i++) {
            const Node *input = sources[node->in[i]->id];
            const Dim length = node->in[0]->shape.dims[i - 1];
            int64_t *bound = input && dim_is_constant(length) ? &bounds[input->attrs.index] : NULL;
            if (bound && (!*bound || length.constant < *bound))
                *bound = length.constant;
        }
    }
    return bounds;
}

static double made_up_value(DType dtype, MadeUp kind, int64_t bound, double unit) {
    if (dtype_is_float(dtype))
        return (2 * unit - 1) * sqrt(3); // the variance is 1
    if (dtype == KILN_BOOL)
        return kind != MADE_UP_ZEROS;
    if (dtype_size(dtype) == 1 && !bound && kind == MADE_UP_RANDOM)
        bound = dtype_highest(dtype).i + 1; // pixels
    // Any other that indexes nothing is taken for a mask or a length.
    return !bound || kind == MADE_UP_ONES ? 1 : kind == MADE_UP_ZEROS ? 0 : floor(unit * (double)bound);
}

// Whether some input of several axes has this size first.
static bool is_batch(const Graph *g, Dim size) {
    const Symbol *symbol = dim_as_symbol(size);
    for (int i = 0; symbol && i < g->inputs.count; i++) {
        const Shape *shape = &g->inputs.items[i]->shape;
        const Symbol *first = shape->rank > 1 ? dim_as_symbol(shape->dims[0]) : NULL;
        if (first && (first == symbol || symbols_are_namesakes(first, symbol)))
            return true;
    }
    return false;
}

// Without data, which for a state stands for zeros. Its name outlasts the engine.
static kiln_tensor tensor_for(Arena *arena, const Graph *g, const kiln_engine *engine, int input, int64_t most) {
    const kiln_tensor_info *info = &engine->tensors[input];
    int64_t min[KILN_MAX_RANK], max[KILN_MAX_RANK], *shape = NEW_ARRAY(arena, int64_t, KILN_MAX_RANK);
    require_success(kiln_engine_profile(engine, 0, info->name, min, shape, max));
    Dim size = dim_of(dtype_size(info->dtype));
    for (int axis = 0; axis < info->rank; axis++) {
        const bool is_cut = most != TUNED_SIZES && is_batch(g, g->inputs.items[input]->shape.dims[axis]);
        shape[axis] = clamp_i64(is_cut ? min_i64(most, SMALL_BATCH) : most, min[axis], shape[axis]);
        size = dim_times(size, shape[axis]);
    }
    return (kiln_tensor){
        arena_format(arena, "%s", info->name), info->dtype, info->rank, shape, NULL, (size_t)size.constant};
}

static void fill(Arena *arena, kiln_tensor *tensor, int seed, MadeUp kind, int64_t bound) {
    const DType dtype = tensor->dtype;
    const size_t size = tensor->size;
    void *data = arena_alloc_raw(arena, size);
    // Beyond these the values repeat, which is quicker. It is a prime, so that no two rows are alike.
    const int64_t distinct = min_i64((int64_t)size / dtype_size(dtype), 65521);
    for (int64_t at = 0; at < distinct; at++) {
        const double unit = (double)(hash_word((uint64_t)seed, (uint64_t)at) >> 11) * 0x1p-53;
        scalar_store(dtype, data, at, scalar_from_double(dtype, made_up_value(dtype, kind, bound, unit)));
    }
    for (size_t done = (size_t)(distinct * dtype_size(dtype)); done < size; done *= 2)
        memcpy((char *)data + done, data, done < size - done ? done : size - done);
    tensor->data = data;
}

Sample make_up_sample(Arena *arena, const CalibrationSession *session, const kiln_engine *engine, MadeUp kind,
                      int64_t most) {
    const int64_t *bounds = find_index_bounds(arena, session->model->main);
    kiln_tensor *tensors = NEW_ARRAY(arena, kiln_tensor, engine->n_inputs);
    int count = 0;
    for (int i = 0; i < engine->n_inputs; i++) {
        // A state of indices, such as a generator's tokens, is made up like an input.
        const bool stays_zero = model_state_at(session->model, i) && !bounds[i];
        if (stays_zero && most != TUNED_SIZES)
            continue;
        tensors[count] = tensor_for(arena, session->model->main, engine, i, most);
        if (!stays_zero)
            fill(arena, &tensors[count], i, kind, bounds[i]);
        count++;
    }
    return (Sample){tensors, count};
}
