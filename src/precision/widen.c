// Keeps in float32 the tensors that would overflow float16.
//
// The engine itself finds them: it runs on samples with its limit for overflow lowered, as a margin for other inputs.
// The node that reports is widened, and the engine is built again. A model that fits costs only those runs.
#include "backend/labels.h"
#include "compile/describe.h"
#include "ir/magnitude.h"
#include "passes/pass_context.h"
#include "precision/calibration_session.h"
#include "runtime/context.h"

enum { MOST_WIDENED = 64, PROBE_LIMIT = 16384, SMALL_SIZE = 32 };
// On made-up inputs, a loop may never end.
static const char MADE_UP_SECONDS[] = "10";
// It has float32's range and float16's precision, and still runs on tensor cores.
static const Precision WIDER = PRECISION_TF32;

typedef struct {
    CalibrationSession *session;
    Arena *home, *arena; // the second holds the present engine
    CompileOptions options;
    kiln_engine *engine;
    kiln_context *context;
    int n_widened;
} Widening;

static bool makes_halves(const CalibrationSession *session, Precision precision) {
    return (precision_is_quantized(precision) ? session->source->unquantized : precision) == PRECISION_FP16;
}

static Precision wider_on(const Device *device) {
    return device->lacking_precisions >> WIDER & 1 ? PRECISION_FP32 : WIDER;
}

// ---- Weights: their values are known ----

static bool overflows_half(const Graph *g, const Node *operand) {
    if (operand->op == OP_DEQUANTIZE)
        return operand->dtype == KILN_FLOAT32 &&
               !constant_within(g, operand->in[DEQUANTIZE_SCALES], 0,
                                ldexp(dtype_highest(KILN_FLOAT16).f, -operand->attrs.format.bits));
    return operand->is_constant && operand->dtype == KILN_FLOAT32 &&
           !constant_within(g, operand, 0, dtype_highest(KILN_FLOAT16).f);
}

static void widen_large_weights(CalibrationSession *session, const Graph *g, const PassContext *context,
                                Precision wider) {
    FOR_EACH_NODE (node, g) {
        Graph *bodies[2];
        for (int i = node_bodies(node, bodies); i-- > 0;)
            widen_large_weights(session, bodies[i], context, wider);
        if (!node_is_layer(node) || node->is_constant || !node->origin ||
            !makes_halves(session, node_precision(context, node)))
            continue;
        bool is_large = false;
        for (int i = 0; i < multiplied_operands(node); i++)
            is_large |= overflows_half(g, node->in[i]);
        if (!is_large)
            continue;
        decide_precision(&session->decisions, DECISION_LAYER, node->origin->name, wider);
        log_message(session->log, KILN_LOG_INFO, "%s stays in float32, since its weights pass float16's range",
                    origin_label(session->arena, node->origin));
    }
}

// ---- Activations: they show in a run ----

static void build(Widening *widening) {
    CalibrationSession *session = widening->session;
    arena_destroy(widening->arena);
    widening->context = NULL;
    widening->arena = arena_create(widening->home);
    session_save_decisions(session);
    const kiln_log_level level = session->log->level;
    if (widening->n_widened || widening->options.device != session->target)
        session->log->level = KILN_LOG_ERROR;
    kiln_status status;
    CATCH(status, widening->engine = engine_create(widening->arena, session->source, &widening->options));
    session->log->level = level;
    require_success(status);
}

static bool narrows(const kiln_engine *engine) {
    const Linker *linked = &engine->compiled->linked;
    for (int i = 0; i < linked->layers.count; i++)
        for (int j = 0; j < linked->layers.items[i]->group->n_nodes; j++)
            if (linked->layers.items[i]->group->nodes[j]->overflow_check)
                return true;
    return false;
}

static void run_sample(Widening *widening, const Sample *sample, bool is_made_up) {
    if (!widening->context) {
        Arena *own = arena_scratch(); // a context that is only half made must not go on holding the engine
        widening->context = context_create(own, widening->engine);
        arena_adopt(widening->arena, own);
    }
    kiln_context *context = widening->context;
    context->overflowed = NULL;
    context_set_overflow_limit(context, PROBE_LIMIT);
    context_set(context, "time-limit", is_made_up ? MADE_UP_SECONDS : "0");
    probe_run(&(Probe){widening->engine, context}, sample);
}

// False if the user has asked for this node's precision, or nothing is left to widen.
static bool widen(Widening *widening, const Origin *origin) {
    CalibrationSession *session = widening->session;
    const Decisions decided = decisions_read(session->arena, (Bytes){session->decisions.data, session->decisions.size});
    const Text *rules = &session->request->rules;
    const Decisions asked = decisions_read(session->arena, (Bytes){rules->data, rules->size});
    const Precision wider = wider_on(session->target);
    Precision own;
    if (widening->n_widened > MOST_WIDENED ||
        (origin && decisions_precision(&asked, origin->name, &own) && own == PRECISION_FP16))
        return false;
    const bool is_wide = origin && decisions_precision(&decided, origin->name, &own) && own <= WIDER;
    if (!origin || is_wide || widening->n_widened == MOST_WIDENED) {
        decide_precision(&session->decisions, DECISION_PATTERN, "*", wider);
        log_message(session->log, KILN_LOG_WARNING,
                    "too much of the model overflows float16, so the whole engine is %s", precision_name(wider));
        widening->n_widened = MOST_WIDENED;
    } else {
        decide_precision(&session->decisions, DECISION_LAYER, origin->name, wider);
        log_message(session->log, KILN_LOG_INFO,
                    "%s stays in float32, since its values come near the end of float16's range",
                    origin_label(session->arena, origin));
    }
    widening->n_widened++;
    return true;
}

// Widens until the sample runs. Returns the failure of a run that did not overflow.
static kiln_status widen_for(Widening *widening, const Sample *sample, bool is_made_up) {
    for (;;) {
        log_progress(widening->session->log, "probing for overflow", widening->n_widened, widening->n_widened + 1);
        kiln_status status;
        CATCH(status, run_sample(widening, sample, is_made_up));
        const Node *node = status && widening->context ? widening->context->overflowed : NULL;
        if (!node)
            return status;
        kiln_status_free(status);
        if (!widen(widening, node->origin))
            return NULL;
        build(widening);
    }
}

// Returns the code of the run, which may well fail: the model need not take what is made up.
static kiln_code try_made_up(Widening *widening, MadeUp kind, int64_t most) {
    Arena *scratch = arena_scratch();
    Sample sample;
    kiln_status status;
    CATCH(status, sample = make_up_sample(scratch, widening->session, widening->engine, kind, most));
    if (!status)
        status = widen_for(widening, &sample, true);
    arena_destroy(scratch);
    const kiln_code code = kiln_status_code(status);
    if (code == KILN_DEVICE_FAULT || code == KILN_INTERNAL)
        fail_with(status);
    if (status)
        log_message(widening->session->log, KILN_LOG_VERBOSE, "made-up inputs did not run: %s",
                    kiln_status_message(status));
    kiln_status_free(status);
    return code;
}

static void widen_for_made_up(Widening *widening) {
    bool has_integers = false;
    for (int i = 0; i < widening->engine->n_inputs; i++)
        has_integers |= !dtype_is_float(widening->engine->tensors[i].dtype);
    for (MadeUp kind = 0; kind < (has_integers ? MADE_UP_KINDS : 1); kind++) {
        kiln_code code = try_made_up(widening, kind, SMALL_SIZE);
        if (code == KILN_INVALID_ARGUMENT || code == KILN_BAD_DATA)
            code = try_made_up(widening, kind, TUNED_SIZES);
        // A step is fused on its own, so it may store other values.
        if (code == KILN_OK && widening->engine->compiled->variants.count > widening->engine->compiled->n_profiles)
            code = try_made_up(widening, kind, 1);
        if (code == KILN_CANCELLED || code == KILN_OUT_OF_MEMORY)
            return;
    }
}

static void widen_for_samples(Widening *widening) {
    CalibrationSession *session = widening->session;
    for (int i = 0, kept = session->kept.count; i < kept; i++)
        require_success(widen_for(widening, &session->kept.items[i], false));
    for (Sample sample; session_next_sample(session, &sample);)
        require_success(widen_for(widening, &sample, false));
}

bool session_makes_halves(const CalibrationSession *session) {
    const Decisions rules = decisions_read(session->arena, (Bytes){session->decisions.data, session->decisions.size});
    bool found = makes_halves(session, session->source->precision);
    for (int i = 0; i < rules.rules.count; i++)
        found |= makes_halves(session, rules.rules.items[i].precision);
    return found;
}

void widen_for_weights(CalibrationSession *session) {
    const PassOptions options = {.precision = session->source->precision, .unquantized = session->source->unquantized};
    const Bytes decided = {arena_copy(session->arena, session->decisions.data, session->decisions.size),
                           session->decisions.size};
    const PassContext context = {.options = options, .decisions = decisions_read(session->arena, decided)};
    widen_large_weights(session, session->model->main, &context, wider_on(session->target));
}

kiln_engine *widen_for_activations(CalibrationSession *session, Arena *home, const CompileOptions *options) {
    Widening widening = {session, home, .options = *options};
    if (session->device != session->target)
        widening.options = (CompileOptions){session->device, options->evaluate};
    build(&widening);
    // A plugin may trust its inputs, and a comparison is to show what its own samples do.
    if (narrows(widening.engine) && !session->source->custom.count)
        widen_for_made_up(&widening);
    if (narrows(widening.engine) && !session->request->comparison)
        widen_for_samples(&widening);
    if (session->device != session->target) {
        arena_destroy(widening.arena);
        return NULL;
    }
    if (widening.context)
        context_destroy(widening.context);
    if (widening.n_widened)
        compiled_log(widening.engine->compiled);
    widening.engine->arena = home;
    return widening.engine;
}
