// A parsed model keeps its ONNX nodes. Each is shown as a layer of the type that TensorRT would make of it.
#include "engine.h"
#include "layers/lowering.h"

// Where a type has an enumeration of operations, its operators come in that order. "-" stands for one that ONNX lacks,
// and the operators after "|" have none.
static const char *const operators_by_type[] = {
    [LAYER_CONVOLUTION] = "Conv",
    [LAYER_CAST] = "Cast CastLike",
    [LAYER_ACTIVATION] =
        "Relu Sigmoid Tanh LeakyRelu Elu Selu Softsign Softplus Clip HardSigmoid - ThresholdedRelu Gelu",
    [LAYER_POOLING] = "MaxPool AveragePool",
    [LAYER_LRN] = "LRN",
    [LAYER_SCALE] = "BatchNormalization",
    [LAYER_SOFTMAX] = "Softmax LogSoftmax",
    [LAYER_DECONVOLUTION] = "ConvTranspose",
    [LAYER_CONCATENATION] = "Concat",
    [LAYER_ELEMENTWISE] = "Add Mul Max Min Sub Div Pow - And Or Xor Equal Greater Less | Mod Sum Mean GreaterOrEqual "
                          "LessOrEqual HardSwish Mish",
    [LAYER_UNARY] = "Exp Log Sqrt Reciprocal Abs Neg Sin Cos Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Ceil Floor "
                    "Erf Not Sign Round IsInf IsNaN",
    [LAYER_SHUFFLE] = "Reshape Transpose Flatten DepthToSpace SpaceToDepth",
    [LAYER_REDUCE] = "ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean | ReduceL1 ReduceL2 ReduceSumSquare "
                     "ReduceLogSum ReduceLogSumExp GlobalAveragePool GlobalMaxPool",
    [LAYER_TOPK] = "TopK ArgMax ArgMin",
    [LAYER_GATHER] = "Gather GatherElements GatherND",
    [LAYER_MATRIX_MULTIPLY] = "MatMul Gemm",
    [LAYER_CONSTANT] = "Constant",
    [LAYER_IDENTITY] = "Identity Dropout",
    [LAYER_SLICE] = "Slice Split Pad Expand Tile ConstantOfShape",
    [LAYER_SHAPE] = "Shape Size",
    [LAYER_PARAMETRIC_RELU] = "PRelu",
    [LAYER_RESIZE] = "Resize Upsample",
    [LAYER_SELECT] = "Where",
    [LAYER_FILL] = "Range RandomUniform RandomUniformLike RandomNormal RandomNormalLike",
    [LAYER_QUANTIZE] = "QuantizeLinear TRT_FP8QuantizeLinear TRT_INT4QuantizeLinear",
    [LAYER_DEQUANTIZE] = "DequantizeLinear TRT_FP8DequantizeLinear TRT_INT4DequantizeLinear",
    [LAYER_SCATTER] = "Scatter ScatterElements ScatterND",
    [LAYER_EINSUM] = "Einsum",
    [LAYER_ONE_HOT] = "OneHot",
    [LAYER_NON_ZERO] = "NonZero",
    [LAYER_GRID_SAMPLE] = "GridSample",
    [LAYER_NMS] = "NonMaxSuppression",
    [LAYER_REVERSE_SEQUENCE] = "ReverseSequence",
    [LAYER_NORMALIZATION] = "LayerNormalization InstanceNormalization GroupNormalization",
    [LAYER_SQUEEZE] = "Squeeze",
    [LAYER_UNSQUEEZE] = "Unsqueeze",
    [LAYER_CUMULATIVE] = "CumSum",
};

static bool has_attribute(kiln_node *node, const char *name, const char *text) {
    const kiln_node_spec *spec;
    require_success(kiln_node_describe(node, &spec));
    for (const kiln_attribute *at = spec->attributes; at < spec->attributes + spec->attribute_count; at++)
        if (!strcmp(at->name, name) && at->kind == KILN_ATTRIBUTE_STRING)
            return at->count == (int64_t)strlen(text) && !memcmp(at->data, text, strlen(text));
    return false;
}

// Programs look for a kind of layer by this, such as the Pow of a layer norm, to set its precision.
static Value get_operation(Object *object, Slot slot) {
    const Layer *layer = (Layer *)object;
    const char *op_type = text_of(object, "op_type");
    const bool has_op = layer->type == LAYER_ELEMENTWISE || layer->type == LAYER_UNARY || layer->type == LAYER_REDUCE;
    if (slot.property->fallback ? layer->type != (int)slot.property->fallback : !has_op)
        fail(KILN_UNSUPPORTED, "layer \"%s\" was parsed from %s, and has no %s", name_of(object), op_type,
             slot.property->name);
    const char *at = operators_by_type[layer->type];
    for (int number = 0; *at && *at != '|'; number++, at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        if (length == strlen(op_type) && !memcmp(at, op_type, length))
            return int_value(number + has_attribute(layer->node, "approximate", "tanh")); // GELU_TANH follows GELU_ERF
        at += length;
    }
    return (Value){KILN_TRT_NONE};
}

static const LayerKind parsed_kind = {
    {"a layer that was parsed from ONNX",
     PROPERTIES({"op", KILN_TRT_INT, READ_ONLY | OPTIONAL, .get = get_operation},
                {"activation_type", KILN_TRT_INT, READ_ONLY, LAYER_ACTIVATION, .get = get_operation},
                {"pooling_type", KILN_TRT_INT, READ_ONLY, LAYER_POOLING, .get = get_operation}),
     &layer_class},
    KILN_TRT_ONNX_NODE};

typedef struct {
    Network *network;
    Table *tensors; // by kiln_value
    Table *types;   // by operator: its item of operators_by_type
} Parse;

static Table *index_types(Arena *arena) {
    Table *types = table_create(arena);
    for (int type = 0; type < COUNT(operators_by_type); type++)
        for (const char *at = operators_by_type[type]; at && *at; at += strspn(at, " ")) {
            const size_t length = strcspn(at, " ");
            table_put(types, at, length, (void *)&operators_by_type[type]);
            at += length;
        }
    return types;
}

static Tensor *tensor_for(const Parse *parse, kiln_value *value, Layer *producer) {
    Tensor *tensor = table_get(parse->tensors, &value, sizeof(kiln_value *));
    if (!tensor && value) {
        tensor = tensor_create(parse->network, producer, kiln_value_name(value));
        tensor->value = value;
        table_put(parse->tensors, &value, sizeof(kiln_value *), tensor);
    }
    return tensor;
}

static void add_input(const Parse *parse, kiln_value *value) {
    const kiln_tensor_info *info;
    require_success(kiln_value_info(value, &info));
    Tensor *input = tensor_for(parse, value, NULL);
    Object *object = &input->object;
    input->is_input = true;
    input->declared = info->dtype;
    object_store(object, object_slot(object, "shape", NULL, 0), dims_value(info->rank, info->shape));
    for (int axis = 0; axis < info->rank; axis++)
        if (info->shape[axis] < 0)
            object_store(object, object_slot(object, "dimension_name", NULL, axis), text_value(info->sizes[axis]));
    VEC_PUSH(object->arena, &parse->network->inputs, input);
}

static void add_node(const Parse *parse, kiln_node *node) {
    const kiln_node_spec *spec;
    require_success(kiln_node_describe(node, &spec));
    Layer *layer = layer_create(parse->network, &parsed_kind, spec->name);
    Object *object = &layer->object;
    const char *const *row = table_get_string(parse->types, spec->op_type);
    layer->node = node;
    layer->type = row ? (int)(row - operators_by_type) : KILN_TRT_ONNX_NODE;
    layer->lowered = parse->network->edits;
    object_store(object, object_slot(object, "op_type", NULL, 0), text_value(spec->op_type));
    for (int i = 0; i < spec->input_count; i++)
        VEC_PUSH(object->arena, &layer->inputs, tensor_for(parse, spec->inputs[i], NULL));
    for (int i = 0; i < spec->output_count; i++)
        if (kiln_node_output(node, i))
            VEC_PUSH(object->arena, &layer->outputs, tensor_for(parse, kiln_node_output(node, i), layer));
    VEC_PUSH(object->arena, &parse->network->layers, layer);
}

static void add_output(const Parse *parse, kiln_value *value, const kiln_engine *interface) {
    Tensor *output = tensor_for(parse, value, NULL);
    Arena *arena = output->object.arena;
    tensor_mark_output(output, true);
    const kiln_tensor_info *info;
    for (int i = 0; (info = kiln_engine_output(interface, i)); i++) {
        if (strcmp(info->name, name_of(output)) != 0)
            continue;
        const Value shape = dims_value(info->rank, info->shape);
        const kiln_tensor_info copy = {name_of(output), info->dtype, info->rank,
                                       arena_copy(arena, shape.dims, sizeof shape.dims)};
        output->imported = arena_copy(arena, &copy, sizeof copy);
    }
}

static void destroy_loaded(void *onnx) { kiln_network_destroy(*(kiln_network **)onnx); }

// TensorRT's parser reports a model's faults, so the whole of it is imported once now.
static kiln_network *load(const Network *network, const void *model, size_t size, const char *path,
                          kiln_engine **interface) {
    Arena *scratch = arena_scratch();
    kiln_network **held = NEW(scratch, kiln_network *);
    arena_defer(scratch, destroy_loaded, held);
    require_success(model ? kiln_network_load_from_memory(model, size, path, NULL, held)
                          : kiln_network_load(path, NULL, held));
    kiln_options *options = options_with(&network->log, 0);
    require_success(kiln_options_set(options, "interface-only", "1"));
    require_success(kiln_network_build(*held, options, interface));
    const kiln_tensor_info *info;
    const kiln_graph *graph = kiln_network_graph(*held);
    for (int i = 0; kiln_graph_input(graph, i); i++)
        require_success(kiln_value_info(kiln_graph_input(graph, i), &info));
    kiln_network *onnx = *held;
    *held = NULL;
    return onnx;
}

static void parse(Network *network, const void *model, size_t size, const char *path) {
    if (network->is_parsed || network->is_implicit)
        fail(KILN_UNSUPPORTED, "a model cannot be parsed into a network that has %s",
             network->is_parsed ? "one already" : "an implicit batch; create it with EXPLICIT_BATCH");
    Arena *scratch = arena_scratch();
    const Parse state = {network, table_create(scratch), index_types(scratch)};
    kiln_engine **interface = engine_place();
    kiln_network *onnx = load(network, model, size, path && *path ? path : NULL, interface);
    const kiln_graph *graph = kiln_network_graph(onnx);
    int n_inputs = 0;
    while (kiln_graph_input(graph, n_inputs))
        n_inputs++;
    network->is_parsed = true;
    network_replace_onnx(network, onnx);
    for (int i = 0; i < n_inputs; i++)
        add_input(&state, kiln_graph_input(graph, i));
    for (int i = 0; kiln_graph_node(graph, i); i++)
        add_node(&state, kiln_graph_node(graph, i));
    for (int i = 0; kiln_graph_output(graph, i); i++)
        add_output(&state, kiln_graph_output(graph, i), *interface);
}

kiln_status kiln_trt_parse(kiln_trt_object *network, const void *model, size_t size, const char *path) {
    RETURN_CAUGHT(parse(object_as(network, &network_class), model, size, path));
}

int kiln_trt_supports_operator(const char *op_type) {
    kiln_network *network;
    kiln_status status = kiln_network_create(LAYER_OPSET, NULL, &network);
    if (!status)
        status = kiln_network_supports(network, &(kiln_node_spec){op_type});
    kiln_network_destroy(network);
    kiln_status_free(status);
    return !status;
}
