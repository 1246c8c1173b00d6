#include "part.h"

#include "context_model.h"
#include "translate.h"

#include <stdlib.h>
#include <string.h>

static void copy_names(Names *names, Values values) {
    names->items = ALLOCATE(char *, values.count);
    for (; names->count < values.count; names->count++)
        names->items[names->count] = copy_text(value_name(values.items[names->count]));
}

static void free_names(Names names) {
    for (size_t i = 0; i < names.count; i++)
        free(names.items[i]);
    free(names.items);
}

static size_t place_of(Names names, const char *name) {
    for (size_t i = 0; i < names.count; i++)
        if (!strcmp(names.items[i], name))
            return i;
    fail(KILN_BAD_ENGINE, "the engine has the tensor \"%s\", which its node lacks", name);
}

// ---- Variants ----

static void destroy_variant(Variant *variant) {
    for (Worker *worker = variant->idle, *next; worker; worker = next) {
        next = worker->next_idle;
        kiln_context_destroy(worker->context);
        free(worker);
    }
    kiln_engine_destroy(variant->engine);
    free(variant->places);
    free(variant);
}

static void discard_unfinished(void *resource) {
    Variant *variant = resource;
    if (!variant->part)
        destroy_variant(variant);
}

// It is destroyed when the innermost CATCH ends, unless it is added to a part.
static Variant *new_variant(void) {
    Variant *variant = ALLOCATE(Variant, 1);
    defer(discard_unfinished, variant);
    return variant;
}

static Variant *add_variant(Part *part, Variant *variant) {
    const kiln_engine *engine = variant->engine;
    const int n_inputs = kiln_engine_input_count(engine), n_outputs = kiln_engine_output_count(engine);
    if ((size_t)n_outputs != part->outputs.count)
        fail(KILN_BAD_ENGINE, "the engine has %d outputs, but its node has %zu", n_outputs, part->outputs.count);
    variant->places = ALLOCATE(size_t, (size_t)n_inputs + (size_t)n_outputs);
    for (int i = 0; i < n_inputs; i++)
        variant->places[i] = place_of(part->inputs, kiln_engine_input(engine, i)->name);
    for (int i = 0; i < n_outputs; i++)
        variant->places[n_inputs + i] = place_of(part->outputs, kiln_engine_output(engine, i)->name);
    variant->part = part;
    variant->next = part->variants;
    return part->variants = variant;
}

static bool suits(const Variant *variant, const OrtKernelContext *call) {
    for (int i = 0; i < kiln_engine_input_count(variant->engine); i++) {
        const kiln_tensor_info *info = kiln_engine_input(variant->engine, i);
        const kiln_tensor given = call_input(call, variant->places[i]);
        if (given.rank != info->rank)
            return false;
        for (int axis = 0; axis < info->rank; axis++)
            if (info->shape[axis] >= 0 && info->shape[axis] != given.shape[axis])
                return false;
    }
    return true;
}

// ---- Building ----

static Translation *translate(const OrtGraph *graph, const OrtNode *fused, const Settings *settings,
                              kiln_ownership ownership) {
    Translation *translation = translation_create(graph, settings, ownership);
    const Nodes nodes = graph_nodes(graph);
    for (size_t i = 0; i < nodes.count; i++)
        translate_node(translation, nodes.items[i]);
    translation_set_outputs(translation, node_outputs(fused));
    return translation;
}

static void keep_network(Part *part, const OrtGraph *graph, const OrtNode *fused) {
    Translation *translation = translate(graph, fused, part->settings, KILN_COPY);
    part->is_rankless = ALLOCATE(bool, part->inputs.count);
    for (size_t i = 0; i < part->inputs.count; i++)
        part->is_rankless[i] = table_get_string(translation->rankless, part->inputs.items[i]);
    part->network = translation->network;
    translation->network = NULL;
}

void part_compile(Part *part, const OrtGraph *graph, const OrtNode *fused, const Settings *settings) {
    part->settings = settings;
    part->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    copy_names(&part->inputs, node_inputs(fused));
    copy_names(&part->outputs, node_outputs(fused));
    const Nodes nodes = graph_nodes(graph);
    Variant *variant = new_variant();
    if (is_context_node(*nodes.items)) {
        variant->engine = context_node_load(graph, *nodes.items, settings);
    } else {
        const Translation *translation = translate(graph, fused, settings, KILN_BORROW);
        if (translation->lacks_ranks) {
            keep_network(part, graph, fused);
            return;
        }
        const kiln_options *options = settings_options(settings, translation->network);
        require_success(kiln_network_build(translation->network, options, &variant->engine));
    }
    add_variant(part, variant);
}

static void build_for_call(Part *part, const OrtKernelContext *call, kiln_engine **engine) {
    kiln_value *input;
    for (int i = 0; (input = kiln_graph_input(kiln_network_graph(part->network), i)); i++) {
        const size_t place = place_of(part->inputs, kiln_value_name(input));
        const kiln_tensor given = call_input(call, place);
        const int64_t *shape = part->needs_sizes ? given.shape : open_shape(given.rank);
        if (part->needs_sizes || part->is_rankless[place])
            require_success(kiln_value_set_type(input, given.dtype, given.rank, shape, NULL));
    }
    const kiln_options *options = settings_options(part->settings, part->needs_sizes ? NULL : part->network);
    require_success(kiln_network_build(part->network, options, engine));
}

static kiln_status try_build_for_call(Part *part, const OrtKernelContext *call, kiln_engine **engine) {
    RETURN_CAUGHT(build_for_call(part, call, engine));
}

static Variant *variant_for(Part *part, const OrtKernelContext *call) {
    Variant *variant = part->variants;
    while (variant && part->network && !suits(variant, call))
        variant = variant->next;
    if (variant)
        return variant;
    variant = new_variant();
    kiln_status status = try_build_for_call(part, call, &variant->engine);
    if (status && !part->needs_sizes && host_code(status) == ORT_EP_FAIL) {
        host_log(part->settings->logger, ORT_LOGGING_LEVEL_WARNING, "an engine is built for each shape, since %s",
                 kiln_status_message(status));
        kiln_status_free(status);
        part->needs_sizes = true;
        status = try_build_for_call(part, call, &variant->engine);
    }
    require_success(status);
    return add_variant(part, variant);
}

void part_destroy(Part *part) {
    for (Variant *variant = part->variants, *next; variant; variant = next) {
        next = variant->next;
        destroy_variant(variant);
    }
    kiln_network_destroy(part->network);
    free_names(part->inputs);
    free_names(part->outputs);
    free(part->is_rankless);
    free(part);
}

// ---- Workers ----

static Worker *take_worker(Variant *variant) {
    if (!variant->idle) {
        Worker worker = {.variant = variant};
        const char *series = scratch_text("%d", variant->n_workers++);
        Worker *kept = ALLOCATE(Worker, 1);
        kiln_status status = kiln_context_create(variant->engine, &worker.context);
        // Threads must not draw the same random numbers.
        if (!status)
            status = kiln_context_set(worker.context, "random-series", series);
        if (!status)
            return memcpy(kept, &worker, sizeof worker);
        kiln_context_destroy(worker.context);
        free(kept);
        require_success(status);
    }
    Worker *worker = variant->idle;
    variant->idle = worker->next_idle;
    return worker;
}

static void return_worker(void *resource) {
    Worker *worker = resource;
    Variant *variant = worker->variant;
    pthread_mutex_lock(&variant->part->lock);
    worker->next_idle = variant->idle;
    variant->idle = worker;
    pthread_mutex_unlock(&variant->part->lock);
}

Worker *part_lend_worker(Part *part, const OrtKernelContext *call) {
    Worker *volatile worker = NULL;
    kiln_status status;
    pthread_mutex_lock(&part->lock);
    CATCH(status, worker = take_worker(variant_for(part, call)));
    pthread_mutex_unlock(&part->lock);
    require_success(status);
    defer(return_worker, worker);
    return worker;
}

kiln_status part_synchronize(Part *part) {
    kiln_status status = NULL;
    pthread_mutex_lock(&part->lock);
    for (const Variant *variant = part->variants; variant; variant = variant->next)
        for (const Worker *worker = variant->idle; worker && !status; worker = worker->next_idle)
            status = kiln_context_synchronize(worker->context);
    pthread_mutex_unlock(&part->lock);
    return status;
}
