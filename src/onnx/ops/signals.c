#include "onnx/operators.h"

// ---- Fourier transforms, as products with a table of roots of unity ----

// A longer transform is split in two, if its length is known and has factors.
enum { LONGEST_DIRECT = 512 };

// `imaginary` is NULL for zero.
typedef struct {
    Node *real, *imaginary;
} Complex;

// exp(sign 2 pi i a b / length), for a and b along the two axes. The product is reduced first, to keep the angle exact.
static Complex roots(Graph *g, DType dtype, Dim rows, Dim columns, Dim length, double sign) {
    Node *products = build_mul(g, emit_positions(g, rows, 0, 2), emit_positions(g, columns, 1, 2));
    Node *turns = build_cast(g, build_binary(g, MAP_REM, products, emit_index(g, length)), KILN_FLOAT64);
    Node *angles = build_div(g, emit_times(g, turns, sign * 2 * M_PI), build_dim(g, KILN_FLOAT64, length));
    return (Complex){build_cast(g, build_unary(g, MAP_COS, angles), dtype),
                     build_cast(g, build_unary(g, MAP_SIN, angles), dtype)};
}

static Complex multiply(Graph *g, Node *(*product)(Graph *, Node *, Node *), Complex a, Complex b) {
    Complex y = {product(g, a.real, b.real), product(g, a.real, b.imaginary)};
    if (!a.imaginary)
        return y;
    return (Complex){build_sub(g, y.real, product(g, a.imaginary, b.imaginary)),
                     build_add(g, y.imaginary, product(g, a.imaginary, b.real))};
}

// Views x as [any, rows, columns], swaps the last two, and gives the result `shape`.
static Node *transpose_as(Graph *g, Node *x, Dim rows, Dim columns, const Shape *shape) {
    if (!x)
        return NULL;
    Dim any = dim_div(shape_elements(shape), dim_mul(rows, columns));
    return build_reshape(g, emit_swap_last(g, build_reshape(g, x, &SHAPE(any, rows, columns))), shape);
}

static Complex transpose_both(Graph *g, Complex x, Dim rows, Dim columns, Shape shape) {
    return (Complex){transpose_as(g, x.real, rows, columns, &shape),
                     transpose_as(g, x.imaginary, rows, columns, &shape)};
}

// The largest factor that a direct transform can take; 1 if the whole should be direct.
static int64_t splitting_factor(Dim length) {
    if (!dim_is_constant(length) || length.constant <= LONGEST_DIRECT)
        return 1;
    int64_t factor = min_i64((int64_t)sqrt((double)length.constant), LONGEST_DIRECT);
    while (length.constant % factor != 0)
        factor--;
    return factor;
}

// The first `bins` of the transform of x [any, rows, length] along its last axis.
static Complex transform(Graph *g, Complex x, Dim bins, double sign) {
    Dim any = size_of(x.real, 0), rows = size_of(x.real, 1), length = size_of(x.real, 2);
    Dim outer = dim_of(splitting_factor(length)), inner = dim_div(length, outer), signals = dim_mul(any, rows);
    DType dtype = x.real->dtype;
    if (dim_is(outer, 1))
        return multiply(g, build_matmul, x, roots(g, dtype, length, bins, length, sign));
    // Cooley and Tukey's step: transforms of the columns, a twist, and transforms of the rows.
    Complex y = transform(g, transpose_both(g, x, outer, inner, SHAPE(signals, inner, outer)), outer, sign);
    y = multiply(g, build_mul, y, roots(g, dtype, inner, outer, length, sign));
    y = transform(g, transpose_both(g, y, inner, outer, SHAPE(signals, outer, inner)), inner, sign);
    y = transpose_both(g, y, outer, inner, SHAPE(any, rows, length));
    return (Complex){build_slice_axis(g, y.real, 2, dim_of(0), bins),
                     build_slice_axis(g, y.imaginary, 2, dim_of(0), bins)};
}

// From a last axis of size 1 or 2.
static Complex split_parts(const OnnxCall *c, Node *x) {
    int last = rank_of(x) - 1;
    Dim parts = size_of(x, last);
    graph_require(c->g, dim_less_equal(parts, dim_of(2)), "the last size of a signal must be at most two", parts,
                  dim_of(2));
    x = emit_widen(c->g, x);
    Node *padded = build_pad_axis(c->g, x, last, dim_of(0), dim_sub(dim_of(2), parts), emit_number(c->g, x, 0));
    return (Complex){emit_pick(c->g, x, last, dim_of(0)),
                     dim_is(parts, 1) ? NULL : emit_pick(c->g, padded, last, dim_of(1))};
}

static Dim half_spectrum(Dim length) { return dim_plus(dim_div(length, dim_of(2)), 1); }

// In the inverse of a one-sided spectrum, each bin stands for its mirror image too, unless it is its own.
static Node *mirror_weights(Graph *g, Dim length) {
    Node *twice = emit_times(g, emit_positions(g, length, 0, 1), 2), *end = emit_index(g, length);
    Node *is_mirrored = emit_and(g, emit_is_positive(g, twice), emit_less(g, twice, end));
    return build_add(g, build_cast(g, emit_at_most(g, twice, end), KILN_INT64), build_cast(g, is_mirrored, KILN_INT64));
}

static Node *lower_dft(const OnnxCall *c) {
    Graph *g = c->g;
    call_float(c, 0);
    Node *x = call_ranked(c, 0, 2, MAX_RANK);
    int last = rank_of(x) - 1;
    Dim axis = c->opset < 20 ? dim_of(attr_int(c, "axis", 1)) : call_value(c, 2, INT64_MIN, dim_of(-2));
    axis = call_dynamic_axis(c, axis, rank_of(x));
    graph_require(g, dim_less(axis, dim_of(last)), "the axis must be before the last one", axis, dim_of(last));
    bool inverse = attr_int(c, "inverse", 0), onesided = attr_int(c, "onesided", 0), gives_real = inverse && onesided;
    Shape shape = x->shape;
    shape.rank = last;
    Shape around = shape_around(&shape, axis);
    Dim given = around.dims[1], length = call_value(c, 1, 1, gives_real ? dim_times(dim_plus(given, -1), 2) : given);
    graph_require(g, dim_less(dim_of(0), length), "the length of a transform must be above zero", length, dim_of(0));
    Dim bins = onesided && !inverse ? half_spectrum(length) : length;

    x = build_move_axis(g, emit_regroup(g, x, 0, last, &around), 1, 2);
    x = emit_widen(g, build_pad_axis(g, x, 2, dim_of(0), dim_sub(length, given), emit_number(g, x, 0)));
    if (gives_real)
        x = build_mul(g, x, emit_align(g, build_cast(g, mirror_weights(g, length), x->dtype), 2, rank_of(x)));
    Complex spectrum = transform(g, split_parts(c, x), bins, inverse ? 1 : -1);
    Node *y = emit_stack(g, (Node *[]){spectrum.real, spectrum.imaginary}, gives_real ? 1 : 2, 3);
    if (inverse)
        y = build_div(g, y, build_dim(g, y->dtype, length));
    for (int i = 0; i < last; i++)
        shape.dims[i] = choose_size(dim_equals(axis, dim_of(i)), bins, shape.dims[i]);
    return emit_regroup(g, build_move_axis(g, call_narrow(c, y), 2, 1), 0, 3, &shape);
}

static Node *lower_stft(const OnnxCall *c) {
    enum { SIGNAL, STEP, WINDOW, LENGTH };
    Graph *g = c->g;
    call_float(c, SIGNAL);
    Node *x = call_ranked(c, SIGNAL, 2, 3), *window = call_optional(c, WINDOW) ? call_ranked(c, WINDOW, 1, 1) : NULL;
    x = emit_align(g, x, 0, 3); // PyTorch leaves out the last axis of a real signal
    Dim samples = size_of(x, 1), step = call_value(c, STEP, 1, dim_of(1));
    Dim length = call_value(c, LENGTH, 1, window ? size_of(window, 0) : samples);
    graph_require(g, dim_less(dim_of(0), dim_min(step, length)), "a frame's step and length must be above zero", step,
                  length);
    graph_require(g, dim_less_equal(length, samples), "a frame's length must be at most the signal's", length, samples);
    Dim frames = dim_plus(dim_div(dim_sub(samples, length), step), 1);
    Node *places = build_add(g, build_mul(g, emit_positions(g, frames, 0, 2), emit_index(g, step)),
                             emit_positions(g, length, 1, 2));
    x = emit_widen(g, build_take(g, x, places, 1, INDEX_TRUSTED));
    if (window)
        x = build_mul(g, x, build_reshape(g, window, &SHAPE(length, dim_of(1))));
    Complex spectrum = transform(g, split_parts(c, x), attr_int(c, "onesided", 1) ? half_spectrum(length) : length, -1);
    return call_narrow(c, emit_stack(g, (Node *[]){spectrum.real, spectrum.imaginary}, 2, 3));
}

// ---- Windows and filters ----

typedef enum { HANN, HAMMING, BLACKMAN } WindowKind;

static Node *lower_window(const OnnxCall *c) {
    static const double terms[][3] = {
        [HANN] = {0.5, 0.5}, [HAMMING] = {25.0 / 46, 21.0 / 46}, [BLACKMAN] = {0.42, 0.5, 0.08}};
    Graph *g = c->g;
    const double *a = terms[c->rule->variant];
    double chosen[3] = {attr_float(c, "alpha", 0.54F), attr_float(c, "beta", 0.46F)};
    if (c->rule->variant == HAMMING && c->opset >= 29)
        a = chosen;
    Dim size = call_shape(c, call_values_of(c, emit_scalar(g, call_input(c, 0)), 0)).dims[0];
    Node *period = build_dim(g, KILN_FLOAT64, dim_plus(size, attr_int(c, "periodic", 1) ? 0 : -1));
    Node *angles =
        build_div(g, emit_times(g, build_cast(g, emit_positions(g, size, 0, 1), KILN_FLOAT64), 2 * M_PI), period);
    Node *y = emit_plus(g, emit_times(g, build_unary(g, MAP_COS, angles), -a[1]), a[0]);
    if (a[2] != 0)
        y = build_add(g, y, emit_times(g, build_unary(g, MAP_COS, emit_times(g, angles, 2)), a[2]));
    return build_cast(g, y, attr_dtype(c, "output_datatype", KILN_FLOAT32));
}

static Node *lower_mel_weights(const OnnxCall *c) {
    enum { BANDS, LENGTH, RATE, LOWEST, HIGHEST };
    const double corner_hertz = 700; // a pitch in mels is proportional to log(1 + hertz / 700)
    Graph *g = c->g;
    Dim sizes[] = {call_value(c, BANDS, 0, dim_of(0)), call_value(c, LENGTH, 0, dim_of(0))};
    Dim bands = call_shape(c, (DimList){sizes, COUNT(sizes)}).dims[0], length = sizes[1];
    Node *ends[2];
    for (int i = 0; i < 2; i++)
        ends[i] = build_unary(g, MAP_LOG1P,
                              build_binary_with(g, MAP_DIV, call_scalar(c, LOWEST + i, KILN_FLOAT64, 0), corner_hertz));
    Dim count = dim_plus(bands, 2);
    Node *step = build_div(g, build_sub(g, ends[1], ends[0]), build_dim(g, KILN_FLOAT64, count));
    Node *pitches =
        build_add(g, build_mul(g, build_cast(g, emit_positions(g, count, 0, 1), KILN_FLOAT64), step), ends[0]);
    Node *hertz = emit_times(g, build_unary(g, MAP_EXPM1, pitches), corner_hertz);
    Node *edges = build_mul(g, hertz, build_dim(g, KILN_FLOAT64, dim_plus(length, 1)));
    edges = build_unary(g, MAP_FLOOR, build_div(g, edges, call_scalar(c, RATE, KILN_FLOAT64, 1)));
    Node *bins = build_cast(g, emit_positions(g, half_spectrum(length), 0, 2), KILN_FLOAT64);
    Node *peaks = build_slice_axis(g, edges, 0, dim_of(1), bands), *offsets = build_sub(g, bins, peaks);
    Node *feet = build_select(g, emit_is_negative(g, offsets), build_slice_axis(g, edges, 0, dim_of(0), bands),
                              build_slice_axis(g, edges, 0, dim_of(2), bands));
    Node *widths = build_binary_with(g, MAP_MAX, build_unary(g, MAP_ABS, build_sub(g, feet, peaks)), 1);
    Node *y =
        build_binary_with(g, MAP_MAX, emit_one_minus(g, build_div(g, build_unary(g, MAP_ABS, offsets), widths)), 0);
    return build_cast(g, y, attr_dtype(c, "output_datatype", KILN_FLOAT32));
}

static const OnnxRule rules[] = {
    {"BlackmanWindow", 17, {1, 1}, lower_window, BLACKMAN},
    {"DFT", 17, {1, 2}, lower_dft},
    {"DFT", 20, {1, 3}, lower_dft, .note = "A length that is dynamic or prime takes quadratic time."},
    {"HammingWindow", 17, {1, 1}, lower_window, HAMMING},
    {"HannWindow", 17, {1, 1}, lower_window, HANN},
    {"MelWeightMatrix", 17, {5, 5}, lower_mel_weights},
    {"STFT", 17, {2, 4}, lower_stft},
};

const OnnxFamily onnx_signals = {"Signals", rules, COUNT(rules)};
