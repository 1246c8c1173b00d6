// DequantizePacked: the block formats of GGUF files. Each decoder gives float32 [blocks, elements].
#include "onnx/operators.h"

#include <limits.h>

typedef struct {
    Graph *g;
    Node *bytes; // int32 [blocks, bytes in each]
    int elements;
} QuantBlocks;

// Fields of `bits` bits from byte `offset` on. The lowest fields of `run` bytes come first, then their next ones, and
// so on before the next run. Each field serves `repeat` elements in a row.
typedef struct {
    int offset, bits, run, repeat;
} Fields;

static Node *apply(const QuantBlocks *b, MapOp map, Node *x, double value) {
    return build_binary_with(b->g, map, x, value);
}

static Node *as_float(const QuantBlocks *b, Node *x) { return build_cast(b->g, x, KILN_FLOAT32); }

static Node *element_numbers(const QuantBlocks *b) { return emit_positions(b->g, dim_of(b->elements), 0, 1); }

static Node *read_fields(const QuantBlocks *b, Fields f) {
    Graph *g = b->g;
    int in_byte = CHAR_BIT / f.bits;
    Node *number = apply(b, MAP_DIV, element_numbers(b), f.repeat), *layer = apply(b, MAP_DIV, number, f.run);
    Node *byte =
        build_add(g, emit_times(g, apply(b, MAP_DIV, layer, in_byte), f.run), apply(b, MAP_REM, number, f.run));
    Node *shift = build_cast(g, emit_times(g, apply(b, MAP_REM, layer, in_byte), f.bits), KILN_INT32);
    Node *bytes = build_take(g, b->bytes, emit_plus(g, byte, f.offset), 1, INDEX_TRUSTED);
    return apply(b, MAP_AND, build_binary(g, MAP_SHIFT_RIGHT, bytes, shift), (1 << f.bits) - 1);
}

static Node *above(const QuantBlocks *b, Node *low, int bits, Node *high) {
    return emit_or(b->g, low, apply(b, MAP_SHIFT_LEFT, high, bits));
}

static Node *read_split(const QuantBlocks *b, Fields low, Fields high) {
    return above(b, read_fields(b, low), low.bits, read_fields(b, high));
}

static Node *read_signed(const QuantBlocks *b, int offset, int repeat) {
    return as_float(b, build_cast(b->g, read_fields(b, (Fields){offset, CHAR_BIT, 1, repeat}), KILN_INT8));
}

// A little-endian number that serves the whole block.
static Node *read_number(const QuantBlocks *b, int offset, DType dtype) {
    Node *bits = build_int(b->g, KILN_INT32, 0);
    for (int i = 0; i < dtype_size(dtype); i++)
        bits = above(b, bits, i * CHAR_BIT, build_slice_axis(b->g, b->bytes, 1, dim_of(offset + i), dim_of(1)));
    return as_float(b, emit_from_bits(b->g, bits, dtype));
}

// x - zero, times the float16 at `offset`.
static Node *scaled(const QuantBlocks *b, int offset, Node *x, int zero) {
    return build_mul(b->g, read_number(b, offset, KILN_FLOAT16), emit_plus(b->g, as_float(b, x), -zero));
}

// Each group's scale times its codes, less its minimum. Both of those have a float16 factor, from `offset` on.
static Node *with_minimums(const QuantBlocks *b, int offset, Node *scales, Node *minimums, Node *codes) {
    return build_sub(b->g, build_mul(b->g, scaled(b, offset, scales, 0), as_float(b, codes)),
                     scaled(b, offset + 2, minimums, 0));
}

static Node *nibbles(const QuantBlocks *b, int offset) { return read_fields(b, (Fields){offset, 4, 16, 1}); }

static Node *five_bits(const QuantBlocks *b, int offset) {
    return read_split(b, (Fields){offset + 4, 4, 16, 1}, (Fields){offset, 1, 1, 1});
}

static Node *nonlinear(const QuantBlocks *b, Node *codes) {
    static const float levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return build_take(b->g, emit_list(b->g, KILN_FLOAT32, levels, COUNT(levels)), codes, 0, INDEX_TRUSTED);
}

// Twice the float4 value of each code, with no negative zero.
static Node *doubled_float4(const QuantBlocks *b, Node *codes) {
    return as_float(b, build_cast(b->g, emit_times(b->g, as_float(b, emit_from_bits(b->g, codes, KILN_FLOAT4_E2M1)), 2),
                                  KILN_INT32));
}

static Node *q4_0(const QuantBlocks *b) { return scaled(b, 0, nibbles(b, 2), 8); }
static Node *q4_1(const QuantBlocks *b) {
    return build_add(b->g, scaled(b, 0, nibbles(b, 4), 0), read_number(b, 2, KILN_FLOAT16));
}
static Node *q5_0(const QuantBlocks *b) { return scaled(b, 0, five_bits(b, 2), 16); }
static Node *q5_1(const QuantBlocks *b) {
    return build_add(b->g, scaled(b, 0, five_bits(b, 4), 0), read_number(b, 2, KILN_FLOAT16));
}
static Node *q8_0(const QuantBlocks *b) { return scaled(b, 0, read_signed(b, 2, 1), 0); }
static Node *q8_1(const QuantBlocks *b) { return scaled(b, 0, read_signed(b, 4, 1), 0); }
static Node *q8_k(const QuantBlocks *b) {
    return build_mul(b->g, read_number(b, 0, KILN_FLOAT32), read_signed(b, 4, 1));
}
static Node *q1_0(const QuantBlocks *b) {
    return scaled(b, 0, emit_times(b->g, read_fields(b, (Fields){2, 1, 1, 1}), 2), 1);
}
static Node *q2_0(const QuantBlocks *b) { return scaled(b, 0, read_fields(b, (Fields){2, 2, 1, 1}), 1); }
static Node *tq2_0(const QuantBlocks *b) { return scaled(b, 64, read_fields(b, (Fields){0, 2, 32, 1}), 1); }
static Node *iq4_nl(const QuantBlocks *b) { return scaled(b, 0, nonlinear(b, nibbles(b, 2)), 0); }

static Node *iq4_xs(const QuantBlocks *b) {
    Node *scales = read_split(b, (Fields){4, 4, 1, 32}, (Fields){2, 2, 1, 32});
    return build_mul(b->g, scaled(b, 0, scales, 32), nonlinear(b, nibbles(b, 8)));
}

static Node *q2_k(const QuantBlocks *b) {
    Node *both = read_fields(b, (Fields){0, 8, 1, 16});
    return with_minimums(b, 80, apply(b, MAP_AND, both, 15), apply(b, MAP_SHIFT_RIGHT, both, 4),
                         read_fields(b, (Fields){16, 2, 32, 1}));
}

static Node *q3_k(const QuantBlocks *b) {
    Node *scales = read_split(b, (Fields){96, 4, 8, 16}, (Fields){104, 2, 4, 16});
    Node *codes = read_split(b, (Fields){32, 2, 32, 1}, (Fields){0, 1, 32, 1});
    return build_mul(b->g, scaled(b, 108, scales, 32), emit_plus(b->g, as_float(b, codes), -4));
}

// Eight 6-bit values. The first four are in the low bits of four bytes, whose top bits top the other four's nibbles.
static Node *six_bit_scales(const QuantBlocks *b, int offset, int nibble) {
    Graph *g = b->g;
    Node *group = apply(b, MAP_DIV, element_numbers(b), 32), *place = apply(b, MAP_REM, group, 4);
    Node *own = build_take(g, b->bytes, emit_plus(g, place, offset), 1, INDEX_TRUSTED);
    Node *shared = build_take(g, b->bytes, emit_plus(g, place, 12), 1, INDEX_TRUSTED);
    Node *later = above(b, apply(b, MAP_AND, apply(b, MAP_SHIFT_RIGHT, shared, 4 * nibble), 15), 4,
                        apply(b, MAP_SHIFT_RIGHT, own, 6));
    return build_select(g, apply(b, MAP_LESS, group, 4), apply(b, MAP_AND, own, 63), later);
}

static Node *with_six_bit_scales(const QuantBlocks *b, Node *codes) {
    return with_minimums(b, 0, six_bit_scales(b, 4, 0), six_bit_scales(b, 8, 1), codes);
}

static Node *q4_k(const QuantBlocks *b) { return with_six_bit_scales(b, read_fields(b, (Fields){16, 4, 32, 1})); }
static Node *q5_k(const QuantBlocks *b) {
    return with_six_bit_scales(b, read_split(b, (Fields){48, 4, 32, 1}, (Fields){16, 1, 32, 1}));
}

static Node *q6_k(const QuantBlocks *b) {
    Node *codes = read_split(b, (Fields){0, 4, 64, 1}, (Fields){128, 2, 32, 1});
    return build_mul(b->g, scaled(b, 208, read_signed(b, 192, 16), 0), emit_plus(b->g, as_float(b, codes), -32));
}

// Each byte is a fraction whose leading base-3 digits are the codes.
static Node *tq1_0(const QuantBlocks *b) {
    static const struct { int offset, bytes, digits; } parts[] = {{0, 32, 5}, {32, 16, 5}, {48, 4, 4}};
    static const int32_t powers[] = {1, 3, 9, 27, 81};
    Graph *g = b->g;
    Node *codes[COUNT(parts)];
    for (int i = 0; i < COUNT(parts); i++) {
        Node *bytes = build_unsqueeze(
            g, build_slice_axis(g, b->bytes, 1, dim_of(parts[i].offset), dim_of(parts[i].bytes)), axis_bit(1));
        Node *moved = build_mul(g, bytes, emit_align(g, emit_list(g, KILN_INT32, powers, parts[i].digits), 0, 2));
        Node *digits = apply(b, MAP_SHIFT_RIGHT, emit_times(g, apply(b, MAP_AND, moved, UINT8_MAX), 3), CHAR_BIT);
        codes[i] = emit_regroup(g, digits, 1, 3, &SHAPE(shape_product(&digits->shape, 1, 3)));
    }
    return scaled(b, 52, build_concat(g, codes, COUNT(parts), 1), 1);
}

static Node *mxfp4(const QuantBlocks *b) {
    float halves[UINT8_MAX + 1];
    for (int exponent = 0; exponent < COUNT(halves); exponent++)
        halves[exponent] = ldexpf(1, exponent - 128);
    Node *exponents = build_slice_axis(b->g, b->bytes, 1, dim_of(0), dim_of(1));
    Node *scales = build_take(b->g, emit_list(b->g, KILN_FLOAT32, halves, COUNT(halves)), exponents, 0, INDEX_TRUSTED);
    return build_mul(b->g, scales, doubled_float4(b, nibbles(b, 1)));
}

// The scales are float8 without a sign, and their code for NaN means zero, or 480 with the unused bit set.
static Node *nvfp4(const QuantBlocks *b) {
    Graph *g = b->g;
    Node *codes = read_fields(b, (Fields){0, 8, 1, 16});
    Node *scales = as_float(b, emit_from_bits(g, apply(b, MAP_AND, codes, INT8_MAX), KILN_FLOAT8_E4M3FN));
    scales = build_select(g, build_unary(g, MAP_IS_NAN, scales),
                          emit_times(g, as_float(b, apply(b, MAP_SHIFT_RIGHT, codes, 7)), 480), scales);
    return build_mul(g, emit_times(g, scales, 0.5), doubled_float4(b, read_fields(b, (Fields){4, 4, 8, 1})));
}

// X(name, elements in a block, bytes in a block)
// clang-format off
#define FORMATS(X) \
    X(q1_0, 128, 18) X(q2_0, 64, 18) X(q4_0, 32, 18) X(q4_1, 32, 20) X(q5_0, 32, 22) X(q5_1, 32, 24) \
    X(q8_0, 32, 34) X(q8_1, 32, 36) \
    X(q2_k, 256, 84) X(q3_k, 256, 110) X(q4_k, 256, 144) X(q5_k, 256, 176) X(q6_k, 256, 210) X(q8_k, 256, 292) \
    X(iq4_nl, 32, 18) X(iq4_xs, 256, 136) X(tq1_0, 256, 54) X(tq2_0, 256, 66) X(mxfp4, 32, 17) X(nvfp4, 64, 36)
// clang-format on
#define FORMAT_NAME(name, elements, bytes) "gguf:" #name,
#define FORMAT_ROW(name, elements, bytes) {name, elements, bytes},

static const char *const format_names[] = {FORMATS(FORMAT_NAME) NULL};
static const struct {
    Node *(*decode)(const QuantBlocks *b);
    int elements, bytes;
} formats[] = {FORMATS(FORMAT_ROW)};

static Node *lower_dequantize_packed(const OnnxCall *c) {
    Graph *g = c->g;
    int format = call_choose(c, "format", attr_needed(c, "format", ATTRIBUTE_STRING)->s, format_names);
    Shape shape = call_shape(c, call_values(c, 1, "shape", 0));
    Dim count = call_divide(c, shape_elements(&shape), dim_of(formats[format].elements),
                            "the elements must be a multiple of those in a block");
    if (call_input(c, 0)->dtype != KILN_UINT8)
        call_fail(c, "the input must be uint8");
    Node *bytes = build_reshape(g, call_input(c, 0), &SHAPE(count, dim_of(formats[format].bytes)));
    Node *y = formats[format].decode(&(QuantBlocks){g, build_cast(g, bytes, KILN_INT32), formats[format].elements});
    return build_reshape(g, build_cast(g, y, attr_dtype(c, "output_dtype", KILN_FLOAT32)), &shape);
}

static const OnnxRule rules[] = {
    {"DequantizePacked", 29, {1, 1}, lower_dequantize_packed, .note = "Not the codebook formats iq1, iq2 and iq3."},
};

const OnnxFamily onnx_blocks = {"Block formats", rules, COUNT(rules)};
