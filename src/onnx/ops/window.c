#include "onnx/ops/window.h"

void attr_per_axis(const OnnxCall *c, const char *name, int count, int64_t least, int64_t fallback, int64_t *values) {
    IntList listed = attr_ints(c, name);
    if (listed.count != count && (listed.count > 0 || fallback < least))
        call_fail(c, "attribute \"%s\" has %d values, but needs %d", name, listed.count, count);
    for (int i = 0; i < count; i++) {
        values[i] = listed.count ? listed.items[i] : fallback;
        if (values[i] < least || values[i] > INT32_MAX)
            call_fail(c, "attribute \"%s\" has the value %lld, which is not from %lld to %d", name,
                      (long long)values[i], (long long)least, INT32_MAX);
    }
}

Sliding sliding_read(const OnnxCall *c, int rank, const Dim *size) {
    if (rank < 1 || rank > MAX_WINDOW_RANK)
        graph_fail(c->g, KILN_UNSUPPORTED, "a window has %d axes, but must have 1 to %d", rank, MAX_WINDOW_RANK);
    Sliding sliding = {.window.rank = rank};
    Window *window = &sliding.window;
    sliding.auto_pad = attr_choice(c, "auto_pad", CHOICES("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"));
    int64_t pads[2 * MAX_WINDOW_RANK] = {0};
    if (sliding.auto_pad == PADS_EXPLICIT)
        attr_per_axis(c, "pads", 2 * rank, 0, 0, pads);
    attr_per_axis(c, "strides", rank, 1, 1, window->stride);
    attr_per_axis(c, "dilations", rank, 1, 1, window->dilation);
    bool is_listed = !size || attr_ints(c, "kernel_shape").count > 0;
    if (is_listed)
        attr_per_axis(c, "kernel_shape", rank, 1, 0, window->size);
    for (int i = 0; i < rank; i++) {
        if (!is_listed)
            window->size[i] = call_static(c, size[i], "the size of a window");
        window->before[i] = dim_of(pads[i]);
        sliding.after[i] = dim_of(pads[rank + i]);
    }
    return sliding;
}

Dim window_span(const Window *window, int axis) {
    return dim_plus(dim_times(dim_of(window->size[axis] - 1), window->dilation[axis]), 1);
}

static void sliding_fit(const OnnxCall *c, Sliding *sliding, const Dim *input) {
    Window *window = &sliding->window;
    bool rounds_up = attr_int(c, "ceil_mode", 0);
    for (int i = 0; i < window->rank; i++) {
        Dim stride = dim_of(window->stride[i]), span = window_span(window, i);
        if (sliding->auto_pad >= PADS_SAME_UPPER) {
            sliding->positions[i] = dim_div_up(input[i], stride);
            Dim reach = dim_add(dim_mul(dim_plus(sliding->positions[i], -1), stride), span);
            Dim total = dim_max(dim_sub(reach, input[i]), dim_of(0));
            window->before[i] = dim_div(dim_plus(total, sliding->auto_pad == PADS_SAME_LOWER), dim_of(2));
            sliding->after[i] = dim_sub(total, window->before[i]);
            continue;
        }
        Dim starts = dim_add(input[i], window->before[i]), room = dim_sub(dim_add(starts, sliding->after[i]), span);
        sliding->positions[i] = dim_plus(dim_div(room, stride), 1);
        if (rounds_up) // but no window may start in the padding at the end
            sliding->positions[i] = dim_div_up(dim_min(dim_add(room, stride), starts), stride);
    }
}

Sliding sliding_over(const OnnxCall *c, const Node *x, const Dim *size) {
    Sliding sliding = sliding_read(c, rank_of(x) - 2, size);
    sliding_fit(c, &sliding, x->shape.dims + 2);
    return sliding;
}

Node *sliding_taps(Graph *g, const Sliding *sliding, int axis) {
    const Window *window = &sliding->window;
    int rank = 2 * window->rank;
    Node *starts = emit_times(g, emit_positions(g, sliding->positions[axis], axis, rank), (double)window->stride[axis]);
    Node *taps = emit_positions(g, dim_of(window->size[axis]), window->rank + axis, rank);
    return build_sub(g, build_add(g, starts, emit_times(g, taps, (double)window->dilation[axis])),
                     emit_index(g, window->before[axis]));
}
