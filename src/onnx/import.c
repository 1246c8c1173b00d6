// The model's edge: its inputs, with the symbols for their dynamic sizes, and its outputs.
#include "base/suggest.h"
#include "onnx/operators.h"
#include "onnx/state_names.h"

// One tensor that the caller gives.
typedef struct {
    const char *name;
    DType dtype;
    int rank;
    int64_t fixed[KILN_MAX_RANK];
    OpenSize *open[KILN_MAX_RANK]; // NULL where the size is fixed
} Inlet;

typedef struct {
    Import *im;
    const OnnxSource *source;
    Table *ranges, *inlet_names;
    OpenSizes sizes;
    VEC(Inlet) inlets;
} Edge;

static const char *const shapes_suffix = ".shapes", *const present_suffix = ".present";

static void check_range(const Inlet *inlet, const OnnxDim *dims, const ShapeRange *range) {
    const bool is_vector_of_one = range->rank == 1 && range->min[0] == 1 && range->max[0] == 1;
    if (range->rank != inlet->rank && !(inlet->rank == 0 && is_vector_of_one))
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" has rank %d, but the shape given for it has rank %d", inlet->name,
             inlet->rank, range->rank);
    for (int axis = 0; axis < inlet->rank; axis++) {
        int64_t min = range->min[axis], opt = range->opt[axis],
                max = range->max[axis] < 0 ? INT64_MAX : range->max[axis];
        if (min < 0 || min > opt || opt > max)
            fail(KILN_INVALID_ARGUMENT, "input \"%s\", axis %d: the sizes must have 0 <= min <= opt <= max",
                 inlet->name, axis);
        const int64_t fixed = dims ? dims[axis].value : -1;
        if (fixed >= 0 && (min != fixed || max != min))
            fail(KILN_INVALID_ARGUMENT,
                 "input \"%s\", axis %d: the model fixes the size at %lld, but the shape given has %lld; export the "
                 "model with that axis dynamic",
                 inlet->name, axis, (long long)fixed, (long long)(min != fixed ? min : max));
    }
}

static void add_inlet(Edge *edge, const char *name, DType dtype, const OnnxDim *dims, int rank) {
    if (rank > KILN_MAX_RANK)
        fail(KILN_UNSUPPORTED, "input \"%s\" has rank %d; Kiln's limit is %d", name, rank, KILN_MAX_RANK);
    if (table_get_string(edge->inlet_names, name))
        fail(KILN_BAD_MODEL, "the model has two inputs called \"%s\"", name);
    table_put_string(edge->inlet_names, name, edge);
    Inlet inlet = {name, dtype, rank};
    const ShapeRange *range = table_get_string(edge->ranges, name);
    if (range)
        check_range(&inlet, dims, range);
    for (int axis = 0; axis < rank; axis++) {
        if (dims && dims[axis].value >= 0)
            inlet.fixed[axis] = dims[axis].value;
        else
            inlet.open[axis] = open_sizes_add(&edge->sizes, name, axis, rank, dims ? dims[axis].name : NULL, range);
    }
    VEC_PUSH(edge->im->arena, &edge->inlets, inlet);
}

static const char *with_suffix(const Import *im, const char *name, const char *suffix) {
    return arena_format(im->model->arena, "%s%s", name, suffix);
}

static void add_inlets(Edge *edge, const OnnxDeclaration *input) {
    const OnnxType *type = &input->type;
    const char *name = input->name;
    if (type->unsupported)
        fail(KILN_UNSUPPORTED, "input \"%s\" is %s, which Kiln does not support", name, type->unsupported);
    DType dtype = onnx_dtype(type->element, arena_format(edge->im->arena, "input \"%s\"", name));
    const ShapeRange *range = table_get_string(edge->ranges, name);
    if (type->sequence) {
        const OnnxDim table[] = {{-1}, {KILN_MAX_RANK}};
        add_inlet(edge, name, dtype, NULL, 1);
        add_inlet(edge, with_suffix(edge->im, name, shapes_suffix), KILN_INT64, table, COUNT(table));
    } else if (type->has_shape) {
        add_inlet(edge, name, dtype, type->dims.items, type->dims.count);
    } else if (range) {
        add_inlet(edge, name, dtype, NULL, range->rank);
    } else {
        fail(KILN_INVALID_ARGUMENT, "the model does not state the rank of input \"%s\"; give a shape for it", name);
    }
    if (type->optional)
        add_inlet(edge, with_suffix(edge->im, name, present_suffix), KILN_BOOL, NULL, 0);
}

static void read_inlets(Edge *edge, const OnnxGraph *graph) {
    Model *model = edge->im->model;
    const OnnxSource *source = edge->source;
    for (int i = 0; i < source->n_ranges; i++)
        table_put_string(edge->ranges, source->ranges[i].input, (void *)&source->ranges[i]);
    for (int i = 0; i < graph->inputs.count; i++)
        if (!graph->inputs.items[i].is_weight)
            add_inlets(edge, &graph->inputs.items[i]);
    model->input_names = NEW_ARRAY(model->arena, const char *, edge->inlets.count);
    for (int i = 0; i < edge->inlets.count; i++)
        model->input_names[i] = edge->inlets.items[i].name;
    for (int i = 0; i < source->n_ranges; i++) {
        const char *name = source->ranges[i].input;
        if (!table_get_string(edge->inlet_names, name))
            fail(KILN_INVALID_ARGUMENT, "a shape is given for \"%s\", but the model has no such input; %s", name,
                 suggest_name(edge->im->arena, name, model->input_names, edge->inlets.count));
    }
}

static OnnxValue input_value(Graph *g, const OnnxType *type, Node *const **parts) {
    Sequence sequence = {.item = {.shape.rank = RANK_MIXED, .varying = ~(Axes)0}};
    if (type->has_shape && type->dims.count <= KILN_MAX_RANK)
        sequence.item.shape.rank = type->dims.count;
    if (type->has_shape && type->dims.count == 0)
        sequence.item.varying = 0;
    OnnxValue like = {.sequence = type->sequence ? &sequence : NULL, .present = type->optional ? **parts : NULL};
    return value_from_parts(g, like, parts);
}

static void define_inputs(Scope *scope, const OnnxGraph *graph, Edge *edge) {
    open_sizes_define(&edge->sizes, scope->im->model);
    for (const Inlet *inlet = edge->inlets.items; inlet < edge->inlets.items + edge->inlets.count; inlet++) {
        Shape shape = {.rank = inlet->rank};
        for (int axis = 0; axis < shape.rank; axis++)
            shape.dims[axis] = inlet->open[axis] ? inlet->open[axis]->dim : dim_of(inlet->fixed[axis]);
        build_input(scope->g, inlet->dtype, &shape);
    }
    Node *const *parts = scope->g->inputs.items;
    for (int i = 0; i < graph->inputs.count; i++) {
        const OnnxDeclaration *input = &graph->inputs.items[i];
        if (!input->is_weight)
            scope_define(scope, input->name, input_value(scope->g, &input->type, &parts));
    }
}

static const char **axis_names(Arena *arena, const OnnxType *type, const Node *output) {
    if (!type->has_shape || type->sequence || type->dims.count != rank_of(output))
        return NULL;
    const char **names = NEW_ARRAY(arena, const char *, type->dims.count);
    for (int axis = 0; axis < type->dims.count; axis++) {
        const char *name = type->dims.items[axis].name;
        names[axis] = name && !is_placeholder_name(name) ? arena_format(arena, "%s", name) : NULL;
    }
    return names;
}

static void add_output(Import *im, const OnnxDeclaration *output, OnnxValue value, NameList *names) {
    Graph *g = im->model->main;
    const OnnxType *type = &output->type;
    if (type->element && type->optional != (value.present != NULL))
        value.present = type->optional ? build_int(g, KILN_BOOL, 1) : NULL;
    Node *parts[MAX_VALUE_PARTS];
    int count = value_parts(g, value, parts);
    if (dtype_is_valid(type->element) && type->element != parts[0]->dtype)
        fail(KILN_BAD_MODEL, "output \"%s\" is declared as %s, but the model computes %s for it", output->name,
             dtype_name((DType)type->element), dtype_name(parts[0]->dtype));
    for (int i = 0; i < count; i++) {
        const char *suffix = i == 0 ? "" : i == 1 && value.sequence ? shapes_suffix : present_suffix;
        VEC_PUSH(im->model->arena, &g->outputs, parts[i]);
        VEC_PUSH(im->model->arena, names, with_suffix(im, output->name, suffix));
        VEC_PUSH(im->model->arena, &im->model->output_axes, i ? NULL : axis_names(im->model->arena, type, parts[0]));
    }
}

static void define_outputs(Import *im, const OnnxGraph *graph, const OnnxValue *values) {
    NameList names = {0};
    Table *listed = table_create(im->arena);
    for (int i = 0; i < graph->outputs.count; i++) {
        const OnnxDeclaration *output = &graph->outputs.items[i];
        if (!table_get_string(listed, output->name))
            add_output(im, output, values[i], &names);
        table_put_string(listed, output->name, im);
    }
    im->model->output_names = names.items;
}

// Sizes know nothing of nodes, so the failure of their arithmetic is given the node's name here.
static const OnnxValue *lower_graph(Scope *scope, const OnnxGraph *graph) {
    static const char named[] = "node \"";
    const OnnxValue *volatile outputs = NULL;
    kiln_status status;
    CATCH(status, outputs = scope_lower(scope, graph));
    if (!status)
        return outputs;
    const Origin *origin = scope->im->origin;
    if (origin && kiln_status_code(status) == KILN_UNSUPPORTED &&
        strncmp(kiln_status_message(status), named, strlen(named)) != 0)
        status = status_prefix(status, "node \"%s\" (%s)", origin->name, origin->op_type);
    fail_with(status);
}

// Builds the graph afresh, in `blank`, which is the model as it was before any import.
static void import_graph(Edge *edge, const OnnxModel *onnx, const Model *blank, bool is_survey) {
    Import *im = edge->im;
    *im->model = *blank;
    im->model->main = graph_create(im->model);
    im->model->is_surveyed = is_survey;
    import_start_graph(im);
    Scope *scope = scope_create(im, im->model->main, onnx->opset);
    define_inputs(scope, onnx->graph, edge);
    define_outputs(im, onnx->graph, lower_graph(scope, onnx->graph));
}

static bool is_read_by_shape(const void *import, Dim size) {
    const Import *im = import;
    return import_has_noted_size(im, im->model->main, size);
}

// Returns false if the graph cannot be built without knowing that namesakes are equal, as where it needs their
// difference as a constant.
static bool survey(Edge *edge, const OnnxModel *onnx, const Model *blank) {
    kiln_status status;
    CATCH(status, import_graph(edge, onnx, blank, true));
    const kiln_code code = kiln_status_code(status);
    if (status && code != KILN_BAD_MODEL && code != KILN_UNSUPPORTED)
        fail_with(status);
    kiln_status_free(status);
    return !status;
}

static void tie_all_namesakes(OpenSizes *sizes) {
    for (int i = 0; i < sizes->all.count; i++) {
        OpenSize *size = sizes->all.items[i], *first = sizes->families.items[size->family].items[0];
        if (size != first)
            open_size_tie(size, first);
    }
}

// The parts of a state move together, so their namesakes are equal.
static void tie_state_sizes(const Edge *edge) {
    const Model *model = edge->im->model;
    OpenSize **firsts = NEW_ARRAY(edge->im->arena, OpenSize *, edge->sizes.families.count);
    for (int i = 0; i < model->states.count; i++) {
        const Inlet *inlet = &edge->inlets.items[model->states.items[i].input];
        for (int axis = 0; axis < inlet->rank; axis++) {
            OpenSize *size = inlet->open[axis];
            if (size && !firsts[size->family])
                firsts[size->family] = size;
            else if (size && firsts[size->family]->axis == axis)
                open_size_tie(size, firsts[size->family]);
        }
    }
}

static void import_with_best_sizes(Edge *edge, const OnnxModel *onnx) {
    Model *model = edge->im->model;
    const Model blank = *model;
    OpenSizes *sizes = &edge->sizes;
    const bool has_namesakes = open_sizes_share_ranges(sizes);
    tie_state_sizes(edge);
    if (has_namesakes) {
        if (survey(edge, onnx, &blank)) {
            int64_t *typical = choose_typical_sizes(sizes, model);
            raise_least_sizes(sizes, model);
            find_ties(sizes, model, typical, is_read_by_shape, edge->im);
            import_graph(edge, onnx, &blank, false);
            return;
        }
        tie_all_namesakes(sizes);
    }
    import_graph(edge, onnx, &blank, false);
    const int64_t *typical = choose_typical_sizes(sizes, model);
    bool has_changed = raise_least_sizes(sizes, model);
    for (int id = 0; id < model->symbols.count; id++)
        has_changed |= typical[id] != model->symbols.items[id]->typical;
    if (has_changed)
        import_graph(edge, onnx, &blank, false);
}

void onnx_import(Model *model, const OnnxSource *source) {
    Arena *arena = arena_create(model->arena);
    Import im = {.model = model, .arena = arena};
    im.tensors = (TensorReader){model->arena, source, table_create(arena)};
    const OnnxModel *onnx = onnx_parse(arena, model->arena, source->model);
    if (onnx->graph->outputs.count == 0)
        fail(KILN_BAD_MODEL, "the model has no outputs");
    onnx_index_operators(&im, onnx);
    onnx_check_operators(&im, onnx);
    Edge edge = {&im, source, table_create(arena), table_create(arena), open_sizes_create(arena)};
    im.main = onnx->graph;
    im.open_sizes = &edge.sizes;
    read_inlets(&edge, onnx->graph);
    states_find_inputs(model, edge.inlets.count, source);
    import_with_best_sizes(&edge, onnx);
    arena_destroy(arena);
}
