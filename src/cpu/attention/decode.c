// The heads that share keys and values read them together, once and where they lie. Threads take parts of the keys, and
// the parts' sums are then joined, as in flash-decoding. A part's size is fixed, so no result depends on the threads.
#include "cpu/attention/decode.h"

#include "cpu/gemm/panels.h"

enum { PART_KEYS = 128, MOST_HEADS = 8, MOST_DEPTH = 512 };

// For one head and one part. Its sums of weighted values follow.
typedef struct {
    float highest, total;
} PartSums;

typedef struct {
    const AttentionRun *attention;
    const Routines *routines;
    int64_t sharing, parts;
    int64_t part_size; // of one PartSums with its values
    char *sums, *shares;
    _Atomic bool has_nan;
} DecodeRun;

static bool is_cache_type(DType dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16;
}

static bool may_decode(const Node *node, const Routines *routines) {
    const Dim depth = node->in[KEYS]->shape.dims[3], width = node->shape.dims[3];
    return dim_lower_bound(node->shape.dims[2]) <= 1 && is_cache_type(node->in[KEYS]->dtype) &&
           is_cache_type(node->in[VALUES]->dtype) && !depth.poly && !width.poly && depth.constant <= MOST_DEPTH &&
           depth.constant % routines->lanes == 0 && width.constant % routines->lanes == 0;
}

static int64_t part_size(int64_t width) { return round_up((int64_t)sizeof(PartSums) + width * WORD, CACHE_LINE); }

Dim decode_workspace(const Kernel *kernel, const AttentionState *state) {
    const Node *node = kernel->group->anchor;
    if (!may_decode(node, routines_of(kernel->device)))
        return dim_of(0);
    const Dim parts = dim_div_up(node->in[KEYS]->shape.dims[2], dim_of(PART_KEYS));
    return dim_add(
        dim_times(dim_mul(shape_product(&node->shape, 0, 2), parts), part_size(node->shape.dims[3].constant)),
        workspace_of_shares(dim_of(kernel->device->threads), dim_of((int64_t)epilogue_memory(state->epilogue))));
}

static PartSums *sums_of(const DecodeRun *run, int64_t plane, int64_t part) {
    return (PartSums *)(run->sums + (plane * run->parts + part) * run->part_size);
}

// `count` heads from `plane` on, with the keys of one part.
static void attend_part(DecodeRun *run, int64_t plane, int64_t count, int64_t part) {
    const AttentionRun *attention = run->attention;
    const Routines *routines = run->routines;
    const int64_t first = part * PART_KEYS, keys = min_i64(PART_KEYS, attention->keys - first);
    _Alignas(CACHE_LINE) float queries[MOST_HEADS * MOST_DEPTH], scores[MOST_HEADS][PART_KEYS];
    StridedBlock from = attention_matrix(attention, QUERIES, plane);
    from.row_step = attention->operands[QUERIES].head_step;
    const Rows left = {(char *)queries, attention->depth * WORD}, weights = {(char *)scores, sizeof scores[0]};
    read_floats(routines, left, from, attention->operands[QUERIES].dtype, count, attention->depth);
    attention_scale_queries(attention, routines, left, left, count);

    const StridedBlock k = attention_matrix(attention, KEYS, plane), v = attention_matrix(attention, VALUES, plane);
    const Rows own_keys = {k.data + first * k.row_step, k.row_step},
               own_values = {v.data + first * v.row_step, v.row_step};
    const bool keys_are_dense = k.row_step == attention->depth * k.column_step;
    const bool values_are_dense = v.row_step == attention->width * v.column_step;
    const bool is_last = part == run->parts - 1;
    const char *next_keys = !keys_are_dense || (is_last && plane + count == attention->planes) ? NULL
                            : is_last ? attention_matrix(attention, KEYS, plane + count).data
                                      : own_keys.data + keys * own_keys.step;
    routines->score_keys(&(CacheGemm){left, own_keys, weights, attention->operands[KEYS].dtype, count, keys,
                                      attention->depth, values_are_dense ? own_values.data : NULL});
    for (int64_t i = 0; i < count; i++) {
        float spare[PART_KEYS];
        const float *bias = attention_read_bias(attention, routines, plane + i, 0, first, scores[i], keys, spare);
        PartSums *sums = sums_of(run, plane + i, part);
        ScoreRow row = {scores[i], bias, keys, -INFINITY};
        attention_weigh(attention, routines, &row, 1);
        sums->highest = row.highest;
        sums->total = row.total;
        if (isnan(sums->total))
            run->has_nan = true;
    }
    const Rows out = {(char *)(sums_of(run, plane, part) + 1), run->parts * run->part_size};
    routines->weigh_values(&(CacheGemm){weights, own_values, out, attention->operands[VALUES].dtype, count, keys,
                                        attention->width, next_keys});
}

static void part_task(void *argument, int64_t task, int worker) {
    (void)worker;
    DecodeRun *run = argument;
    for (int64_t done = 0; done < run->sharing && !is_cancelled(run->attention->call); done += MOST_HEADS)
        attend_part(run, task / run->parts * run->sharing + done, min_i64(MOST_HEADS, run->sharing - done),
                    task % run->parts);
}

static void join_task(void *argument, int64_t plane, int worker) {
    const DecodeRun *run = argument;
    const AttentionRun *attention = run->attention;
    float highest = -INFINITY, total = 0;
    for (int64_t part = 0; part < run->parts; part++)
        highest = fmaxf(highest, sums_of(run, plane, part)->highest);
    float *joined = (float *)(sums_of(run, plane, 0) + 1);
    for (int64_t part = 0; part < run->parts; part++) {
        const PartSums *own = sums_of(run, plane, part);
        const float factor = own->highest == highest ? 1 : expf(own->highest - highest);
        total += own->total * factor;
        for (int64_t i = 0; part == 0 && i < attention->width; i++)
            joined[i] *= factor;
        for (int64_t i = 0; part > 0 && i < attention->width; i++)
            joined[i] += ((const float *)(own + 1))[i] * factor;
    }
    const float reciprocal = total == 0 && attention->node->attrs.attention.zero_empty_rows ? 0 : 1 / total;
    for (int64_t i = 0; i < attention->width; i++)
        joined[i] *= reciprocal;
    Finisher finisher;
    finisher_start(&finisher, attention->epilogue, attention->call,
                   run->shares + worker * epilogue_memory(attention->epilogue), plane);
    finisher_complete(&finisher, (Tile){0, 0, 1, attention->width}, (Rows){(char *)joined});
}

bool attention_decode(const Device *device, const AttentionRun *attention) {
    const Matrices *keys = &attention->operands[KEYS], *values = &attention->operands[VALUES];
    if (attention->queries != 1 || !attention->keys || attention_visible(attention, 0) < attention->keys ||
        keys->heads_sharing != values->heads_sharing || !may_decode(attention->node, routines_of(device)))
        return false;
    DecodeRun run = {attention,
                     routines_of(device),
                     keys->heads_sharing,
                     divide_up(attention->keys, PART_KEYS),
                     part_size(attention->width),
                     workspace_share(attention->call, 0, 0)};
    const int64_t sums_size = attention->planes * run.parts * run.part_size, caches = attention->planes / run.sharing;
    run.shares = run.sums + sums_size;
    const int64_t row_size = attention->depth * dtype_size(keys->dtype) + attention->width * dtype_size(values->dtype);
    parallel_for(threads_for(device, (double)(caches * attention->keys * row_size) * MEMORY_NS), caches * run.parts,
                 part_task, &run);
    if (is_cancelled(attention->call))
        return true;
    if (run.has_nan)
        return false;
    parallel_for(threads_for(device, (double)sums_size * MEMORY_NS), attention->planes, join_task, &run);
    return true;
}
