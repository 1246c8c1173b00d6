// Inputs that a model is likely to take, for when the caller has given none.
#include "base/hash.h"
#include "precision/calibration_session.h"
#include "runtime/engine.h"

enum { SMALL_BATCH = 2, SMALL_SIZE = 32 };

// For each input, the length of the shortest axis that its values index; 0 if there is none.
static int64_t *find_index_bounds(Arena *arena, const Graph *g) {
    int64_t *bounds = NEW_ARRAY(arena, int64_t, g->inputs.count);
    const Node **sources = NEW_ARRAY(arena, const Node *, g->next_id);
    FOR_EACH_NODE (node, g) {
        const bool passes_on = dtype_is_integer(node->dtype) && (node->op == OP_MAP || op_has(node->op, IS_VIEW));
        sources[node->id] = node->op == OP_INPUT ? node : NULL;
        for (int i = 0; passes_on && i < (node->op == OP_GATHER ? 1 : node->n_in) && !sources[node->id]; i++)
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

Sample make_up_sample(Arena *arena, const CalibrationSession *session, const kiln_engine *engine, MadeUp kind,
                      bool is_small) {
    const int64_t *bounds = find_index_bounds(arena, session->model->main);
    const int count = kiln_engine_input_count(engine);
    kiln_tensor *tensors = NEW_ARRAY(arena, kiln_tensor, count);
    for (int i = 0; i < count; i++) {
        const kiln_tensor_info *info = kiln_engine_input(engine, i);
        int64_t min[KILN_MAX_RANK], max[KILN_MAX_RANK], *shape = NEW_ARRAY(arena, int64_t, KILN_MAX_RANK);
        require_success(kiln_engine_profile(engine, 0, info->name, min, shape, max));
        Dim elements = dim_of(1);
        for (int axis = 0; axis < info->rank; axis++) {
            if (is_small)
                shape[axis] =
                    max_i64(min[axis], min_i64(shape[axis], axis || info->rank == 1 ? SMALL_SIZE : SMALL_BATCH));
            elements = dim_times(elements, shape[axis]);
        }
        const size_t size = (size_t)dim_times(elements, dtype_size(info->dtype)).constant;
        void *data = arena_alloc_raw(arena, size);
        // Beyond these the values repeat, which is quicker. It is a prime, so that no two rows are alike.
        const int64_t distinct = min_i64(elements.constant, 65521);
        for (int64_t at = 0; at < distinct; at++) {
            const double unit = (double)(hash_word((uint64_t)i, (uint64_t)at) >> 11) * 0x1p-53;
            scalar_store(info->dtype, data, at,
                         scalar_from_double(info->dtype,
                                            made_up_value(info->dtype, kind, bounds[info - engine->tensors], unit)));
        }
        for (size_t done = (size_t)(distinct * dtype_size(info->dtype)); done < size; done *= 2)
            memcpy((char *)data + done, data, done < size - done ? done : size - done);
        tensors[i] = (kiln_tensor){info->name, info->dtype, info->rank, shape, data, size};
    }
    return (Sample){tensors, count};
}
