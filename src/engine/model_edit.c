#include "engine/model_edit.h"

#include "base/onnx_fields.h"

typedef struct {
    Arena *arena; // ends with the edit
    const EngineSource *source;
    EngineSource *edited;
    TensorEditor editor; // NULL within a function, whose names repeat with each call
    void *argument;
    TensorReader reader;
    Table *locations; // by the Bytes that they hold
} Edit;

// The last field of that number, as text; empty if there is none.
static const char *text_field(Arena *arena, Bytes message, uint32_t number) {
    Bytes text = {"", 0};
    Field field;
    FOR_EACH_FIELD(field, message) {
        if (field.number == number)
            text = field_bytes(&field);
    }
    return arena_format(arena, "%.*s", (int)text.size, (const char *)text.data);
}

// ---- Tensors ----

static Bytes find_external(void *source, const char *location) {
    const ExternalFile *file = engine_source_external(source, location);
    if (!file)
        fail(KILN_BAD_MODEL, "the external file \"%s\" was never needed", location);
    return file->bytes;
}

TensorReader source_reader(Arena *arena, const EngineSource *source) {
    const OnnxSource files = {.open_external = find_external, .argument = (void *)source};
    return (TensorReader){arena, arena_copy(arena, &files, sizeof files), table_create(arena)};
}

kiln_tensor tensor_if_readable(const TensorReader *reader, Bytes message, const char *name) {
    OnnxTensor *tensor = arena_copy(reader->arena, &(OnnxTensor){name, message}, sizeof *tensor);
    Bytes *raw = NEW(reader->arena, Bytes);
    kiln_status status;
    CATCH(status, *raw = onnx_raw_data(reader, tensor));
    if (kiln_status_code(status) == KILN_OUT_OF_MEMORY)
        fail_with(status);
    kiln_status_free(status);
    return (kiln_tensor){name, tensor->dtype, tensor->dims.count, tensor->dims.items, raw->data, raw->size};
}

static const char *location_for(const Edit *edit, Bytes bytes, Shared *owner) {
    char *location = table_get(edit->locations, &bytes, sizeof bytes);
    if (!location) {
        location = arena_format(edit->edited->arena, "kiln/%d", edit->edited->externals.count);
        engine_source_add_external(edit->edited, (ExternalFile){location, bytes, owner});
        table_put(edit->locations, &bytes, sizeof bytes, location);
    }
    return location;
}

static void put_tensor(const Edit *edit, Message *outer, uint32_t number, const char *name, const kiln_tensor *tensor,
                       Shared *owner) {
    enum { EXTERNAL = 1 };
    Message message = message_create(edit->arena);
    for (int axis = 0; axis < tensor->rank; axis++)
        message_put_int(&message, FIELD_TENSOR_DIMS, tensor->shape[axis]);
    message_put_int(&message, FIELD_TENSOR_TYPE, tensor->dtype);
    message_put_string(&message, FIELD_TENSOR_NAME, name);
    const Bytes raw = {tensor->data, tensor->size};
    if (raw.size <= LARGEST_SMALL_TENSOR) {
        message_put_bytes(&message, FIELD_TENSOR_RAW, raw);
    } else {
        Message entry = message_create(edit->arena);
        message_put_string(&entry, FIELD_ENTRY_KEY, "location");
        message_put_string(&entry, FIELD_ENTRY_VALUE, location_for(edit, raw, owner));
        message_put_message(&message, FIELD_TENSOR_EXTERNAL, &entry);
        message_put_int(&message, FIELD_TENSOR_LOCATION, EXTERNAL);
    }
    message_put_message(outer, number, &message);
}

// What was decoded from a list of numbers lies in no file, and stays such a list.
static void keep_tensor(const Edit *edit, Message *outer, const Field *field, const kiln_tensor *tensor) {
    const ExternalFile home = engine_source_file_of(edit->source, tensor->data);
    if (home.bytes.data)
        put_tensor(edit, outer, field->number, tensor->name, tensor, home.owner);
    else
        message_put_field(outer, field);
}

static void keep_field_tensor(const Edit *edit, Message *outer, const Field *field) {
    const Bytes message = field_bytes(field);
    const kiln_tensor tensor =
        tensor_if_readable(&edit->reader, message, text_field(edit->arena, message, FIELD_TENSOR_NAME));
    keep_tensor(edit, outer, field, &tensor);
}

static void keep_sparse(const Edit *edit, Message *outer, const Field *sparse) {
    Message message = message_create(edit->arena);
    Field field;
    FOR_EACH_FIELD(field, field_bytes(sparse)) {
        if ((field.number == FIELD_SPARSE_VALUES || field.number == FIELD_SPARSE_INDICES) && field.type == WIRE_BYTES)
            keep_field_tensor(edit, &message, &field);
        else
            message_put_field(&message, &field);
    }
    message_put_message(outer, sparse->number, &message);
}

// ---- Replacements ----

bool is_part_of(const Table *weights, const char *name) {
    for (const char *mark = strstr(name, ONNX_PART_MARK); mark; mark = strstr(mark + 1, ONNX_PART_MARK))
        if (table_get(weights, name, (size_t)(mark - name)))
            return true;
    return false;
}

static void put_step_attribute(const Edit *edit, Message *node, const DecodeStep *step) {
    Message attribute = message_create(edit->arena);
    message_put_string(&attribute, FIELD_ATTRIBUTE_NAME, step->to ? "to" : "perm");
    message_put_int(&attribute, FIELD_ATTRIBUTE_KIND, step->to ? ATTRIBUTE_INT : ATTRIBUTE_INTS);
    if (step->to)
        message_put_int(&attribute, FIELD_ATTRIBUTE_INT, step->to);
    for (int axis = 0; axis < step->rank; axis++)
        message_put_int(&attribute, FIELD_ATTRIBUTE_INTS, step->permutation[axis]);
    message_put_message(node, FIELD_NODE_ATTRIBUTE, &attribute);
}

static void put_step(const Edit *edit, Message *graph, const DecodeStep *step, const char *input, const char *operand,
                     const char *output) {
    Message node = message_create(edit->arena);
    message_put_string(&node, FIELD_NODE_INPUT, input);
    if (operand)
        message_put_string(&node, FIELD_NODE_INPUT, operand);
    else
        put_step_attribute(edit, &node, step);
    message_put_string(&node, FIELD_NODE_OUTPUT, output);
    message_put_string(&node, FIELD_NODE_OP_TYPE, step->op_type);
    message_put_message(graph, FIELD_GRAPH_NODE, &node);
}

static void put_replacement(const Edit *edit, Message *graph, const char *name, const Replacement *replacement) {
    const int count = replacement->steps.count;
    const char *value = count ? arena_format(edit->arena, "%s" STORED_PART, name) : name;
    put_tensor(edit, graph, FIELD_GRAPH_INITIALIZER, value, &replacement->stored, replacement->owner);
    for (int i = 0; i < count; i++) {
        const DecodeStep *step = &replacement->steps.items[i];
        const char *operand =
            step->operand ? arena_format(edit->arena, "%s" ONNX_PART_MARK "operand%d", name, i) : NULL;
        if (operand)
            put_tensor(edit, graph, FIELD_GRAPH_INITIALIZER, operand, step->operand, replacement->owner);
        if (operand && step->to) {
            const char *wide = arena_format(edit->arena, "%s/wide", operand);
            put_step(edit, graph, &(DecodeStep){"Cast", .to = step->to}, operand, NULL, wide);
            operand = wide;
        }
        const char *output = i + 1 < count ? arena_format(edit->arena, "%s" STEP_PART "%d", name, i) : name;
        put_step(edit, graph, step, value, operand, output);
        value = output;
    }
}

// ---- Nodes and graphs ----

static void edit_graph(const Edit *edit, Message *outer, const Field *graph);

static void edit_attribute(const Edit *edit, Message *outer, const Field *attribute) {
    Message message = message_create(edit->arena);
    Field field;
    FOR_EACH_FIELD(field, field_bytes(attribute)) {
        switch (field.number) {
        case FIELD_ATTRIBUTE_TENSOR: keep_field_tensor(edit, &message, &field); break;
        case FIELD_ATTRIBUTE_SPARSE: keep_sparse(edit, &message, &field); break;
        case FIELD_ATTRIBUTE_GRAPH: edit_graph(edit, &message, &field); break;
        default: message_put_field(&message, &field); break;
        }
    }
    message_put_message(outer, attribute->number, &message);
}

// The tensor of a Constant node; its data is NULL for any other node.
static Bytes constant_value(const Edit *edit, Bytes node) {
    Bytes value = {0};
    const char *domain = text_field(edit->arena, node, FIELD_NODE_DOMAIN);
    if (strcmp(text_field(edit->arena, node, FIELD_NODE_OP_TYPE), "Constant") != 0 ||
        (*domain && strcmp(domain, "ai.onnx") != 0))
        return value;
    Field attribute, field;
    FOR_EACH_FIELD(attribute, node) {
        for (Wire wire = wire_over(attribute.bytes);
             attribute.number == FIELD_NODE_ATTRIBUTE && wire_next(&wire, &field);)
            if (field.number == FIELD_ATTRIBUTE_TENSOR)
                value = field_bytes(&field);
    }
    return value;
}

static void edit_node(const Edit *edit, Message *outer, const Field *node) {
    const Bytes bytes = field_bytes(node), value = edit->editor ? constant_value(edit, bytes) : (Bytes){0};
    if (value.data) {
        const kiln_tensor tensor =
            tensor_if_readable(&edit->reader, value, text_field(edit->arena, bytes, FIELD_NODE_OUTPUT));
        const Replacement *replacement = edit->editor(edit->argument, &tensor, value.data);
        if (replacement) {
            put_replacement(edit, outer, tensor.name, replacement);
            return;
        }
    }
    Message message = message_create(edit->arena);
    Field field;
    FOR_EACH_FIELD(field, bytes) {
        if (field.number == FIELD_NODE_ATTRIBUTE)
            edit_attribute(edit, &message, &field);
        else
            message_put_field(&message, &field);
    }
    message_put_message(outer, node->number, &message);
}

// Of one graph, by name.
typedef struct {
    Table *computed; // initializers that have become the outputs of nodes
    Table *wholes;   // weights whose parts are left out. The stored part comes before the others.
} Replaced;

static bool is_left_out(const Replaced *replaced, const char *name) {
    return table_get_string(replaced->wholes, name) || is_part_of(replaced->wholes, name);
}

static void edit_initializer(const Edit *edit, Message *graph, const Field *field, const Replaced *replaced) {
    const Bytes message = field_bytes(field);
    const kiln_tensor tensor =
        tensor_if_readable(&edit->reader, message, text_field(edit->arena, message, FIELD_TENSOR_NAME));
    if (is_left_out(replaced, tensor.name))
        return;
    const Replacement *replacement = edit->editor ? edit->editor(edit->argument, &tensor, message.data) : NULL;
    if (!replacement) {
        keep_tensor(edit, graph, field, &tensor);
        return;
    }
    put_replacement(edit, graph, replacement->whole ? replacement->whole : tensor.name, replacement);
    if (replacement->whole)
        table_put_string(replaced->wholes, replacement->whole, graph);
    if (replacement->steps.count)
        table_put_string(replaced->computed, tensor.name, graph);
}

static void edit_graph(const Edit *edit, Message *outer, const Field *graph) {
    Message message = message_create(edit->arena);
    const Replaced replaced = {table_create(edit->arena), table_create(edit->arena)};
    Field field;
    FOR_EACH_FIELD(field, field_bytes(graph)) {
        switch (field.number) {
        case FIELD_GRAPH_NODE:
            if (!is_left_out(&replaced, text_field(edit->arena, field_bytes(&field), FIELD_NODE_OUTPUT)))
                edit_node(edit, &message, &field);
            break;
        case FIELD_GRAPH_INITIALIZER: edit_initializer(edit, &message, &field, &replaced); break;
        case FIELD_GRAPH_SPARSE_INITIALIZER: keep_sparse(edit, &message, &field); break;
        case FIELD_GRAPH_INPUT: break;
        default: message_put_field(&message, &field); break;
        }
    }
    // Old exporters list the initializers as inputs too, which the output of a node must not be.
    FOR_EACH_FIELD(field, field_bytes(graph)) {
        if (field.number == FIELD_GRAPH_INPUT &&
            !table_get_string(replaced.computed, text_field(edit->arena, field_bytes(&field), FIELD_DECLARATION_NAME)))
            message_put_field(&message, &field);
    }
    message_put_message(outer, graph->number, &message);
}

static void keep_function(Edit edit, Message *model, const Field *function) {
    edit.editor = NULL;
    Message message = message_create(edit.arena);
    Field field;
    FOR_EACH_FIELD(field, field_bytes(function)) {
        switch (field.number) {
        case FIELD_FUNCTION_NODE: edit_node(&edit, &message, &field); break;
        case FIELD_FUNCTION_DEFAULT: edit_attribute(&edit, &message, &field); break;
        default: message_put_field(&message, &field); break;
        }
    }
    message_put_message(model, function->number, &message);
}

// The model has been imported, so its nesting is within the reader's limit.
EngineSource *model_edit(Arena *arena, const EngineSource *source, TensorEditor editor, void *argument) {
    EngineSource *edited = engine_source_without_model(arena, source);
    Arena *scratch = arena_scratch();
    const Edit edit = {
        scratch, source, edited, editor, argument, source_reader(scratch, source), table_create(scratch)};
    Message model = message_create(scratch);
    Field field;
    FOR_EACH_FIELD(field, source->model) {
        switch (field.number) {
        case FIELD_MODEL_GRAPH: edit_graph(&edit, &model, &field); break;
        case FIELD_MODEL_FUNCTION: keep_function(edit, &model, &field); break;
        default: message_put_field(&model, &field); break;
        }
    }
    edited->model = snapshot_of_message(arena, &model);
    arena_destroy(scratch);
    snapshot_release_pages(source->model);
    return edited;
}
