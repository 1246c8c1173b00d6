// Raises as few layers as it can to wider precisions, until the outputs are within the error budget.
//
// One engine measures every layer's sensitivity: it holds each layer in each precision, and an extra input chooses
// among them. That orders the raises; real engines then find how many of them are needed.
#include "passes/precision/quantize.h"
#include "precision/calibration_session.h"

typedef enum { LEVEL_EXACT, LEVEL_HALF, LEVEL_QUANTIZED, LEVELS } Level;

typedef struct {
    const char *name;
    int index;
    Precision precision, half; // its own, and that in floating point
    Level level;
} RaisableLayer;

// One layer, one level wider.
typedef struct {
    const RaisableLayer *layer;
    Level to;
    double sensitivity; // the error of the layer alone, at the level that it leaves
    double gain;
    bool is_taken;
} Raise;

typedef struct {
    CalibrationSession *session;
    Arena *arena;
    int n_outputs;
    kiln_tensor *references; // by sample, then output
    VEC(RaisableLayer *) layers;
    VEC(Raise) raises;

    // While the engine with the switches is built.
    Table *by_name;
    const PassContext *context;
    const bool *quantized;
    Node *switches;
} Budget;

static const char switches_name[] = "kiln: the level of each layer";

// The largest error among the outputs.
static double error_of(const Budget *budget, const Probe *probe) {
    Arena *arena = arena_scratch();
    Deviation *deviations = NEW_ARRAY(arena, Deviation, budget->n_outputs);
    for (int sample = 0; sample < budget->session->kept.count; sample++) {
        probe_run(probe, &budget->session->kept.items[sample]);
        for (int i = 0; i < budget->n_outputs; i++) {
            Arena *scratch = arena_scratch();
            const kiln_tensor *reference = &budget->references[sample * budget->n_outputs + i];
            kiln_tensor actual = probe_read(scratch, probe, reference->name);
            deviation_add(&deviations[i], &actual, reference);
            arena_destroy(scratch);
        }
    }
    double error = 0;
    for (int i = 0; i < budget->n_outputs; i++)
        error = fmax(error, deviation_error(&deviations[i]));
    arena_destroy(arena);
    return error;
}

static void find_references(Budget *budget) {
    const CalibrationSession *session = budget->session;
    Arena *scratch = arena_scratch();
    Probe probe = probe_create(scratch, session, PRECISION_FP32, NULL, NULL, NULL);
    budget->n_outputs = kiln_engine_output_count(probe.engine);
    budget->references = NEW_ARRAY(budget->arena, kiln_tensor, session->kept.count * budget->n_outputs);
    for (int sample = 0; sample < session->kept.count; sample++) {
        probe_run(&probe, &session->kept.items[sample]);
        for (int i = 0; i < budget->n_outputs; i++) {
            kiln_tensor *reference = &budget->references[sample * budget->n_outputs + i];
            *reference = probe_read(budget->arena, &probe, kiln_engine_output(probe.engine, i)->name);
            reference->name = arena_format(budget->arena, "%s", reference->name);
        }
    }
    arena_destroy(scratch);
}

// ---- The engine with a switch for each layer ----

// TF32 has float16's precision and more than its range, so for want of a type it is judged as float16.
static Node *rounded(Graph *g, Node *x, Precision precision) {
    if (precision == PRECISION_FP32)
        return x;
    return build_cast(g, build_cast(g, x, precision == PRECISION_BF16 ? KILN_BFLOAT16 : KILN_FLOAT16), x->dtype);
}

static bool is_candidate(const PassContext *context, const Node *node) {
    return node_is_layer(node) && node->op != OP_RECURRENCE && node->origin && !node->is_constant &&
           dtype_size(node->in[0]->dtype) > 1 && dtype_compute(node->dtype) == KILN_FLOAT32 &&
           node_precision(context, node) != PRECISION_FP32;
}

static Node *add_switch(Graph *g, Node *node, void *argument) {
    const Budget *budget = argument;
    if (!is_candidate(budget->context, node))
        return node;
    const RaisableLayer *layer = table_get_string(budget->by_name, node->origin->name);
    Node *in[4] = {0}, *variants[LEVELS] = {0};
    for (int i = 0; i < node->n_in; i++)
        in[i] = i < multiplied_operands(node) ? rounded(g, node->in[i], layer->half) : node->in[i];
    variants[LEVEL_HALF] = build_like(g, node, in);
    if (budget->quantized[node->id])
        variants[LEVEL_QUANTIZED] = build_calibrated_gemm(g, budget->context, node);
    Node *level = build_slice_axis(g, budget->switches, 0, dim_of(layer->index), dim_of(1)), *y = node;
    for (Level own = LEVEL_HALF; own < LEVELS && variants[own]; own++)
        y = build_select(g, build_binary_with(g, MAP_EQUAL, level, own), rounded(g, variants[own], layer->half), y);
    return y;
}

static void list_candidates(Budget *budget, const Graph *g) {
    budget->by_name = table_create(budget->arena);
    FOR_EACH_NODE (node, g) {
        if (!is_candidate(budget->context, node))
            continue;
        RaisableLayer *layer = table_get_string(budget->by_name, node->origin->name);
        if (!layer) {
            layer = NEW(budget->arena, RaisableLayer);
            *layer = (RaisableLayer){arena_format(budget->arena, "%s", node->origin->name), budget->layers.count,
                                     node_precision(budget->context, node), node_float_precision(budget->context, node),
                                     LEVEL_HALF};
            table_put_string(budget->by_name, layer->name, layer);
            VEC_PUSH(budget->arena, &budget->layers, layer);
        }
        if (budget->quantized[node->id])
            layer->level = LEVEL_QUANTIZED;
    }
}

static void add_switches(void *argument, Model *model, const PassOptions *given) {
    Budget *budget = argument;
    Graph *g = model->main;
    PassOptions options = *given;
    // Merged products would be one layer, and could not be measured apart.
    options.disabled = arena_format(budget->arena, "merge-products,%s", given->disabled ? given->disabled : "");
    budget->context = passes_optimize(budget->arena, model, &options);
    budget->quantized = choose_quantized(budget->arena, g, budget->context);
    list_candidates(budget, g);

    int n_inputs = g->inputs.count;
    const char **names = NEW_ARRAY(model->arena, const char *, n_inputs + 1);
    for (int i = 0; i <= n_inputs; i++)
        names[i] = i < n_inputs ? model->input_names[i] : switches_name;
    model->input_names = names;
    g->cursor = g->first;
    budget->switches = build_input(g, KILN_INT32, &SHAPE(dim_of(budget->layers.count)));
    g->cursor = NULL;
    graph_dce(g);
    // graph_dce has numbered the nodes anew.
    budget->quantized = choose_quantized(budget->arena, g, budget->context);
    graph_rewrite(g, add_switch, budget);
}

static int compare_gains(const void *left, const void *right) {
    const Raise *a = left, *b = right;
    if (a->gain != b->gain)
        return a->gain > b->gain ? -1 : 1;
    return a->layer != b->layer ? a->layer->index - b->layer->index : (int)b->to - (int)a->to;
}

// Errors of different layers are about independent, so their squares add.
static void rank_raises(Budget *budget) {
    const CalibrationSession *session = budget->session;
    Arena *scratch = arena_scratch();
    Probe probe = probe_create(scratch, session, session->source->precision, &session->decisions, add_switches, budget);
    int64_t count = budget->layers.count;
    int32_t *levels = NEW_ARRAY(scratch, int32_t, count);
    probe_bind(&probe, &(kiln_tensor){switches_name, KILN_INT32, 1, &count, levels, (size_t)count * sizeof *levels});
    for (int i = 0; i < count; i++) {
        log_progress(session->log, "measuring sensitivity", i, count);
        const RaisableLayer *layer = budget->layers.items[i];
        double wider = 0;
        for (Level level = LEVEL_HALF; level <= layer->level; level++) {
            levels[i] = (int32_t)level;
            double error = error_of(budget, &probe);
            double gain = isinf(error) ? INFINITY : fmax(error * error - wider * wider, 0);
            VEC_PUSH(budget->arena, &budget->raises, (Raise){layer, level - 1, error, gain});
            wider = error;
        }
        levels[i] = LEVEL_EXACT;
    }
    if (count)
        qsort(budget->raises.items, (size_t)budget->raises.count, sizeof(Raise), compare_gains);
    arena_destroy(scratch);
}

// ---- The search, on real engines ----

static Precision target_of(const Raise *raise) {
    return raise->to == LEVEL_EXACT ? PRECISION_FP32 : raise->layer->half;
}

// Later records win, so the widest come last.
static void write_raises(const Budget *budget, Text *decisions) {
    for (int to = LEVEL_HALF; to >= LEVEL_EXACT; to--)
        for (const Raise *raise = budget->raises.items; raise < budget->raises.items + budget->raises.count; raise++)
            if (raise->is_taken && (int)raise->to == to)
                decide_precision(decisions, DECISION_LAYER, raise->layer->name, target_of(raise));
}

static double try_raises(const Budget *budget) {
    const CalibrationSession *session = budget->session;
    Arena *scratch = arena_scratch();
    Text decisions = text_create(scratch);
    text_append(&decisions, session->decisions.data, session->decisions.size);
    write_raises(budget, &decisions);
    Probe probe = probe_create(scratch, session, session->source->precision, &decisions, NULL, NULL);
    double error = error_of(budget, &probe);
    arena_destroy(scratch);
    return error;
}

static void take_first(Budget *budget, int count) {
    for (int i = 0; i < budget->raises.count; i++)
        budget->raises.items[i].is_taken = i < count;
}

// Takes the fewest of the first raises that meet the budget, found by doubling and then halving. Returns the error,
// which is beyond the budget if even all of them do not.
static double take_enough(Budget *budget) {
    double limit = budget->session->request->max_error, reached = INFINITY;
    int too_few = 0, enough = budget->raises.count + 1;
    while (too_few + 1 < enough) {
        bool is_bounded = enough <= budget->raises.count;
        int count =
            is_bounded ? (too_few + enough) / 2 : (int)min_i64(max_i64(2 * (int64_t)too_few, 1), budget->raises.count);
        take_first(budget, count);
        double error = try_raises(budget);
        *(error <= limit ? &enough : &too_few) = count;
        reached = error <= limit ? error : reached;
    }
    take_first(budget, enough);
    return reached;
}

// The order is only an estimate, so a raise that was taken on the way may not be needed.
static double drop_needless(Budget *budget, double reached) {
    enum { MOST_TRIES = 4 };
    int taken = 0;
    while (taken < budget->raises.count && budget->raises.items[taken].is_taken)
        taken++;
    for (int i = taken - 2; i >= 0 && i >= taken - 1 - MOST_TRIES; i--) {
        budget->raises.items[i].is_taken = false;
        double error = try_raises(budget);
        if (error <= budget->session->request->max_error)
            reached = error;
        else
            budget->raises.items[i].is_taken = true;
    }
    return reached;
}

static void report(const Budget *budget, double before, double reached) {
    const CalibrationSession *session = budget->session;
    bool *is_listed = NEW_ARRAY(budget->arena, bool, budget->layers.count);
    int raised = 0;
    for (int to = LEVEL_EXACT; to <= LEVEL_HALF; to++)
        for (const Raise *raise = budget->raises.items; raise < budget->raises.items + budget->raises.count; raise++) {
            if (!raise->is_taken || (int)raise->to != to || is_listed[raise->layer->index])
                continue;
            is_listed[raise->layer->index] = true;
            raised++;
            log_message(
                session->log, KILN_LOG_INFO, "raised \"%s\" from %s to %s; alone it caused an error of %.3g",
                raise->layer->name,
                precision_name(raise->layer->level == LEVEL_QUANTIZED ? raise->layer->precision : raise->layer->half),
                precision_name(target_of(raise)), raise->sensitivity);
        }
    log_message(session->log, KILN_LOG_INFO,
                "raised %d of %d layers, which took the error from %.3g to %.3g; the budget is %g", raised,
                budget->layers.count, before, reached, session->request->max_error);
}

void meet_budget(CalibrationSession *session) {
    session_keep_samples(session, "max-error");
    Budget budget = {session, arena_scratch()};
    double limit = session->request->max_error;
    find_references(&budget);
    double before = try_raises(&budget);
    if (before <= limit) {
        log_message(session->log, KILN_LOG_INFO, "the error is %.3g with no layer raised; the budget is %g", before,
                    limit);
    } else {
        rank_raises(&budget);
        double reached = take_enough(&budget);
        if (reached <= limit) {
            report(&budget, before, drop_needless(&budget, reached));
            write_raises(&budget, &session->decisions);
        } else {
            decide_precision(&session->decisions, DECISION_PATTERN, "*", PRECISION_FP32);
            log_message(session->log, KILN_LOG_WARNING,
                        "raising single layers does not bring the error of %.3g within %g, so the whole engine is fp32",
                        before, limit);
        }
    }
    arena_destroy(budget.arena);
}
