#include "ir/magnitude.h"

#include "base/snapshot.h"

#include <float.h>

// So that a large model is never in memory all at once.
enum { LEAST_RELEASED_BYTES = 4 << 20 };

// All the weights of a model may pass through here, so this loop is one that compilers vectorise.
static bool floats_within(const char *data, int64_t count, float least, float most) {
    int outside = 0;
    for (int64_t i = 0; i < count; i++) {
        float value;
        memcpy(&value, data + i * (int64_t)sizeof value, sizeof value);
        outside |= (value != 0) & !((fabsf(value) >= least) & (fabsf(value) <= most));
    }
    return !outside;
}

// The magnitudes of a 16-bit float rise with its bits. Gives the bits of the first that is above `bound`.
static int first_above(DType dtype, double bound) {
    int low = 0, high = INT16_MAX;
    while (low < high) {
        const uint16_t middle = (uint16_t)((low + high) / 2);
        if (scalar_load(dtype, &middle, 0).f <= bound)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool halves_within(const char *data, int64_t count, int first, int end) {
    int outside = 0;
    for (int64_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, data + i * (int64_t)sizeof bits, sizeof bits);
        const int magnitude = bits & INT16_MAX;
        outside |= (magnitude != 0) & ((magnitude < first) | (magnitude >= end));
    }
    return !outside;
}

static bool run_within(DType dtype, const char *data, int64_t count, double least, double most) {
    if (dtype == KILN_FLOAT32)
        return floats_within(data, count, (float)least, (float)fmin(most, FLT_MAX));
    if (dtype_size(dtype) == 2)
        return halves_within(data, count, first_above(dtype, nextafter(least, -1)), first_above(dtype, most));
    for (int64_t i = 0; i < count; i++) {
        const double magnitude = fabs(scalar_load(dtype, data, i).f);
        if (magnitude != 0 && !(magnitude >= least && magnitude <= most))
            return false;
    }
    return true;
}

static bool elements_within(DType dtype, const char *data, int64_t count, double least, double most) {
    enum { RUN = 1 << 16 };
    for (int64_t first = 0; first < count; first += RUN)
        if (!run_within(dtype, data + first * dtype_size(dtype), min_i64(RUN, count - first), least, most))
            return false;
    return true;
}

bool constant_within(const Graph *g, const Node *node, double least, double most) {
    while (node->op == OP_RESHAPE || node->op == OP_TRANSPOSE || node->op == OP_BROADCAST)
        node = node->in[0];
    if (!node->is_constant || !dtype_is_float(node->dtype))
        return false;
    const int64_t count = shape_elements(&node->shape).constant;
    if (node->op == OP_CONSTANT) {
        const bool is_within = elements_within(node->dtype, node->attrs.data, count, least, most);
        if (count * dtype_size(node->dtype) >= LEAST_RELEASED_BYTES)
            snapshot_release_pages((Bytes){node->attrs.data, (size_t)(count * dtype_size(node->dtype))});
        return is_within;
    }
    Arena *scratch = arena_scratch();
    void *data = arena_alloc(scratch, (size_t)count, (size_t)dtype_size(node->dtype));
    g->model->evaluate(node, data, g->model->threads, g->model->log);
    const bool is_within = elements_within(node->dtype, data, count, least, most);
    arena_destroy(scratch);
    return is_within;
}
