// Operators that read an image at computed places.
#include "onnx/operators.h"
#include "onnx/ops/window.h"

enum { MAX_TAPS = 4, MAX_SAMPLED_AXES = 4 };

// The neighbours of each sample along one axis. One that is not `inside` counts as zero.
typedef struct {
    int count;
    Node *index[MAX_TAPS], *weight[MAX_TAPS], *inside[MAX_TAPS];
} Taps;

typedef enum { OUTSIDE_ZEROS, OUTSIDE_BORDER, OUTSIDE_REFLECTION } Outside;

// How coordinates map to one axis of the image.
typedef struct {
    Dim size;
    Outside outside;
    bool corners; // reflection is about the outer pixels' centers, not their edges
} Ruler;

static Node *like(Graph *g, const Node *x, Dim value) { return build_dim(g, x->dtype, value); }

static Node *clamp_to_axis(Graph *g, Node *at, Dim size) {
    return emit_min(g, build_binary_with(g, MAP_MAX, at, 0), like(g, at, dim_plus(size, -1)));
}

static Node *fold_inside(Graph *g, const Ruler *ruler, Node *at) {
    if (ruler->outside != OUTSIDE_REFLECTION)
        return clamp_to_axis(g, at, ruler->size);
    double margin = ruler->corners ? 0 : 0.5;
    Node *period = like(g, at, dim_max(dim_times(dim_plus(ruler->size, -ruler->corners), 2), dim_of(1)));
    Node *phase = build_binary(g, MAP_REM, build_unary(g, MAP_ABS, emit_plus(g, at, margin)), period);
    return clamp_to_axis(g, emit_plus(g, emit_min(g, phase, build_sub(g, period, phase)), -margin), ruler->size);
}

// One tap is the nearest pixel, two interpolate linearly, and four cubically.
static Taps find_taps(Graph *g, const Ruler *ruler, Node *at, int count) {
    const double cubic_a = -0.75;
    Taps taps = {count};
    if (count < MAX_TAPS && ruler->outside != OUTSIDE_ZEROS)
        at = fold_inside(g, ruler, at);
    Node *first =
        count == 1 ? build_unary(g, MAP_ROUND, at) : emit_plus(g, build_unary(g, MAP_FLOOR, at), count > 2 ? -1 : 0);
    for (int i = 0; i < count; i++) {
        Node *place = emit_plus(g, first, i), *distance = build_unary(g, MAP_ABS, build_sub(g, at, place));
        taps.weight[i] = count == 1   ? emit_number(g, at, 1)
                         : count == 2 ? emit_one_minus(g, distance)
                                      : emit_cubic_weight(g, distance, cubic_a);
        taps.inside[i] =
            ruler->outside == OUTSIDE_ZEROS ? emit_in_range(g, place, ruler->size) : build_int(g, KILN_BOOL, 1);
        place = count < MAX_TAPS ? clamp_to_axis(g, place, ruler->size) : fold_inside(g, ruler, place);
        taps.index[i] = build_cast(g, place, KILN_INT64);
    }
    return taps;
}

// Combines the weighted neighbours with `map`. x is [N, C, spatial...], and `taps` has an entry for each spatial axis.
static Node *sample(Graph *g, Node *x, Node *image, Node *channel, const Taps *taps, MapOp map) {
    int spatial = rank_of(x) - 2, combinations = 1;
    for (int i = 0; i < spatial; i++)
        combinations *= taps[i].count;
    Node *result = NULL, *indices[MAX_RANK] = {image, channel};
    for (int combination = 0; combination < combinations; combination++) {
        Node *weight = NULL, *inside = NULL;
        for (int i = spatial - 1, rest = combination; i >= 0; rest /= taps[i--].count) {
            int tap = rest % taps[i].count;
            indices[2 + i] = taps[i].index[tap];
            weight = weight ? build_mul(g, weight, taps[i].weight[tap]) : taps[i].weight[tap];
            inside = inside ? emit_and(g, inside, taps[i].inside[tap]) : taps[i].inside[tap];
        }
        Node *term = build_gather(g, x, indices, INDEX_TRUSTED);
        if (combinations > 1)
            term = build_mul(g, build_cast(g, term, weight->dtype), weight);
        term = emit_where(g, inside, term, 0);
        result = result ? build_binary(g, map, result, term) : term;
    }
    return result;
}

static Node *lower_grid_sample(const OnnxCall *c) {
    static const int tap_counts[] = {2, 2, 1, 4, 4};
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 3, 2 + MAX_SAMPLED_AXES);
    int rank = rank_of(x), spatial = rank - 2;
    call_float(c, 1);
    Node *grid = emit_widen(g, call_ranked(c, 1, rank, rank));
    call_require_equal(c, size_of(grid, -1), dim_of(spatial),
                       "the numbers of coordinates and of image axes must be equal");
    call_require_equal(c, size_of(grid, 0), size_of(x, 0), "the batch sizes must be equal");
    int count = tap_counts[attr_choice(c, "mode", CHOICES("linear", "bilinear", "nearest", "cubic", "bicubic"))];
    Taps taps[MAX_SAMPLED_AXES];
    for (int i = 0; i < spatial; i++) {
        Ruler ruler = {size_of(x, 2 + i), attr_choice(c, "padding_mode", CHOICES("zeros", "border", "reflection")),
                       attr_int(c, "align_corners", 0)};
        Node *at = build_unsqueeze(g, emit_pick(g, grid, rank - 1, dim_of(spatial - 1 - i)), axis_bit(1));
        at = build_mul(g, emit_plus(g, at, 1), like(g, at, dim_plus(ruler.size, -ruler.corners)));
        taps[i] = find_taps(g, &ruler, emit_times(g, emit_plus(g, at, ruler.corners ? 0 : -1), 0.5), count);
    }
    return call_narrow(c, sample(g, x, emit_positions(g, size_of(x, 0), 0, rank),
                                 emit_positions(g, size_of(x, 1), 1, rank), taps, MAP_ADD));
}

static Node *lower_affine_grid(const OnnxCall *c) {
    Graph *g = c->g;
    Node *theta = emit_widen(g, call_ranked(c, 0, 3, 3));
    Shape size = call_shape(c, call_values(c, 1, NULL, 0));
    int rank = size.rank, spatial = rank - 2;
    if (spatial != 2 && spatial != 3)
        call_fail(c, "the size must have 4 or 5 values, but has %d", rank);
    bool corners = attr_int(c, "align_corners", 0);
    Axes places = axis_range(1, 1 + spatial);
    Node *grid = build_unsqueeze(g, emit_pick(g, theta, 2, dim_of(spatial)), places);
    for (int i = 0; i < spatial; i++) {
        Dim count = size.dims[2 + i];
        Node *steps = emit_times(g, build_cast(g, emit_positions(g, count, 1 + i, rank), theta->dtype), 2);
        Node *at =
            build_div(g, emit_plus(g, steps, !corners), like(g, theta, dim_max(dim_plus(count, -corners), dim_of(1))));
        Node *column = build_unsqueeze(g, emit_pick(g, theta, 2, dim_of(spatial - 1 - i)), places);
        grid = build_add(g, grid, build_mul(g, emit_plus(g, at, -1), column));
    }
    return call_narrow(c, grid);
}

// The axes of what the two region operators read.
enum { REGION, CHANNEL, BIN_Y, BIN_X, SAMPLE_Y, SAMPLE_X, REGION_RANK };

static Node *region_column(const OnnxCall *c, int column) {
    call_float(c, 1);
    return emit_align(c->g, emit_widen(c->g, emit_pick(c->g, call_ranked(c, 1, 2, 2), 1, dim_of(column))), REGION,
                      REGION_RANK);
}

static Node *region_edge(const OnnxCall *c, int column) {
    return emit_times(c->g, region_column(c, column), attr_float(c, "spatial_scale", 1));
}

// Checks the regions' image numbers, which then index the batch.
static Node *region_images(Graph *g, const Node *x, Node *numbers) {
    return build_take(g, emit_positions(g, size_of(x, 0), 0, 1), build_cast(g, numbers, KILN_INT64), 0, INDEX_CHECKED);
}

// 0, 1, ... along `axis`, up to the largest of `counts`, which may take a measurement.
static Node *sample_numbers(const OnnxCall *c, Node *counts, int axis) {
    Node *most = build_reduce(c->g, counts, COMBINE_MAX, axis_range(0, rank_of(counts)));
    Dim size = call_values_of(c, build_binary_with(c->g, MAP_MAX, most, 0), 0).items[0];
    return build_cast(c->g, emit_positions(c->g, size, axis, REGION_RANK), counts->dtype);
}

static Node *lower_roi_align(const OnnxCall *c) {
    static const char *const bin_counts[] = {"output_height", "output_width"};
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 4, 4), *used = build_int(g, KILN_BOOL, 1), *samples = NULL;
    bool half_pixel =
        c->opset >= 16 && !attr_choice(c, "coordinate_transformation_mode", CHOICES("half_pixel", "output_half_pixel"));
    Taps taps[2];
    for (int i = 0; i < 2; i++) {
        int64_t bins = attr_count(c, bin_counts[i]);
        Node *start = region_edge(c, 1 - i), *extent = build_sub(g, region_edge(c, 3 - i), start);
        Node *bin =
            build_binary_with(g, MAP_DIV, half_pixel ? extent : build_binary_with(g, MAP_MAX, extent, 1), (double)bins);
        Node *count = attr_int(c, "sampling_ratio", 0) > 0
                          ? emit_number(g, bin, (double)attr_positive(c, "sampling_ratio"))
                          : build_binary_with(g, MAP_MAX, build_unary(g, MAP_CEIL, bin), 0);
        Node *number = sample_numbers(c, count, SAMPLE_Y + i);
        Node *bin_start =
            build_mul(g, build_cast(g, emit_positions(g, dim_of(bins), BIN_Y + i, REGION_RANK), bin->dtype), bin);
        Node *at = build_add(
            g, build_add(g, emit_plus(g, start, half_pixel ? -0.5 : 0), bin_start),
            build_div(g, build_mul(g, emit_plus(g, number, 0.5), bin), build_binary_with(g, MAP_MAX, count, 1)));
        Ruler ruler = {size_of(x, 2 + i), OUTSIDE_BORDER};
        taps[i] = find_taps(g, &ruler, at, 2);
        taps[i].inside[0] = taps[i].inside[1] =
            emit_and(g, emit_at_most(g, emit_number(g, at, -1), at), emit_at_most(g, at, like(g, at, ruler.size)));
        used = emit_and(g, used, emit_less(g, number, count));
        samples = samples ? build_mul(g, samples, count) : count;
    }
    bool is_max = attr_choice(c, "mode", CHOICES("avg", "max"));
    Node *images = region_images(g, x, emit_align(g, call_ranked(c, 2, 1, 1), REGION, REGION_RANK));
    // ONNX takes the largest weighted neighbour, and MMCV, which alone has this attribute, the largest sample.
    const MapOp map = is_max && !attr_int(c, "interpolates_first", 0) ? MAP_MAX : MAP_ADD;
    Node *values = sample(g, x, images, emit_positions(g, size_of(x, 1), CHANNEL, REGION_RANK), taps, map);
    Axes axes = axis_range(SAMPLE_Y, REGION_RANK);
    Node *y =
        build_reduce(g, emit_where(g, used, values, is_max ? -INFINITY : 0), is_max ? COMBINE_MAX : COMBINE_SUM, axes);
    y = emit_where(g, emit_is_positive(g, samples), is_max ? y : build_div(g, y, samples), 0);
    return build_squeeze(g, call_narrow(c, y), axes);
}

// With halves going away from zero.
static Node *round_edge(Graph *g, Node *edge) {
    Node *magnitude = build_unary(g, MAP_FLOOR, emit_plus(g, build_unary(g, MAP_ABS, edge), 0.5));
    return build_select(g, emit_is_negative(g, edge), build_unary(g, MAP_NEG, magnitude), magnitude);
}

static Node *lower_max_roi_pool(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 4, 4), *used = build_int(g, KILN_BOOL, 1), *filled = used;
    Node *indices[] = {region_images(g, x, region_column(c, 0)), emit_positions(g, size_of(x, 1), CHANNEL, REGION_RANK),
                       NULL, NULL};
    int64_t bins[2];
    attr_per_axis(c, "pooled_shape", 2, 1, 0, bins);
    for (int i = 0; i < 2; i++) {
        Node *start = round_edge(g, region_edge(c, 2 - i)), *size = like(g, start, size_of(x, 2 + i));
        Node *extent = emit_plus(g, build_sub(g, round_edge(g, region_edge(c, 4 - i)), start), 1);
        Node *bin = build_binary_with(g, MAP_DIV, build_binary_with(g, MAP_MAX, extent, 1), (double)bins[i]);
        Node *number = build_cast(g, emit_positions(g, dim_of(bins[i]), BIN_Y + i, REGION_RANK), bin->dtype);
        Node *low = build_add(g, start, build_unary(g, MAP_FLOOR, build_mul(g, number, bin)));
        Node *high = build_add(g, start, build_unary(g, MAP_CEIL, build_mul(g, emit_plus(g, number, 1), bin)));
        low = build_binary_with(g, MAP_MAX, low, 0);
        high = emit_min(g, high, size);
        Node *at = build_add(g, low, sample_numbers(c, build_sub(g, high, low), SAMPLE_Y + i));
        indices[2 + i] = build_cast(g, clamp_to_axis(g, at, size_of(x, 2 + i)), KILN_INT64);
        used = emit_and(g, used, emit_less(g, at, high));
        filled = emit_and(g, filled, emit_less(g, low, high));
    }
    Axes axes = axis_range(SAMPLE_Y, REGION_RANK);
    Node *y =
        build_reduce(g, emit_where(g, used, build_gather(g, x, indices, INDEX_TRUSTED), -INFINITY), COMBINE_MAX, axes);
    return build_squeeze(g, emit_where(g, filled, y, 0), axes);
}

// Samples every window's taps into columns [N, offset groups, channels in each, taps, positions] for one matmul.
static Node *lower_deform_conv(const OnnxCall *c) {
    enum { X, W, OFFSETS, BIAS, MASK };
    enum { IMAGE, OFFSET_GROUP, MEMBER, TAP, POSITION, RANK };
    Graph *g = c->g;
    Node *x = call_ranked(c, X, 3, 2 + MAX_SAMPLED_AXES), *w = call_ranked(c, W, rank_of(x), rank_of(x));
    Sliding s = sliding_over(c, x, w->shape.dims + 2);
    int spatial = s.window.rank;
    Shape grid = {0};
    for (int i = 0; i < 2 * spatial; i++)
        shape_append(&grid, i < spatial ? s.positions[i] : dim_of(s.window.size[i - spatial]));
    Dim images = size_of(x, 0), places = shape_product(&grid, 0, spatial),
        area = shape_product(&grid, spatial, grid.rank);
    Dim offset_groups = dim_of(attr_count(c, "offset_group")), groups = dim_of(attr_count(c, "group"));
    Dim members = call_divide(c, size_of(x, 1), offset_groups, "the channels must be a multiple of the offset groups");
    Node *offsets = build_reshape(g, emit_widen(g, call_float(c, OFFSETS)),
                                  &SHAPE(images, offset_groups, dim_of(1), area, dim_of(spatial), places));
    Taps taps[MAX_SAMPLED_AXES];
    for (int i = 0; i < spatial; i++) {
        Node *regular = build_reshape(g, build_broadcast(g, sliding_taps(g, &s, i), &grid), &SHAPE(places, area));
        Node *at = build_add(g, emit_pick(g, offsets, POSITION, dim_of(i)),
                             build_cast(g, emit_swap_last(g, regular), offsets->dtype));
        taps[i] = find_taps(g, &(Ruler){size_of(x, 2 + i), OUTSIDE_ZEROS}, at, 2);
    }
    Node *channels = build_reshape(g, emit_positions(g, size_of(x, 1), 0, 1), &SHAPE(offset_groups, members));
    Node *columns = sample(g, x, emit_positions(g, images, IMAGE, RANK), emit_align(g, channels, OFFSET_GROUP, RANK),
                           taps, MAP_ADD);
    if (call_optional(c, MASK))
        columns = build_mul(
            g, columns, build_reshape(g, call_input(c, MASK), &SHAPE(images, offset_groups, dim_of(1), area, places)));
    Dim depth = dim_mul(size_of(w, 1), area), filters = size_of(w, 0);
    Node *y = build_matmul(g, build_reshape(g, w, &SHAPE(groups, dim_div(filters, groups), depth)),
                           build_reshape(g, call_narrow(c, columns), &SHAPE(images, groups, depth, places)));
    grid.rank = spatial;
    y = emit_regroup(g, build_reshape(g, y, &SHAPE(images, filters, places)), 2, 3, &grid);
    return call_optional(c, BIAS) ? build_add(g, y, emit_align(g, call_ranked(c, BIAS, 1, 1), 1, rank_of(y))) : y;
}

static const OnnxRule rules[] = {
    {"AffineGrid", 20, {2, 2}, lower_affine_grid},
    {"DeformConv", 19, {3, 5}, lower_deform_conv, .note = "Up to 4 spatial axes."},
    {"GridSample", 16, {2, 2}, lower_grid_sample, .note = "Up to 4 spatial axes."},
    {"MaxRoiPool", 1, {2, 2}, lower_max_roi_pool},
    {"RoiAlign", 10, {3, 3}, lower_roi_align},
};

const OnnxFamily onnx_sampling = {"Sampling", rules, COUNT(rules)};
