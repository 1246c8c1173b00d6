#include "engine/model_weights.h"

#include "base/shape_range.h"

#include <inttypes.h>
#include <limits.h>

const char *tensor_type_text(Arena *arena, const kiln_tensor *tensor) {
    return arena_format(arena, "%s%s", dtype_name(tensor->dtype), sizes_text(arena, tensor->rank, tensor->shape));
}

bool tensor_types_equal(const kiln_tensor *a, const kiln_tensor *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           (!a->rank || !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape));
}

// ---- The names of a graph ----

static OnnxTensor *constant_of(const OnnxNode *node) {
    const bool is_constant = !strcmp(node->op_type, "Constant") && !*node->domain && node->outputs.count == 1;
    for (int i = 0; is_constant && i < node->attributes.count; i++)
        if (node->attributes.items[i].tensor)
            return node->attributes.items[i].tensor;
    return NULL;
}

static bool ends_decoding(const OnnxNode *node) {
    if (!node->inputs.count || node->outputs.count != 1)
        return false;
    const char *input = node->inputs.items[0], *output = node->outputs.items[0];
    if (strncmp(input, output, strlen(output)) != 0)
        return false;
    const char *part = input + strlen(output);
    return !strcmp(part, STORED_PART) || !strncmp(part, STEP_PART, strlen(STEP_PART));
}

OnnxTensor *graph_index_tensor(const GraphIndex *index, const char *name) {
    const bool is_narrowed = table_get_string(index->narrowed, name);
    for (const OnnxNode *step; is_narrowed && (step = table_get_string(index->producers, name)) && step->inputs.count;)
        name = step->inputs.items[0];
    return table_get_string(index->tensors, name);
}

GraphIndex graph_index_create(Arena *arena, const OnnxGraph *graph) {
    const GraphIndex index = {table_create(arena), table_create(arena), table_create(arena)};
    for (int i = graph->initializers.count - 1; i >= 0; i--)
        table_put_string(index.tensors, graph->initializers.items[i]->name, graph->initializers.items[i]);
    for (int i = 0; i < graph->nodes.count; i++) {
        OnnxNode *node = graph->nodes.items[i];
        OnnxTensor *constant = constant_of(node);
        for (int j = 0; j < node->outputs.count; j++)
            table_put_string(constant ? index.tensors : index.producers, node->outputs.items[j],
                             constant ? (void *)constant : node);
        if (ends_decoding(node))
            table_put_string(index.narrowed, node->outputs.items[0], node);
    }
    return index;
}

// ---- Narrowed weights ----

// Follows the steps that model_edit.c has written, but only for the type and shape. Arithmetic changes neither.
static void apply_step(const TensorReader *reader, const GraphIndex *index, const OnnxNode *step, kiln_tensor *tensor) {
    const OnnxAttribute *attribute = step->attributes.count ? step->attributes.items : &(OnnxAttribute){0};
    const OnnxTensor *operand = step->inputs.count > 1 ? graph_index_tensor(index, step->inputs.items[1]) : NULL;
    if (!strcmp(step->op_type, "Cast") && dtype_is_valid(attribute->i)) {
        tensor->dtype = (DType)attribute->i;
    } else if (!strcmp(step->op_type, "Transpose") && attribute->ints.count == tensor->rank) {
        int64_t *shape = NEW_ARRAY(reader->arena, int64_t, tensor->rank);
        for (int axis = 0; axis < tensor->rank; axis++)
            shape[axis] = tensor->shape[clamp_i64(attribute->ints.items[axis], 0, tensor->rank - 1)];
        tensor->shape = shape;
    } else if (!strcmp(step->op_type, "Reshape") && operand) {
        const kiln_tensor sizes = tensor_if_readable(reader, operand->message, "");
        tensor->rank = (int)min_i64((int64_t)(sizes.size / sizeof(int64_t)), KILN_MAX_RANK);
        tensor->shape = sizes.size ? arena_copy(reader->arena, sizes.data, sizes.size) : NULL;
    }
}

static kiln_tensor widened(const TensorReader *reader, const GraphIndex *index, kiln_tensor stored) {
    VEC(const OnnxNode *) steps = {0};
    for (const OnnxNode *step = table_get_string(index->producers, stored.name); step;
         step = table_get_string(index->producers, step->inputs.items[0]))
        VEC_PUSH(reader->arena, &steps, step);
    kiln_tensor tensor = {stored.name, stored.dtype, stored.rank, stored.shape};
    while (steps.count)
        apply_step(reader, index, steps.items[--steps.count], &tensor);
    size_t bits = (size_t)dtype_bits(tensor.dtype);
    for (int axis = 0; axis < tensor.rank; axis++)
        bits *= (size_t)tensor.shape[axis];
    tensor.size = (bits + CHAR_BIT - 1) / CHAR_BIT;
    return tensor;
}

// ---- Finding ----

static void note_use(ModelWeights *weights, const GraphIndex *index, const char *name) {
    const OnnxTensor *stored = graph_index_tensor(index, name);
    if (!stored || stored->sparse || is_part_of(index->narrowed, name) ||
        table_get(weights->by_place, (const void *)&stored->message.data, sizeof(void *)))
        return;
    Arena *arena = weights->reader.arena;
    kiln_tensor tensor = tensor_if_readable(&weights->reader, stored->message, name);
    if (!tensor.data)
        return;
    if (table_get_string(index->narrowed, name))
        tensor = widened(&weights->reader, index, tensor);
    ModelWeight *weight = arena_copy(arena, &(ModelWeight){tensor, stored->message.data}, sizeof *weight);
    ModelWeight *first = table_get_string(weights->by_name, name);
    if (first) {
        weight->namesake = first->namesake;
        first->namesake = weight;
    } else {
        table_put_string(weights->by_name, name, weight);
    }
    table_put(weights->by_place, (const void *)&weight->place, sizeof weight->place, weight);
    VEC_PUSH(arena, &weights->all, weight);
}

static void note_uses(ModelWeights *weights, const GraphIndex *index, const NameList *names) {
    for (int i = 0; i < names->count; i++)
        note_use(weights, index, names->items[i]);
}

static void find_in_graph(ModelWeights *weights, const OnnxGraph *graph) {
    const GraphIndex index = graph_index_create(weights->reader.arena, graph);
    for (int i = 0; i < graph->nodes.count; i++) {
        const OnnxNode *node = graph->nodes.items[i];
        note_uses(weights, &index, &node->inputs);
        for (int j = 0; j < node->attributes.count; j++) {
            const OnnxGraph *body = node->attributes.items[j].graph;
            if (!body)
                continue;
            note_uses(weights, &index, &body->free_names);
            find_in_graph(weights, body);
        }
    }
    for (int i = 0; i < graph->outputs.count; i++)
        note_use(weights, &index, graph->outputs.items[i].name);
    for (int i = 0; i < graph->initializers.count; i++) {
        const OnnxTensor *tensor = graph->initializers.items[i];
        if (!tensor->sparse && !is_part_of(index.narrowed, tensor->name))
            table_put_string(weights->initializers, tensor->name, weights);
    }
}

ModelWeights model_weights_find(Arena *arena, const EngineSource *source) {
    ModelWeights weights = {source_reader(arena, source), onnx_parse(arena, arena, source->model),
                            .by_name = table_create(arena), .by_place = table_create(arena),
                            .initializers = table_create(arena)};
    find_in_graph(&weights, weights.onnx->graph);
    return weights;
}

static kiln_tensor_info info_of(Arena *arena, const kiln_tensor *tensor) {
    int64_t *shape = NEW_ARRAY(arena, int64_t, tensor->rank);
    const char **sizes = NEW_ARRAY(arena, const char *, tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++) {
        shape[axis] = tensor->shape[axis];
        sizes[axis] = arena_format(arena, "%" PRId64, shape[axis]);
    }
    return (kiln_tensor_info){arena_format(arena, "%s", tensor->name), tensor->dtype, tensor->rank, shape, sizes};
}

WeightInfos model_weights_list(Arena *arena, const EngineSource *source) {
    Arena *scratch = arena_scratch();
    const ModelWeights weights = model_weights_find(scratch, source);
    WeightInfos infos = {0};
    for (int i = 0; i < weights.all.count; i++) {
        const ModelWeight *weight = weights.all.items[i];
        if (!weight_is_fixed(weight) && table_get_string(weights.by_name, weight->tensor.name) == weight)
            VEC_PUSH(arena, &infos, info_of(arena, &weight->tensor));
    }
    arena_destroy(scratch);
    return infos;
}
