// The model's edge: its inputs, with the symbols for their dynamic sizes, and its outputs.
#include "base/suggest.h"
#include "onnx/operators.h"

#include <strings.h>

// What to tune for where no profile says.
enum { TYPICAL_BATCH = 8, TYPICAL_LENGTH = 128, TYPICAL_IMAGE_SIDE = 224, TYPICAL_VOLUME_SIDE = 32, IMAGE_RANK = 4 };

// A dynamic size. Axes with the same name in the model share one.
typedef struct {
    const char *name;
    int64_t min, typical, max;
    const char *ranged_by; // an input whose range covers it, or NULL
    Dim dim;               // set once all the ranges are in
    bool is_set;
} OpenSize;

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
    Table *ranges, *named_sizes, *inlet_names;
    VEC(Inlet) inlets;
} Edge;

static const char *const shapes_suffix = ".shapes", *const present_suffix = ".present";

static int64_t typical_size(int axis, int rank) {
    if (axis == 0)
        return rank == 1 ? TYPICAL_LENGTH : TYPICAL_BATCH;
    return rank < IMAGE_RANK ? TYPICAL_LENGTH : rank == IMAGE_RANK ? TYPICAL_IMAGE_SIDE : TYPICAL_VOLUME_SIDE;
}

// What exporters write for a size that they do not know, and so says nothing of which sizes are equal.
static bool is_placeholder(const char *name) {
    static const char *const words[] = {"none", "null", "nan", "unk", "unknown", "undefined", "dyn", "dynamic", "any"};
    for (int i = 0; i < COUNT(words); i++)
        if (strcasecmp(name, words[i]) == 0)
            return true;
    return !name[strspn(name, "?*_-.0123456789 ")];
}

static OpenSize *open_size(Edge *edge, const Inlet *inlet, int axis, const char *name) {
    bool is_named = name && !is_placeholder(name);
    OpenSize *size = is_named ? table_get_string(edge->named_sizes, name) : NULL;
    if (size)
        return size;
    size = NEW(edge->im->arena, OpenSize);
    size->name = is_named ? name : arena_format(edge->im->model->arena, "%s[%d]", inlet->name, axis);
    size->typical = typical_size(axis, inlet->rank);
    size->max = INT64_MAX;
    if (is_named)
        table_put_string(edge->named_sizes, name, size);
    return size;
}

static void apply_range(Inlet *inlet, const ShapeRange *range) {
    if (range->rank != inlet->rank)
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" has rank %d, but the shape given for it has rank %d", inlet->name,
             inlet->rank, range->rank);
    for (int axis = 0; axis < inlet->rank; axis++) {
        int64_t min = range->min[axis], opt = range->opt[axis],
                max = range->max[axis] < 0 ? INT64_MAX : range->max[axis];
        OpenSize *size = inlet->open[axis];
        if (min < 0 || min > opt || opt > max)
            fail(KILN_INVALID_ARGUMENT, "input \"%s\", axis %d: the sizes must have 0 <= min <= opt <= max",
                 inlet->name, axis);
        if (!size && (min != inlet->fixed[axis] || max != min))
            fail(KILN_INVALID_ARGUMENT,
                 "input \"%s\", axis %d: the model fixes the size at %lld, but the shape given has %lld; export the "
                 "model with that axis dynamic",
                 inlet->name, axis, (long long)inlet->fixed[axis], (long long)(min != inlet->fixed[axis] ? min : max));
        if (!size)
            continue;
        if (min > size->max || max < size->min)
            fail(KILN_INVALID_ARGUMENT,
                 "inputs \"%s\" and \"%s\" share the size \"%s\" in the model, but the shapes given for them have no "
                 "value of it in common",
                 size->ranged_by, inlet->name, size->name);
        size->min = max_i64(size->min, min);
        size->max = min_i64(size->max, max);
        size->typical = min_i64(max_i64(size->ranged_by ? size->typical : opt, size->min), size->max);
        size->ranged_by = inlet->name;
    }
}

static void add_inlet(Edge *edge, const char *name, DType dtype, const OnnxDim *dims, int rank) {
    if (rank > KILN_MAX_RANK)
        fail(KILN_UNSUPPORTED, "input \"%s\" has rank %d; Kiln's limit is %d", name, rank, KILN_MAX_RANK);
    if (table_get_string(edge->inlet_names, name))
        fail(KILN_BAD_MODEL, "the model has two inputs called \"%s\"", name);
    table_put_string(edge->inlet_names, name, edge);
    Inlet inlet = {name, dtype, rank};
    for (int axis = 0; axis < rank; axis++) {
        if (dims && dims[axis].value >= 0)
            inlet.fixed[axis] = dims[axis].value;
        else
            inlet.open[axis] = open_size(edge, &inlet, axis, dims ? dims[axis].name : NULL);
    }
    const ShapeRange *range = table_get_string(edge->ranges, name);
    if (range)
        apply_range(&inlet, range);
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

static void check_range_names(const Edge *edge) {
    const Import *im = edge->im;
    for (int i = 0; i < edge->source->n_ranges; i++) {
        const char *name = edge->source->ranges[i].input;
        if (!table_get_string(edge->inlet_names, name))
            fail(KILN_INVALID_ARGUMENT, "a shape is given for \"%s\", but the model has no such input; %s", name,
                 suggest_name(im->arena, name, im->model->input_names, edge->inlets.count));
    }
}

static Dim open_dim(Model *model, OpenSize *size) {
    if (!size->is_set)
        size->dim =
            size->min == size->max
                ? dim_of(size->min)
                : dim_symbol(model->dims, model_add_symbol(model, size->name, size->min, size->max, size->typical));
    size->is_set = true;
    return size->dim;
}

static void build_inlets(const Edge *edge) {
    Model *model = edge->im->model;
    model->input_names = NEW_ARRAY(model->arena, const char *, edge->inlets.count);
    for (int i = 0; i < edge->inlets.count; i++) {
        const Inlet *inlet = &edge->inlets.items[i];
        Shape shape = {.rank = inlet->rank};
        for (int axis = 0; axis < shape.rank; axis++)
            shape.dims[axis] = inlet->open[axis] ? open_dim(model, inlet->open[axis]) : dim_of(inlet->fixed[axis]);
        build_input(model->main, inlet->dtype, &shape);
        model->input_names[i] = inlet->name;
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

static void define_inputs(Scope *scope, const OnnxGraph *graph, const OnnxSource *source) {
    Arena *arena = scope->im->arena;
    Edge edge = {scope->im, source, table_create(arena), table_create(arena), table_create(arena)};
    for (int i = 0; i < source->n_ranges; i++)
        table_put_string(edge.ranges, source->ranges[i].input, (void *)&source->ranges[i]);
    for (int i = 0; i < graph->inputs.count; i++)
        if (!graph->inputs.items[i].is_weight)
            add_inlets(&edge, &graph->inputs.items[i]);
    build_inlets(&edge);
    check_range_names(&edge);
    Node *const *parts = scope->g->inputs.items;
    for (int i = 0; i < graph->inputs.count; i++) {
        const OnnxDeclaration *input = &graph->inputs.items[i];
        if (!input->is_weight)
            scope_define(scope, input->name, input_value(scope->g, &input->type, &parts));
    }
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

void onnx_import(Model *model, const OnnxSource *source) {
    Arena *arena = arena_create(model->arena);
    Import im = {.model = model, .arena = arena, .sizes = table_create(arena)};
    im.tensors = (TensorReader){model->arena, source, table_create(arena)};
    const OnnxModel *onnx = onnx_parse(arena, model->arena, source->model);
    if (onnx->graph->outputs.count == 0)
        fail(KILN_BAD_MODEL, "the model has no outputs");
    onnx_check_operators(&im, onnx);
    Scope *scope = scope_create(&im, model->main, onnx->opset);
    define_inputs(scope, onnx->graph, source);
    define_outputs(&im, onnx->graph, lower_graph(scope, onnx->graph));
    arena_destroy(arena);
}
