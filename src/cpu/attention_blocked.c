// Attention in blocks of queries and keys, with a running softmax, so that the scores never leave the cache.
#include "cpu/attention.h"
#include "cpu/matrix.h"

#include <math.h>
#include <string.h>

enum { MAX_BLOCK_QUERIES = 192, BLOCK_KEYS = 256, STRIP_QUERIES = 24, TASKS_PER_THREAD = 3 };

// Where things are in a thread's share of the workspace, in this order.
enum { PART_QUERIES, PART_KEYS, PART_VALUES, PART_SUMS, PART_SCORES, PART_EPILOGUE };

typedef struct {
    Attention attention;
    const Routines *routines;
    int64_t block_queries, blocks;
    int64_t offsets[PART_EPILOGUE + 1], share_size;
} Run;

// One block of queries of one head.
typedef struct {
    const Run *run;
    char *memory;
    int64_t plane, first_query, n_queries, first_key, n_keys;
    Rows queries, sums;
    float highest[MAX_BLOCK_QUERIES], totals[MAX_BLOCK_QUERIES];
} Head;

// Scores' rows are a little longer than they need be, so that they fall in different sets of the cache.
static const ptrdiff_t SCORES_STEP = BLOCK_KEYS * WORD + CACHE_LINE;

static char *part(const Head *head, int which) { return head->memory + head->run->offsets[which]; }

static Block operand_from(const Head *head, AttentionOperand operand, int64_t row) {
    Block block = attention_matrix(&head->run->attention, operand, head->plane);
    block.data += row * block.row_step;
    return block;
}

// Rows of an operand as float32: where they lie if they can be, and otherwise converted into `spare`.
static Rows as_floats(const Head *head, AttentionOperand operand, Block from, int64_t rows, int64_t columns,
                      Rows spare) {
    const DType dtype = head->run->attention.operands[operand].dtype;
    if (dtype == KILN_FLOAT32 && from.column_step == sizeof(float))
        return (Rows){from.data, from.row_step};
    read_floats(head->run->routines, spare, from, dtype, rows, columns);
    return spare;
}

static void scale_sums(const Head *head, int64_t query, float factor) {
    const Block row = {rows_at(head->sums, query, 0).data, 0, sizeof(float)};
    head->run->routines->block[ROUTINE_MUL]((Block[]){row, row, {(char *)&factor}}, 1, head->run->attention.width);
}

// Turns one query's scores into weights. Those of the keys that it does not see become 0.
static void weigh_query(Head *head, int64_t query, float *scores, int64_t count) {
    const Attention *attention = &head->run->attention;
    const int64_t visible =
        max_i64(0, min_i64(count, attention_visible(attention, head->first_query + query) - head->first_key));
    float converted[BLOCK_KEYS];
    const float *bias = NULL;
    if (attention->has_bias) {
        Block from = operand_from(head, BIAS, head->first_query + query);
        from.data += head->first_key * from.column_step;
        bias = (const float *)as_floats(head, BIAS, from, 1, visible, (Rows){(char *)converted}).data;
    }
    const float before = head->highest[query];
    const float total = head->run->routines->weigh_scores(scores, bias, visible, attention->node->attrs.attention.scale,
                                                          &head->highest[query]);
    if (visible < count)
        memset(scores + visible, 0, (size_t)(count - visible) * sizeof(float));
    if (before != -INFINITY && before != head->highest[query]) {
        const float shrink = expf(before - head->highest[query]);
        scale_sums(head, query, shrink);
        head->totals[query] *= shrink;
    }
    head->totals[query] += total;
}

static void attend_strip(Head *head, int64_t first, int64_t count) {
    const Attention *attention = &head->run->attention;
    const Routines *routines = head->run->routines;
    const int64_t seen =
        min_i64(head->n_keys, attention_visible(attention, head->first_query + first + count - 1) - head->first_key);
    if (seen <= 0)
        return;
    const Rows scores = {part(head, PART_SCORES), SCORES_STEP};
    const FloatProduct product = {rows_at(head->queries, first, 0),
                                  part(head, PART_KEYS),
                                  count,
                                  head->n_keys,
                                  attention->depth,
                                  {.out = scores}};
    multiply_packed(routines, &product, 0, seen);
    for (int64_t i = 0; i < count; i++)
        weigh_query(head, first + i, (float *)rows_at(scores, i, 0).data, seen);
    for (int64_t column = 0; column < attention->width; column += routines->panel_width) {
        const Rows sums = rows_at(head->sums, first, column);
        const PanelProduct weighted = plain_product(
            scores, panel_at(routines, part(head, PART_VALUES), head->n_keys, attention->width, column), count,
            min_i64(routines->panel_width, attention->width - column), seen, (Finish){sums, .out = sums});
        routines->multiply_floats(&weighted);
    }
}

static void attend_block(void *argument, int64_t task, int worker) {
    const Run *run = argument;
    const Attention *attention = &run->attention;
    Head head = {run, workspace_share(attention->call, run->share_size, worker), task / run->blocks,
                 task % run->blocks * run->block_queries};
    head.n_queries = min_i64(run->block_queries, attention->queries - head.first_query);
    head.queries = as_floats(&head, QUERIES, operand_from(&head, QUERIES, head.first_query), head.n_queries,
                             attention->depth, (Rows){part(&head, PART_QUERIES), attention->depth * WORD});
    head.sums = (Rows){part(&head, PART_SUMS), attention->width * WORD};
    memset(head.sums.data, 0, (size_t)(head.n_queries * head.sums.step));
    for (int64_t query = 0; query < head.n_queries; query++)
        head.highest[query] = -INFINITY;

    const int64_t keys = attention_visible(attention, head.first_query + head.n_queries - 1);
    for (; head.first_key < keys && !is_cancelled(attention->call); head.first_key += BLOCK_KEYS) {
        head.n_keys = min_i64(BLOCK_KEYS, keys - head.first_key);
        pack_floats(run->routines, part(&head, PART_KEYS), operand_from(&head, KEYS, head.first_key),
                    attention->operands[KEYS].dtype, head.n_keys, attention->depth);
        pack_floats(run->routines, part(&head, PART_VALUES), transposed(operand_from(&head, VALUES, head.first_key)),
                    attention->operands[VALUES].dtype, attention->width, head.n_keys);
        for (int64_t first = 0; first < head.n_queries; first += STRIP_QUERIES)
            attend_strip(&head, first, min_i64(STRIP_QUERIES, head.n_queries - first));
    }

    const bool empty_is_zero = attention->node->attrs.attention.zero_empty_rows || !attention->keys;
    for (int64_t query = 0; query < head.n_queries; query++)
        scale_sums(&head, query, head.totals[query] == 0 && empty_is_zero ? 0 : 1 / head.totals[query]);
    Finisher finisher;
    finisher_start(&finisher, attention->epilogue, attention->call, part(&head, PART_EPILOGUE), head.plane);
    finisher_complete(&finisher, (Tile){head.first_query, 0, head.n_queries, attention->width}, head.sums);
}

// The size of each part before the epilogue's is a whole number of cache lines.
static Dim part_size(const Node *node, int which) {
    const int widest_vector = CACHE_LINE / WORD;
    const bool holds_depth = which == PART_QUERIES || which == PART_KEYS;
    const Shape *shape = holds_depth ? &node->in[KEYS]->shape : &node->shape;
    const Dim row_size = dim_times(dim_div_up(shape->dims[shape->rank - 1], dim_of(widest_vector)), CACHE_LINE);
    if (which == PART_SCORES)
        return dim_of(STRIP_QUERIES * SCORES_STEP);
    return dim_times(row_size, which == PART_KEYS || which == PART_VALUES ? BLOCK_KEYS : MAX_BLOCK_QUERIES);
}

typedef struct {
    const AttentionPlan *shared;
    Dim offsets[PART_EPILOGUE + 1], share_size;
} Plan;

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    Plan *plan = NEW(kernel->arena, Plan);
    plan->shared = attention_plan(kernel);
    for (int which = 0; which < PART_EPILOGUE; which++)
        plan->offsets[which + 1] = dim_add(plan->offsets[which], part_size(kernel->group->anchor, which));
    plan->share_size = dim_plus(plan->offsets[PART_EPILOGUE], (int64_t)epilogue_memory(plan->shared->epilogue));
    kernel->state = plan;
    kernel->workspace = workspace_of_shares(dim_of(kernel->device->threads), plan->share_size);
}

static void enqueue(const Kernel *kernel, const Call *call) {
    const Plan *plan = kernel->state;
    Run run = {attention_of(plan->shared, kernel->group, call), routines_of(kernel->device),
               .share_size = evaluate(call, plan->share_size)};
    const Attention *attention = &run.attention;
    for (int which = 0; which <= PART_EPILOGUE; which++)
        run.offsets[which] = evaluate(call, plan->offsets[which]);
    const double work = (double)(attention->planes * (attention->queries + STRIP_QUERIES)) *
                        (double)(attention->keys * (attention->depth + attention->width));
    const int threads = threads_for(kernel->device, work / run.routines->lanes * VECTOR_NS);
    const int64_t blocks = max_i64(divide_up(attention->queries, MAX_BLOCK_QUERIES),
                                   divide_up(threads > 1 ? threads * TASKS_PER_THREAD : 1, attention->planes));
    run.block_queries = round_up(divide_up(attention->queries, blocks), STRIP_QUERIES);
    run.blocks = divide_up(attention->queries, run.block_queries);
    parallel_for(threads, attention->planes * run.blocks, attend_block, &run);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind == GROUP_ATTENTION && dtype_compute(group->anchor->dtype) == KILN_FLOAT32)
        propose_time(proposals, attention_work(group->anchor) / routines_of(device)->lanes * VECTOR_NS);
}

const Tactic cpu_tactic_blocked_attention = {
    .name = "blocked_attention", .propose = propose, .load = load, .enqueue = enqueue};
