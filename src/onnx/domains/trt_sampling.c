// The plugins of TensorRT and MMDeploy that read images at computed places.
#include "onnx/operators.h"
#include "onnx/standard.h"

// An attribute that numbers its choices.
static const char *attr_numbered(const OnnxCall *c, const char *name, int64_t fallback, const char *const *choices) {
    const int64_t number = attr_int(c, name, fallback);
    for (int i = 0; choices[i]; i++)
        if (i == number)
            return choices[i];
    call_fail(c, "attribute \"%s\" has the unknown value %lld", name, (long long)number);
}

static Node *lower_grid_sampler(const OnnxCall *c) {
    return STANDARD(
        c, "GridSample", {call_input(c, 0), call_input(c, 1)},
        {text_attribute("mode", attr_numbered(c, "interpolation_mode", 0, CHOICES("linear", "nearest", "cubic"))),
         text_attribute("padding_mode", attr_numbered(c, "padding_mode", 0, CHOICES("zeros", "border", "reflection")))},
        .inherits = true);
}

static Node *lower_instance_norm(const OnnxCall *c) {
    return STANDARD(c, "InstanceNormalization", {call_input(c, 0), call_input(c, 1), call_input(c, 2)},
                    .inherits = true);
}

// ---- Deformable convolution ----

// One value for each axis, or for the padding two: before and after.
static OnnxAttribute padding(const OnnxCall *c) {
    const IntList given = attr_ints(c, "padding");
    IntList pads = {0};
    for (int i = 0; given.count && i < 4; i++)
        VEC_PUSH(c->im->arena, &pads, given.items[given.count == 4 ? i % 2 * 2 + i / 2 : i % 2 % given.count]);
    if (given.count == 3 || given.count > 4)
        call_fail(c, "attribute \"padding\" has %d values, but needs 2 or 4", given.count);
    return ints_attribute("pads", pads);
}

static Node *lower_deformable_conv(const OnnxCall *c) {
    enum { X, OFFSETS, MASK };
    const bool is_modulated = c->rule->variant;
    const int weights = is_modulated ? MASK + 1 : MASK;
    const int64_t offset_groups = attr_int(c, "deformable_group", attr_int(c, "deform_groups", 1));
    return STANDARD(c, "DeformConv",
                    {call_ranked(c, X, 4, 4), call_input(c, weights), call_input(c, OFFSETS),
                     call_optional(c, weights + 1), is_modulated ? call_input(c, MASK) : NULL},
                    {ints_attribute("strides", attr_ints(c, "stride")),
                     ints_attribute("dilations", attr_ints(c, "dilation")), padding(c),
                     int_attribute("group", attr_int(c, "group", attr_int(c, "groups", 1))),
                     int_attribute("offset_group", offset_groups)});
}

// ---- Regions ----

static OnnxAttribute pixel_centers(bool is_aligned) {
    return text_attribute("coordinate_transformation_mode", is_aligned ? "half_pixel" : "output_half_pixel");
}

static Node *lower_roi_align(const OnnxCall *c) {
    return STANDARD(c, "RoiAlign", {call_input(c, 0), call_input(c, 1), call_input(c, 2)},
                    {pixel_centers(attr_int(c, "coordinate_transformation_mode", 1)),
                     text_attribute("mode", attr_numbered(c, "mode", 1, CHOICES("max", "avg")))},
                    .inherits = true);
}

// MMCV's regions are [count, 5]: an image's number, and then a box.
static Node *region_boxes(const OnnxCall *c, int index) {
    call_float(c, index);
    Node *regions = call_ranked(c, index, 2, 2);
    call_require_equal(c, size_of(regions, 1), dim_of(5), "the number of a region's values must equal five");
    return emit_widen(c->g, build_slice_axis(c->g, regions, 1, dim_of(1), dim_of(4)));
}

static StandardCall mmcv_roi_align(const OnnxCall *c, Node *x, int regions, Node *boxes, bool is_aligned) {
    Node *images = emit_pick(c->g, call_input(c, regions), 1, dim_of(0));
    return (StandardCall){"RoiAlign",
                          {x, boxes, images},
                          {pixel_centers(is_aligned), int_attribute("interpolates_first", 1)},
                          .inherits = true};
}

static Node *lower_mmcv_roi_align(const OnnxCall *c) {
    const StandardCall align = mmcv_roi_align(c, call_input(c, 0), 1, region_boxes(c, 1), attr_int(c, "aligned", 1));
    return call_standard(c, &align);
}

// Each region is read from the level of a feature pyramid that suits its size.
static Node *lower_pyramid_roi_align(const OnnxCall *c) {
    Graph *g = c->g;
    const FloatList strides = attr_floats(c, "featmap_strides");
    if (strides.count != c->n_in - 1)
        call_fail(c, "it has %d feature maps, but %d values in \"featmap_strides\"", c->n_in - 1, strides.count);
    const bool is_aligned = attr_int(c, "aligned", 0);
    const double factor = attr_float(c, "roi_scale_factor", -1), finest = (double)attr_int(c, "finest_scale", 56);
    Node *boxes = region_boxes(c, 0), *y = NULL;
    Node *low = build_slice_axis(g, boxes, 1, dim_of(0), dim_of(2)),
         *high = build_slice_axis(g, boxes, 1, dim_of(2), dim_of(2));
    Node *side = build_unary(g, MAP_SQRT, build_reduce(g, build_sub(g, high, low), COMBINE_PRODUCT, axis_bit(1)));
    Node *scale = emit_plus(g, build_binary_with(g, MAP_DIV, side, finest), 1e-6);
    if (factor > 0) {
        Node *center = emit_times(g, build_add(g, low, high), 0.5);
        Node *half = emit_plus(g, emit_times(g, emit_plus(g, build_sub(g, high, low), 1), factor / 2), -0.5);
        low = build_sub(g, center, half);
        high = build_add(g, center, half);
    }
    boxes = build_concat(g, (Node *[]){low, emit_max(g, low, high)}, 2, 1);
    for (int level = 0; level < strides.count; level++) {
        Node *is_own =
            level ? emit_at_most(g, emit_number(g, scale, ldexp(1, level)), scale) : build_int(g, KILN_BOOL, 1);
        if (level + 1 < strides.count)
            is_own = emit_and(g, is_own, emit_not(g, emit_at_most(g, emit_number(g, scale, ldexp(2, level)), scale)));
        // Other levels' regions are emptied, so that they add no samples.
        StandardCall align =
            mmcv_roi_align(c, call_input(c, 1 + level), 0, emit_where(g, is_own, boxes, 0), is_aligned);
        align.attributes[2] = text_attribute("mode", attr_numbered(c, "pool_mode", 0, CHOICES("max", "avg")));
        align.attributes[3] = float_attribute("spatial_scale", 1 / strides.items[level]);
        align.attributes[4] = int_attribute("output_height", attr_int(c, "output_height", 7));
        align.attributes[5] = int_attribute("output_width", attr_int(c, "output_width", 7));
        align.attributes[6] = int_attribute("sampling_ratio", attr_int(c, "sampling_ratio", 2));
        Node *own = call_standard(c, &align);
        y = y ? build_select(g, emit_align(g, is_own, 0, rank_of(own)), own, y) : own;
    }
    return y;
}

// ---- Deformable attention ----

// Each query and head sums bilinear samples of the levels, which lie one after another in `value`.
static Node *lower_deformable_attention(const OnnxCall *c) {
    enum { VALUE, SHAPES, STARTS, PLACES, WEIGHTS };
    enum { IMAGE, QUERY, HEAD, LEVEL, POINT, CHANNEL, RANK };
    static const char rule[] = "the sizes that the inputs share must be equal";
    Graph *g = c->g;
    call_float(c, VALUE);
    call_float(c, PLACES);
    Node *value = call_ranked(c, VALUE, 4, 4), *weights = call_ranked(c, WEIGHTS, CHANNEL, CHANNEL);
    Shape shape = weights->shape;
    shape.dims[IMAGE] = size_of(value, 0);
    shape.dims[HEAD] = size_of(value, 2);
    weights = build_unsqueeze(g, emit_widen(g, build_conform(g, weights, &shape, rule)), axis_bit(CHANNEL));
    shape_append(&shape, dim_of(2));
    Node *places = emit_widen(g, build_conform(g, call_input(c, PLACES), &shape, rule));
    Node *sizes = build_conform(g, call_indices(c, SHAPES), &SHAPE(shape.dims[LEVEL], dim_of(2)), rule);
    Node *starts =
        emit_align(g, build_conform(g, call_indices(c, STARTS), &SHAPE(shape.dims[LEVEL]), rule), LEVEL, RANK);
    Node *side[2], *first[2], *fraction[2], *sum = NULL; // by y and x
    for (int i = 0; i < 2; i++) {
        side[i] = emit_align(g, emit_pick(g, sizes, 1, dim_of(i)), LEVEL, RANK);
        Node *at = build_slice_axis(g, places, CHANNEL, dim_of(1 - i), dim_of(1));
        at = emit_plus(g, build_mul(g, at, build_cast(g, side[i], at->dtype)), -0.5);
        first[i] = build_unary(g, MAP_FLOOR, at);
        fraction[i] = build_sub(g, at, first[i]);
    }
    for (int corner = 0; corner < 4; corner++) {
        Node *inside = build_int(g, KILN_BOOL, 1), *weight = weights, *pixel = build_int(g, KILN_INT64, 0);
        for (int i = 0; i < 2; i++) {
            Node *at = emit_plus(g, first[i], corner >> i & 1);
            inside = emit_and(g, inside,
                              emit_and(g, emit_at_most(g, emit_number(g, at, 0), at),
                                       emit_less(g, at, build_cast(g, side[i], at->dtype))));
            weight = build_mul(g, weight, corner >> i & 1 ? fraction[i] : emit_one_minus(g, fraction[i]));
            pixel = build_add(g, build_mul(g, pixel, side[i]), build_cast(g, emit_where(g, inside, at, 0), KILN_INT64));
        }
        Node *indices[] = {
            emit_positions(g, size_of(value, 0), IMAGE, RANK), emit_where(g, inside, build_add(g, starts, pixel), 0),
            emit_positions(g, size_of(value, 2), HEAD, RANK), emit_positions(g, size_of(value, 3), CHANNEL, RANK)};
        Node *term = emit_where(g, inside,
                                build_mul(g, weight, emit_widen(g, build_gather(g, value, indices, INDEX_CHECKED))), 0);
        sum = sum ? build_add(g, sum, term) : term;
    }
    Node *y = call_narrow(c, emit_reduce_away(g, sum, COMBINE_SUM, axis_range(LEVEL, CHANNEL)));
    return c->rule->variant ? emit_regroup(g, y, 2, 4, &SHAPE(shape_product(&y->shape, 2, 4))) : y;
}

#define DEFORMABLE_ATTRIBUTES "deform_groups deformable_group dilation group groups padding stride"
#define REGION_ATTRIBUTES "output_height output_width sampling_ratio"

static const OnnxRule rules[] = {
    {"MMCVDeformConv2d", 1, {3, 3}, lower_deformable_conv, false, .attributes = DEFORMABLE_ATTRIBUTES},
    {"MMCVModulatedDeformConv2d", 1, {4, 5}, lower_deformable_conv, true, .attributes = DEFORMABLE_ATTRIBUTES},
    {"MMCVMultiLevelRoiAlign",
     1,
     {2, ANY_NUMBER},
     lower_pyramid_roi_align,
     .attributes = REGION_ATTRIBUTES " aligned featmap_strides finest_scale pool_mode roi_scale_factor"},
    {"MMCVMultiScaleDeformableAttention", 1, {5, 5}, lower_deformable_attention, true, .attributes = "im2col_step"},
    {"MMCVRoiAlign", 1, {2, 2}, lower_mmcv_roi_align, .attributes = REGION_ATTRIBUTES " aligned mode spatial_scale"},
    {"ModulatedDeformConv2d", 1, {4, 5}, lower_deformable_conv, true, .attributes = DEFORMABLE_ATTRIBUTES},
    {"MultiscaleDeformableAttnPlugin_TRT", 1, {5, 5}, lower_deformable_attention, false},
    {"ROIAlign_TRT",
     1,
     {3, 3},
     lower_roi_align,
     .attributes = REGION_ATTRIBUTES " coordinate_transformation_mode mode spatial_scale"},
    {"TRTInstanceNormalization", 1, {3, 3}, lower_instance_norm, .attributes = "epsilon"},
    {"grid_sampler", 1, {2, 2}, lower_grid_sampler, .attributes = "align_corners interpolation_mode padding_mode"},
};

const OnnxFamily onnx_trt_sampling = {"TensorRT's and MMDeploy's plugins for sampling", rules, COUNT(rules),
                                      ANY_DOMAIN};
