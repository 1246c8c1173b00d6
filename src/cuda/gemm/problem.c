#include "cuda/gemm/problem.h"

#include <unistd.h>

GemmProblem problem_create(const Group *group, const Node *node, const Node *addend) {
    const Gemm gemm = gemm_of(node);
    GemmProblem problem = {
        .group = group,
        .gemm = gemm,
        .addend = addend,
        .dtype = node->in[SIDE_A]->dtype,
        .element = dtype_size(node->in[SIDE_A]->dtype),
        .is_split = node->in[SIDE_A]->dtype == KILN_FLOAT32 && !node->attrs.gemm.tf32,
        .batch = fmax(1, (double)dim_typical(gemm.batch)),
        .m = fmax(1, (double)dim_typical(gemm.m)),
        .n = fmax(1, (double)dim_typical(gemm.n)),
        .k = fmax(1, (double)dim_typical(gemm.k)),
    };
    const Node *operands[] = {node->in[SIDE_A], node->in[SIDE_B], addend ? addend->in[SIDE_A] : NULL,
                              addend ? addend->in[SIDE_B] : NULL};
    for (int port = 0; port < group->n_ports; port++) {
        const double bytes = typical_bytes(group->ports[port].node);
        int operand = 0;
        StridedView view;
        while (operand < COUNT(operands) &&
               !(operands[operand] && group_operand(group, operands[operand], &view) && view.port == port))
            operand++;
        if (operand == COUNT(operands))
            problem.epilogue_bytes += fmin(bytes, 2 * typical_bytes(node));
        else
            *(operand % 2 == SIDE_A ? &problem.a_bytes : &problem.b_bytes) +=
                fmin(bytes, typical_bytes(operands[operand]));
    }
    return problem;
}

bool problem_of(const Group *group, GemmProblem *problem) {
    if (!group_is_gemm(group))
        return false;
    *problem = problem_create(group, group->anchor, NULL);
    return true;
}

GemmProblem problem_addend(const GemmProblem *problem) { return problem_create(problem->group, problem->addend, NULL); }

const char *gemm_tensor_type(const Node *node, const GpuTarget *target) {
    const DType dtype = node->in[SIDE_A]->dtype;
    if (node_is_packed_product(node) || !target_multiplies(target, dtype) ||
        node->in[SIDE_B]->dtype != (dtype == KILN_UINT8 ? KILN_INT8 : dtype))
        return NULL;
    switch (dtype) {
    case KILN_FLOAT16: return "f16";
    case KILN_INT8: return "i8";
    case KILN_UINT8: return "u8";
    case KILN_BFLOAT16: return "bf16";
    case KILN_FLOAT32:
        if (node->attrs.gemm.tf32)
            return "Tf32";
        return target_splits_floats(target) && dim_typical(gemm_of(node).k) >= SPLIT_DEPTH ? "SplitFloat" : NULL;
    case KILN_FLOAT8_E4M3FN: return "E4m3";
    default: return NULL;
    }
}

double problem_memory_us(const GemmProblem *problem, const GpuTarget *target) {
    return cached_memory_us(problem->a_bytes + problem->b_bytes + problem->epilogue_bytes, target);
}

bool triggers_late(double estimate_us) {
    const double short_us = 6;
    return estimate_us > short_us;
}

int64_t problem_tiles(const Gemm *gemm, const KernelArgs *call, int tile_m, int tile_n) {
    return size_in(call, gemm->batch) * divide_up(size_in(call, gemm->m), tile_m) *
           divide_up(size_in(call, gemm->n), tile_n);
}

int partial_sums_bytes(int sums_per_thread) {
    const int flag_bytes = 128;
    return WARP * sums_per_thread * 4 + flag_bytes;
}

uint64_t partial_sums_token(void) {
    uint64_t token;
    if (getentropy(&token, sizeof token) != 0)
        fail(KILN_INTERNAL, "the system gives no random numbers");
    return token;
}

Prelude problem_prelude(Arena *arena, const GemmProblem *problem, int tile_n) {
    Prelude prelude = prelude_create(arena, problem->group);
    text_format(&prelude.text, "#include \"primitives/tiles.cuh\"\n");
    prelude_need_type(&prelude, KILN_INT32); // indices, which cannot be defined inside a struct
    prelude_need_type(&prelude, KILN_INT64);
    prelude_type(&prelude, "Accumulator", problem->gemm.accumulator);
    prelude_int(&prelude, "IS_SPLIT", problem->is_split);
    prelude_dim(&prelude, "BATCH", problem->gemm.batch);
    prelude_dim(&prelude, "SHAPE_M", problem->gemm.m);
    prelude_dim(&prelude, "SHAPE_N", problem->gemm.n);
    prelude_dim(&prelude, "SHAPE_K", problem->gemm.k);
    prelude_int(&prelude, "TILE_N", tile_n);
    return prelude;
}

void define_member(Prelude *prelude, const char *name, const char *parameters, const Formula *formula) {
    text_format(&prelude->text, "static ");
    prelude_formula(prelude, name, parameters, formula);
}

double gemm_likeness(const Config *config, const Config *kept, int n_kept) {
    enum { LEADING_PARAMETERS = 6 };
    const double for_each = 1.01, for_the_tile = 1.04;
    const int32_t *own = config->parameters;
    double factor = 1;
    for (const Config *other = kept; other < kept + n_kept; other++) {
        factor *= own[0] == other->parameters[0] && own[1] == other->parameters[1] ? for_the_tile : 1;
        for (int i = 0; i < LEADING_PARAMETERS; i++)
            factor *= own[i] == other->parameters[i] ? for_each : 1;
    }
    return factor;
}
