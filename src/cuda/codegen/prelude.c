// The start of every prelude, and its definitions of sizes and types.
#include "cuda/codegen/prelude_index.h"
#include "ir/build.h"

#include <inttypes.h>

typedef struct {
    const char *name;
    const char *definition; // what a prelude needs before it can use the type
} CudaType;

#define MAPS(T) \
    { #T, "DEFINE_MAPS_" #T }
#define MINIFLOAT(T, format) \
    { #T, "DEFINE_MINIFLOAT(" #T ", FORMAT_" #format ")" }

static const CudaType cuda_types[] = {
    [KILN_BOOL] = {"bool"},
    [KILN_FLOAT16] = {"f16"},
    [KILN_BFLOAT16] = {"bf16"},
    [KILN_FLOAT32] = {"f32"},
    [KILN_FLOAT64] = MAPS(f64),
    [KILN_INT8] = MAPS(i8),
    [KILN_UINT8] = MAPS(u8),
    [KILN_INT16] = MAPS(i16),
    [KILN_UINT16] = MAPS(u16),
    [KILN_INT32] = MAPS(i32),
    [KILN_UINT32] = MAPS(u32),
    [KILN_INT64] = MAPS(i64),
    [KILN_UINT64] = MAPS(u64),
    [KILN_INT4] = {"i4", "DEFINE_BYTE_TYPE(i4, i8, sign_extend(bits, 4), x & 15)"},
    [KILN_UINT4] = {"u4", "DEFINE_BYTE_TYPE(u4, u8, bits & 15, x & 15)"},
    [KILN_INT2] = {"i2", "DEFINE_BYTE_TYPE(i2, i8, sign_extend(bits, 2), x & 3)"},
    [KILN_UINT2] = {"u2", "DEFINE_BYTE_TYPE(u2, u8, bits & 3, x & 3)"},
    [KILN_FLOAT8_E4M3FN] = {"f8_e4m3", "#include \"ptx/float8.cuh\"\n"
                                       "DEFINE_BYTE_TYPE(f8_e4m3, f32, e4m3_to_float(bits), float_to_e4m3(x))"},
    [KILN_FLOAT8_E4M3FNUZ] = MINIFLOAT(f8_e4m3uz, FLOAT8_E4M3FNUZ),
    [KILN_FLOAT8_E5M2] = MINIFLOAT(f8_e5m2, FLOAT8_E5M2),
    [KILN_FLOAT8_E5M2FNUZ] = MINIFLOAT(f8_e5m2uz, FLOAT8_E5M2FNUZ),
    [KILN_FLOAT8_E8M0] = {"f8_e8m0", "DEFINE_BYTE_TYPE(f8_e8m0, f32, e8m0_decode(bits), e8m0_encode(x))"},
    [KILN_FLOAT6_E2M3] = MINIFLOAT(f6_e2m3, FLOAT6_E2M3),
    [KILN_FLOAT6_E3M2] = MINIFLOAT(f6_e3m2, FLOAT6_E3M2),
    [KILN_FLOAT4_E2M1] = MINIFLOAT(f4_e2m1, FLOAT4_E2M1),
};

const char *cuda_type_name(DType dtype) { return cuda_types[dtype].name; }

void prelude_need_type(Prelude *prelude, DType dtype) {
    if (prelude->defined_types >> dtype & 1)
        return;
    prelude->defined_types |= 1ULL << dtype;
    prelude_need_type(prelude, dtype_compute(dtype));
    if (cuda_types[dtype].definition)
        text_format(&prelude->text, "%s\n", cuda_types[dtype].definition);
}

// Whether a small error in a float could turn into a different index or branch. A quotient is often exactly at a
// threshold, as x / x is, where the approximate one may fall just short.
static bool takes_decisions(const Node *node, bool follows_quotient) {
    if (node->op != OP_MAP || !dtype_is_float(node->in[0]->dtype))
        return false;
    switch (node->attrs.map) {
    case MAP_FLOOR:
    case MAP_CEIL:
    case MAP_EQUAL: return true;
    case MAP_CAST: return !dtype_is_float(node->dtype) && (follows_quotient || dtype_bits(node->dtype) > 16);
    case MAP_REM: return follows_quotient;
    case MAP_LESS:
    case MAP_LESS_EQUAL: return follows_quotient && !constant_is(node->in[0], 0) && !constant_is(node->in[1], 0);
    default: return false;
    }
}

static bool may_approximate(Arena *arena, const Group *group) {
    bool has_narrow_floats = false;
    bool *follows_quotient = NEW_ARRAY(arena, bool, group->n_nodes); // and has not been rounded since
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        const bool is_float = dtype_is_float(node->dtype);
        follows_quotient[i] = is_float && node_is_map(node, MAP_DIV);
        for (int j = 0; j < node->n_in && !node_is_map(node, MAP_ROUND); j++)
            follows_quotient[i] |= node->in[j] && follows_quotient[node->in[j]->id];
        if (takes_decisions(node, follows_quotient[i]))
            return false;
        has_narrow_floats |= is_float && dtype_bits(node->dtype) <= 16;
    }
    for (int port = group->n_inputs; port < group->n_ports; port++)
        if (dtype_bits(group->ports[port].node->dtype) > 16 && !group->ports[port].node->is_statistic)
            return false;
    return has_narrow_floats && group->may_approximate;
}

Prelude prelude_create(Arena *arena, const Group *group) {
    Prelude prelude = {group, arena, text_create(arena), group_needs_wide_index(group), may_approximate(arena, group)};
    text_format(&prelude.text, "#pragma once\n#include \"primitives/common.cuh\"\ntypedef %s Index;\n",
                prelude.wide_index ? "i64" : "i32");
    text_format(&prelude.text,
                "struct Args { char *workspace; u32 *fault; u32 fault_base; float overflow_limit; void *ports[%d];",
                group->n_ports);
    if (group->n_symbols)
        text_format(&prelude.text, " i64 symbols[%d];", group->n_symbols);
    text_format(&prelude.text, " };\n#include \"codegen/formula.cuh\"\n");
    for (int i = 0; i < group->n_nodes; i++)
        if (!group->nodes[i]->n_results)
            prelude_need_type(&prelude, group->nodes[i]->dtype);
    return prelude;
}

void prelude_with_lengths(Prelude *prelude) {
    text_format(&prelude->text, "DEVICE Args with_lengths(Args args) {");
    for (int i = 0; i < prelude->group->n_symbols; i++)
        if (prelude->group->symbols[i]->is_length)
            text_format(&prelude->text, " args.symbols[%d] = read_length(args.symbols[%d]);", i, i);
    text_format(&prelude->text, " return args; }\n");
}

void prelude_int(Prelude *prelude, const char *name, int64_t value) {
    text_format(&prelude->text, "#define %s %" PRId64 "\n", name, value);
}

void prelude_dim(Prelude *prelude, const char *name, Dim dim) {
    text_format(&prelude->text, "#define %s ((Index)%s)\n", name, index_text(&(IndexPrinter){prelude}, dim));
}

void prelude_type(Prelude *prelude, const char *name, DType dtype) {
    prelude_need_type(prelude, dtype);
    text_format(&prelude->text, "typedef %s %s;\n", cuda_type_name(dtype), name);
}

void prelude_ints(Prelude *prelude, const char *names, const int32_t *values) {
    for (char *rest = arena_format(prelude->arena, "%s", names); rest;)
        prelude_int(prelude, strsep(&rest, " "), *values++);
}

void prelude_gemm_terms(Prelude *prelude, const Gemm *gemm) {
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim batch = formula_variable(formula, "batch", gemm->batch);
    const Dim row = formula_variable(formula, "row", gemm->m);
    const Dim column = formula_variable(formula, "column", gemm->n);
    const Dim depth = formula_variable(formula, "depth", gemm->k);
    formula_yield(formula, "x", gemm_a(formula, gemm, batch, row, depth));
    formula_yield(formula, "weight", gemm_b(formula, gemm, batch, column, depth));
    prelude_formula(prelude, "read_term", "Index batch, Index row, Index column, Index depth, float &x, float &weight",
                    formula);
    prelude_dim(prelude, "SHAPE_N", gemm->n);
    prelude_dim(prelude, "SHAPE_K", gemm->k);
}
