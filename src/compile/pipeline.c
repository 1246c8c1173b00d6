#include "compile/pipeline.h"

#include "backend/labels.h"
#include "backend/resources.h"
#include "tune/tuner.h"

#include <stdlib.h>

typedef enum { IMPORTING, OPTIMIZING, FUSING, CHOOSING, LINKING, UPLOADING, PHASES } Phase;

static const char *const phase_names[PHASES] = {"importing", "optimising",      "fusing",
                                                "tuning",    "planning memory", "loading weights"};

typedef struct {
    Schedule *schedule;
    Group *group;
    int number; // in the order that they were found
    double gain_us;
} Chain;

typedef struct {
    Arena *arena, *scratch;
    Plan *plan;
    const PlanOptions *options;
    Tuner *tuner;
    bool fuse;
    Phase phase;
    double phase_start, seconds[PHASES];
    // Of the profile in hand.
    VEC(Schedule *) schedules;
    VEC(Chain) chains;
} Planner;

static void end_phase(Planner *planner) {
    double now = clock_seconds();
    planner->seconds[planner->phase] += now - planner->phase_start;
    planner->phase_start = now;
}

static void begin_phase(Planner *planner, Phase phase) {
    end_phase(planner);
    planner->phase = phase;
    log_progress(planner->plan->device->log, phase_names[phase], 0, 1);
}

// ---- Groups and chains ----

static void find_chains(Planner *planner, Schedule *schedule) {
    Device *device = planner->plan->device;
    Chains found = {.arena = planner->scratch};
    for (int i = 0; i < device->n_tactics; i++) {
        const Tactic *tactic = device->tactics[i];
        if (tactic->find_chains && !name_is_listed(planner->plan->recipe->disabled, tactic->name))
            tactic->find_chains(device, schedule, &found);
    }
    for (int i = 0; i < found.chains.count; i++)
        VEC_PUSH(planner->scratch, &planner->chains, (Chain){schedule, found.chains.items[i], planner->chains.count});
}

static void schedule_graph(Planner *planner, Graph *graph) {
    Device *device = planner->plan->device;
    if (device->ops->prepare)
        device->ops->prepare(device, graph);
    Schedule *schedule = schedule_create(graph, planner->fuse);
    table_put(planner->plan->linked.schedules, (const void *)&graph, sizeof(Graph *), schedule);
    VEC_PUSH(planner->scratch, &planner->schedules, schedule);
    if (planner->fuse && !name_is_listed(planner->plan->recipe->disabled, "chains"))
        find_chains(planner, schedule);
    for (int i = 0; i < schedule->groups.count; i++) {
        const Group *group = schedule->groups.items[i];
        Graph *bodies[2];
        int count = group->kind == GROUP_HOST ? node_bodies(group->anchor, bodies) : 0;
        for (int j = 0; j < count; j++)
            schedule_graph(planner, bodies[j]);
    }
}

static Groups scheduled_groups(const Planner *planner) {
    Groups groups = {0};
    for (int i = 0; i < planner->schedules.count; i++) {
        const Schedule *schedule = planner->schedules.items[i];
        for (int j = 0; j < schedule->groups.count; j++)
            if (schedule->groups.items[j]->kind != GROUP_HOST)
                VEC_PUSH(planner->scratch, &groups, schedule->groups.items[j]);
    }
    return groups;
}

static void mark_unfit(void *argument, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL)
        ((bool *)argument)[atom->symbol->id] = true;
}

// Typical values are guesses, one symbol at a time, so together they need not make shapes that the model takes.
static bool *unfit_symbols(const Planner *planner, const Model *model) {
    bool *is_unfit = NEW_ARRAY(planner->scratch, bool, model->symbols.count);
    for (int i = 0; i < planner->schedules.count; i++) {
        const Graph *graph = planner->schedules.items[i]->graph;
        for (int j = 0; j < graph->requirements.count; j++)
            if (!dim_typical(graph->requirements.items[j].holds))
                dim_visit(graph->requirements.items[j].holds, mark_unfit, is_unfit);
    }
    return is_unfit;
}

static int compare_gains(const void *left, const void *right) {
    const Chain *a = left;
    const Chain *b = right;
    return a->gain_us != b->gain_us ? (a->gain_us > b->gain_us ? -1 : 1) : a->number - b->number;
}

// Where every chain is already decided, the parts that they replace are never loaded.
static void adopt_chains(Planner *planner) {
    Chain *chains = planner->chains.items;
    int count = planner->chains.count;
    int known = 0;
    while (known < count && tuner_recall(planner->tuner, chains[known].group))
        known++;
    if (known < count) {
        Groups groups = scheduled_groups(planner);
        for (int i = 0; i < count; i++)
            VEC_PUSH(planner->scratch, &groups, chains[i].group);
        tuner_choose(planner->tuner, &groups);
    }
    for (int i = 0; i < count; i++) {
        const Choice *choice = choices_find(planner->plan->linked.choices, chains[i].group->digest);
        chains[i].gain_us = *choice->tactic ? choice->gain_us : 0;
    }
    if (count)
        qsort(chains, (size_t)count, sizeof *chains, compare_gains);
    for (int i = 0; i < count && chains[i].gain_us > 0; i++)
        schedule_adopt(chains[i].schedule, chains[i].group);
}

// ---- The pipeline ----

static Variant plan_profile(Planner *planner, int profile) {
    const PlanOptions *options = planner->options;
    Recipe *recipe = planner->plan->recipe;
    begin_phase(planner, IMPORTING);
    Model *model = model_create(planner->arena, options->device->log, options->evaluate, options->device->threads);
    recipe_import(recipe, profile, model);
    if (options->interface_only)
        return (Variant){model};

    begin_phase(planner, OPTIMIZING);
    PassOptions passes = {.precision = recipe->precision,
                          .unquantized = recipe->unquantized,
                          .disabled = recipe->disabled,
                          .decisions = recipe->decisions,
                          .lacking = options->device->lacking_precisions,
                          .adds_products = options->device->adds_products};
    if (options->run_passes)
        options->run_passes(options->argument, model, &passes);
    else
        passes_run(model, &passes);

    begin_phase(planner, FUSING);
    planner->schedules.count = planner->chains.count = 0;
    schedule_graph(planner, model->main);

    begin_phase(planner, CHOOSING);
    planner->tuner->judge.bench.model = model;
    planner->tuner->judge.is_unfit = unfit_symbols(planner, model);
    for (TrialShape shape = 0; shape < TRIAL_SHAPES; shape++)
        planner->tuner->judge.other_shapes[shape] =
            trial_symbols(planner->scratch, model, planner->schedules.items, planner->schedules.count, shape);
    adopt_chains(planner);
    for (int i = 0; i < planner->schedules.count; i++)
        schedule_add_repairs(planner->schedules.items[i]);
    Groups groups = scheduled_groups(planner);
    tuner_choose(planner->tuner, &groups);

    begin_phase(planner, LINKING);
    return (Variant){model, program_link(&planner->plan->linked, model, profile)};
}

static void start_linker(Planner *planner) {
    Plan *plan = planner->plan;
    // Kernels point into the models, so their arena is made after the one for those, and ends before it.
    Arena *resources = device_arena(planner->arena, plan->device);
    planner->arena = arena_create(resources);
    Arena *arena = arena_create(resources);
    plan->linked = (Linker){.arena = arena, .choices = choices_create(arena), .schedules = table_create(arena)};
    if (!plan->device->is_absent)
        plan->linked.weights = weights_create(arena, plan->device, plan->recipe, planner->options->evaluate);
    for (Bytes saved = planner->options->saved_choices; saved.size;) {
        Choice choice = choice_read(&saved);
        choices_add(plan->linked.choices, &choice);
    }
}

static void log_phases(const Planner *planner) {
    const Log *log = planner->plan->device->log;
    if (!log_wants(log, KILN_LOG_VERBOSE))
        return;
    Text text = text_create(planner->scratch);
    for (int phase = 0; phase < PHASES; phase++)
        text_format(&text, "%s%s %.3f s", phase ? ", " : "", phase_names[phase], planner->seconds[phase]);
    log_message(log, KILN_LOG_VERBOSE, "phases: %s", text.data);
}

Plan *plan_create(Arena *arena, Recipe *recipe, const PlanOptions *options) {
    double start = clock_seconds();
    Plan *plan = NEW(arena, Plan);
    *plan = (Plan){.recipe = recipe, .device = options->device};
    Planner planner = {arena, arena_scratch(), plan, options, .phase_start = start};
    planner.fuse = !name_is_listed(recipe->disabled, "fuse") && !name_is_listed(recipe->disabled, "passes");
    start_linker(&planner);
    device_enter_for(planner.scratch, plan->device);
    planner.tuner = tuner_create(planner.scratch, plan->device, recipe, plan->linked.choices);
    planner.tuner->exact = options->exact;
    planner.tuner->judge.checks_choices = options->checks_choices;

    for (int profile = 0; profile < max_i64(1, recipe->profiles.count); profile++) {
        Variant variant = plan_profile(&planner, profile);
        VEC_PUSH(arena, &plan->variants, variant);
    }
    begin_phase(&planner, UPLOADING);
    if (plan->linked.weights)
        weights_upload(plan->linked.weights, planner.tuner->judge.bench.stream, plan->device->log);
    end_phase(&planner);

    plan->is_retuned = planner.tuner->n_decided > 0 || planner.tuner->judge.wrong_groups > 0;
    plan->seconds = clock_seconds() - start;
    plan_log(plan);
    log_phases(&planner);
    arena_destroy(planner.scratch);
    return plan;
}

int64_t plan_memory_size(const Plan *plan) {
    int64_t size = 0;
    for (int i = 0; i < plan->variants.count; i++)
        if (plan->variants.items[i].main)
            size = max_i64(size, plan->variants.items[i].main->planned_size);
    return size;
}

int64_t plan_weight_size(const Plan *plan) { return plan->linked.weights ? weights_size(plan->linked.weights) : 0; }

int64_t plan_live_peak(const Plan *plan) {
    int64_t peak = 0;
    for (int i = 0; i < plan->variants.count; i++)
        if (plan->variants.items[i].main)
            peak = max_i64(peak, plan->variants.items[i].main->layout.live_peak);
    return peak;
}

void variant_input_range(const Variant *variant, int input, int64_t *min, int64_t *opt, int64_t *max) {
    const Shape *shape = &variant->model->main->inputs.items[input]->shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t highest = dim_upper_bound(shape->dims[axis]);
        min[axis] = dim_lower_bound(shape->dims[axis]);
        opt[axis] = dim_typical(shape->dims[axis]);
        max[axis] = highest == INT64_MAX ? -1 : highest;
    }
}
