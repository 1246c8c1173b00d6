#include "cuda/gemm/problem.h"

#include "cuda/driver/target.h"
#include "cuda/tactics.h"

#include <math.h>

const Tactic *const cuda_product_tactics[] = {&product_hopper, &product_line,   &product_mma, &product_gemv,
                                              &product_simt,  &product_repair, NULL};

double typical_bytes(const Node *node) {
    return (double)dim_typical(shape_elements(&node->shape)) * dtype_size(node->dtype);
}

GemmProblem problem_create(const Group *group, const Node *node, const Node *addend) {
    const Gemm gemm = gemm_of(node);
    GemmProblem problem = {
        .group = group,
        .gemm = gemm,
        .addend = addend,
        .dtype = node->in[LEFT]->dtype,
        .element = dtype_size(node->in[LEFT]->dtype),
        .batch = fmax(1, (double)dim_typical(gemm.batch)),
        .rows = fmax(1, (double)dim_typical(gemm.rows)),
        .columns = fmax(1, (double)dim_typical(gemm.columns)),
        .depth = fmax(1, (double)dim_typical(gemm.depth)),
    };
    const Node *operands[] = {node->in[LEFT], node->in[RIGHT], addend ? addend->in[LEFT] : NULL,
                              addend ? addend->in[RIGHT] : NULL};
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
            *(operand % 2 == LEFT ? &problem.left_bytes : &problem.right_bytes) +=
                fmin(bytes, typical_bytes(operands[operand]));
    }
    return problem;
}

bool problem_of(const Group *group, GemmProblem *problem) {
    if (group->kind != GROUP_MATMUL && group->kind != GROUP_CONV)
        return false;
    *problem = problem_create(group, group->anchor, NULL);
    return true;
}

GemmProblem problem_addend(const GemmProblem *problem) { return problem_create(problem->group, problem->addend, NULL); }

const char *gemm_tensor_type(const Node *node, const GpuTarget *target) {
    const DType dtype = node->in[LEFT]->dtype;
    if (target->sm < SM_TURING || node->in[RIGHT]->dtype != (dtype == KILN_UINT8 ? KILN_INT8 : dtype))
        return NULL;
    switch (dtype) {
    case KILN_FLOAT16: return "f16";
    case KILN_INT8: return "i8";
    case KILN_UINT8: return "u8";
    case KILN_BFLOAT16: return target->sm >= SM_AMPERE ? "bf16" : NULL;
    case KILN_FLOAT32: return target->sm >= SM_AMPERE && node->attrs.gemm.tf32 ? "Tf32" : NULL;
    case KILN_FLOAT8_E4M3FN: return target->has_wgmma ? "E4m3" : NULL;
    default: return NULL;
    }
}

double memory_us(double bytes, const GpuTarget *target) {
    const double cache_speedup = 1.6, cached = fmin(bytes, (double)target->l2_bytes / 2);
    return (cached / cache_speedup + bytes - cached) / target->bytes_per_us;
}

double problem_memory_us(const GemmProblem *problem, const GpuTarget *target) {
    return memory_us(problem->left_bytes + problem->right_bytes + problem->epilogue_bytes, target);
}

double contended(double a, double b) { return sqrt(hypot(a * a, b * b)); }

bool triggers_late(double estimate_us) {
    const double short_us = 6;
    return estimate_us > short_us;
}

int64_t problem_tiles(const Gemm *gemm, const KernelArgs *call, int tile_rows, int tile_columns) {
    return dim_eval(gemm->batch, call->symbols, NULL) *
           divide_up(dim_eval(gemm->rows, call->symbols, NULL), tile_rows) *
           divide_up(dim_eval(gemm->columns, call->symbols, NULL), tile_columns);
}

Prelude problem_prelude(Arena *arena, const GemmProblem *problem, int tile_columns) {
    Prelude prelude = prelude_create(arena, problem->group);
    text_format(&prelude.text, "#include \"primitives/tiles.cuh\"\n");
    prelude_need_type(&prelude, KILN_INT32); // indices, which cannot be defined inside a struct
    prelude_need_type(&prelude, KILN_INT64);
    prelude_type(&prelude, "Sum", problem->gemm.accumulator);
    prelude_dim(&prelude, "BATCH", problem->gemm.batch);
    prelude_dim(&prelude, "ROWS", problem->gemm.rows);
    prelude_dim(&prelude, "COLUMNS", problem->gemm.columns);
    prelude_dim(&prelude, "DEPTH", problem->gemm.depth);
    prelude_int(&prelude, "TILE_COLUMNS", tile_columns);
    return prelude;
}

void define_member(Prelude *prelude, const char *name, const char *parameters, const Formula *formula) {
    text_format(&prelude->text, "static ");
    prelude_formula(prelude, name, parameters, formula);
}

// ---- Ranking ----

void candidates_add(Candidates *candidates, const void *parameters, size_t size, double estimate_us) {
    Config config = {.estimate_us = estimate_us};
    assert(size <= sizeof config.parameters);
    memcpy(config.parameters, parameters, size);
    VEC_PUSH(candidates->arena, &candidates->all, config);
}

// By how much a candidate's chances fall once a similar one is taken.
static double likeness(const Config *a, const Config *b) {
    enum { LEADING_PARAMETERS = 6 };
    const double for_each = 1.01, for_the_tile = 1.04;
    double factor = a->parameters[0] == b->parameters[0] && a->parameters[1] == b->parameters[1] ? for_the_tile : 1;
    for (int i = 0; i < LEADING_PARAMETERS; i++)
        factor *= a->parameters[i] == b->parameters[i] ? for_each : 1;
    return factor;
}

void candidates_propose(Candidates *candidates, int count, Proposals *proposals) {
    const Config *all = candidates->all.items;
    const int n = candidates->all.count;
    double *scores = NEW_ARRAY(candidates->arena, double, n);
    for (int i = 0; i < n; i++)
        scores[i] = all[i].estimate_us;
    for (int taken = 0; taken < count && taken < n; taken++) {
        int best = 0;
        for (int i = 1; i < n; i++)
            best = scores[i] < scores[best] ? i : best;
        VEC_PUSH(proposals->arena, &proposals->configs, all[best]);
        for (int i = 0; i < n; i++)
            scores[i] *= likeness(&all[i], &all[best]);
        scores[best] = INFINITY;
    }
}
