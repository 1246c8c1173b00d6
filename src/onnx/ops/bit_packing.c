#include "onnx/operators.h"

#include <limits.h>

// How codes go into a stream of bits: `size` digits of base `radix` make one group of `width` bits.
typedef struct {
    int64_t radix, size, width;
    Node *place_values; // int64 [size]
} Grouping;

static Grouping read_grouping(const OnnxCall *c) {
    bool has_bits = attr_find(c, "bits", ATTRIBUTE_INT);
    Grouping grouping = {has_bits ? INT64_C(1) << min_i64(attr_positive(c, "bits"), CHAR_BIT + 1)
                                  : attr_positive(c, "radix"),
                         has_bits ? 1 : attr_positive(c, "group_size")};
    if (grouping.radix < 2 || grouping.radix > UINT8_MAX + 1)
        call_fail(c, "a code must have from 2 to 256 values");
    int64_t place_values[sizeof(int64_t) * CHAR_BIT], power = 1;
    for (int i = 0; i < grouping.size; i++) {
        place_values[i] = power;
        if (__builtin_mul_overflow(power, grouping.radix, &power))
            call_fail(c, "radix to the power of group_size must fit in an int64");
    }
    while ((power - 1) >> grouping.width)
        grouping.width++;
    grouping.place_values = emit_list(c->g, KILN_INT64, place_values, (int)grouping.size);
    return grouping;
}

// Reads the last axis as a stream of `from` bits in each element, and cuts it into `count` elements of `to` bits.
static Node *recut_bits(Graph *g, Node *x, int64_t from, int64_t to, Dim count) {
    int last = rank_of(x) - 1;
    Node *bit = emit_positions(g, dim_of(to), 1, 2);
    Node *places = build_add(g, emit_times(g, emit_positions(g, count, 0, 2), (double)to), bit);
    x = build_pad_axis(g, x, last, dim_of(0), dim_of(divide_up(to, from)), emit_number(g, x, 0));
    Node *words = build_take(g, x, build_binary_with(g, MAP_DIV, places, (double)from), last, INDEX_TRUSTED);
    Node *bits = build_binary(g, MAP_SHIFT_RIGHT, words, build_binary_with(g, MAP_REM, places, (double)from));
    Node *terms = build_binary(g, MAP_SHIFT_LEFT, build_binary_with(g, MAP_AND, bits, 1), bit);
    return emit_reduce_away(g, terms, COMBINE_SUM, axis_bit(last + 1));
}

static Dim words_needed(const Grouping *grouping, Dim groups, DType storage) {
    return dim_div_up(dim_times(groups, grouping->width), dim_of(dtype_bits(storage)));
}

static DType checked_storage(const OnnxCall *c, DType dtype) {
    if (dtype != KILN_UINT8 && dtype != KILN_UINT32)
        call_fail(c, "the packed words must be uint8 or uint32, but are %s", dtype_name(dtype));
    return dtype;
}

static Node *lower_pack(const OnnxCall *c) {
    Graph *g = c->g;
    Grouping grouping = read_grouping(c);
    DType storage = checked_storage(c, attr_dtype(c, "output_type", KILN_UINT8));
    Node *x = call_indices(c, 0);
    int last = rank_of(x) - 1, axis = attr_axis(c, -1, rank_of(x));
    Dim count = size_of(x, axis), size = dim_of(grouping.size), groups = dim_div_up(count, size);
    x = build_pad_axis(g, build_move_axis(g, x, axis, last), last, dim_of(0), dim_sub(dim_mul(groups, size), count),
                       emit_number(g, x, 0));
    Node *digits = build_mul(g, emit_regroup(g, x, last, last + 1, &SHAPE(groups, size)), grouping.place_values);
    Node *y = recut_bits(g, emit_reduce_away(g, digits, COMBINE_SUM, axis_bit(last + 1)), grouping.width,
                         dtype_bits(storage), words_needed(&grouping, groups, storage));
    return build_move_axis(g, build_cast(g, y, storage), last, axis);
}

static Node *lower_unpack(const OnnxCall *c) {
    Graph *g = c->g;
    Grouping grouping = read_grouping(c);
    DType storage = checked_storage(c, call_input(c, 0)->dtype);
    Node *x = call_indices(c, 0);
    int last = rank_of(x) - 1, axis = attr_axis(c, -1, rank_of(x));
    Dim count = call_shape(c, call_values_of(c, emit_scalar(g, call_input(c, 1)), 0)).dims[0];
    Dim groups = dim_div_up(count, dim_of(grouping.size));
    call_require_equal(c, size_of(x, axis), words_needed(&grouping, groups, storage),
                       "the numbers of words given and needed must be equal");
    Node *values = recut_bits(g, build_move_axis(g, x, axis, last), dtype_bits(storage), grouping.width, groups);
    Node *digits = build_div(g, build_unsqueeze(g, values, axis_bit(last + 1)), grouping.place_values);
    digits = build_cast(g, build_binary_with(g, MAP_REM, digits, (double)grouping.radix), KILN_UINT8);
    digits = emit_regroup(g, digits, last, last + 2, &SHAPE(dim_times(groups, grouping.size)));
    return build_move_axis(g, build_slice_axis(g, digits, last, dim_of(0), count), last, axis);
}

static const OnnxRule rules[] = {
    {"Pack", 29, {1, 1}, lower_pack},
    {"Unpack", 29, {2, 2}, lower_unpack},
};

const OnnxFamily onnx_bit_packing = {"Packed codes", rules, COUNT(rules)};
