#include "config.h"

#include "base/json.h"
#include "base/shape_range.h"
#include "base/suggest.h"

#include <inttypes.h>
#include <kiln/state.h>

enum { CONFIG_FORMAT = 1 };

static const char *const side_names[] = {"input", "output"};

int tensor_count(const kiln_engine *engine, Side side) {
    return side == INPUTS ? kiln_engine_input_count(engine) : kiln_engine_output_count(engine);
}

const kiln_tensor_info *tensor_at(const kiln_engine *engine, Side side, int index) {
    return side == INPUTS ? kiln_engine_input(engine, index) : kiln_engine_output(engine, index);
}

int tensor_find(const kiln_engine *engine, Side side, const char *name) {
    const int count = tensor_count(engine, side);
    for (int i = 0; i < count; i++)
        if (!strcmp(tensor_at(engine, side, i)->name, name))
            return i;
    Arena *scratch = arena_scratch();
    const char **names = NEW_ARRAY(scratch, const char *, count);
    for (int i = 0; i < count; i++)
        names[i] = tensor_at(engine, side, i)->name;
    fail(KILN_INVALID_ARGUMENT, "the model has no %s \"%s\"; %s", side_names[side], name,
         suggest_name(scratch, name, names, count));
}

// ---- Reading ----

int member_count(const Json *object, const char *key) {
    const Json *member = json_member(object, key);
    return member ? member->items.count : 0;
}

const Json *member_at(const Json *object, const char *key, int index) {
    return index < member_count(object, key) ? json_member(object, key)->items.items[index] : NULL;
}

const char *member_text(const Json *object, const char *key) {
    const Json *member = json_member(object, key);
    return member && member->kind == JSON_STRING ? member->string : "";
}

static int64_t integer_of(const Json *number) {
    return number && fabs(number->number) < 0x1p63 ? (int64_t)number->number : 0;
}

static void delete_message(void *message) { triton_log_failure(TRITONSERVER_MessageDelete(message)); }

static const Json *parse_message(Arena *arena, TritonMessage *message) {
    const char *text;
    size_t size;
    triton_must(TRITONSERVER_MessageSerializeToJson(message, &text, &size));
    return json_parse(arena, (Bytes){text, size}, "the configuration", KILN_INVALID_ARGUMENT);
}

Config config_read(Arena *arena, TritonModel *host) {
    TritonMessage *message;
    triton_must(TRITONBACKEND_ModelConfig(host, CONFIG_FORMAT, &message));
    arena_defer(arena, delete_message, message);
    const Json *json = parse_message(arena, message);
    return (Config){json, integer_of(json_member(json, "max_batch_size"))};
}

static const Json *entry_of(const Config *config, Side side, const char *name) {
    const Json *entry;
    for (int i = 0; (entry = member_at(config->json, side_names[side], i)); i++)
        if (!strcmp(member_text(entry, "name"), name))
            break;
    return entry;
}

bool config_shape(const Config *config, Side side, const char *name, Sizes *shape) {
    const Json *entry = entry_of(config, side, name), *reshape = json_member(entry, "reshape");
    if (!member_count(entry, "dims"))
        return false;
    *shape = (Sizes){config->max_batch > 0, {-1}};
    const Json *size;
    for (int i = 0; (size = reshape ? member_at(reshape, "shape", i) : member_at(entry, "dims", i)); i++) {
        if (shape->rank == KILN_MAX_RANK)
            fail(KILN_UNSUPPORTED, "%s \"%s\" has more than %d axes", side_names[side], name, KILN_MAX_RANK);
        shape->sizes[shape->rank++] = integer_of(size);
    }
    return true;
}

// ---- Checking ----

static bool fits(const Sizes *shape, const kiln_tensor_info *tensor) {
    if (!tensor->rank) // Triton has no scalars
        return shape->rank == 1 && shape->sizes[0] == 1;
    bool is_equal = shape->rank == tensor->rank;
    for (int axis = 0; is_equal && axis < tensor->rank; axis++)
        is_equal = shape->sizes[axis] < 0 || tensor->shape[axis] < 0 || shape->sizes[axis] == tensor->shape[axis];
    return is_equal;
}

static bool has_type(const Json *entry) {
    const char *type = member_text(entry, "data_type");
    return *type && strcmp(type, "TYPE_INVALID") != 0;
}

static void check_entry(const Config *config, const kiln_engine *engine, Side side, const Json *entry) {
    const kiln_tensor_info *tensor = tensor_at(engine, side, tensor_find(engine, side, member_text(entry, "name")));
    const char *type = triton_type(tensor)->name;
    if (has_type(entry) && strcmp(member_text(entry, "data_type"), type) != 0)
        fail(KILN_INVALID_ARGUMENT, "%s \"%s\" is %s in the configuration, but %s in the model", side_names[side],
             tensor->name, member_text(entry, "data_type"), type);
    if (integer_of(json_member(entry, "is_shape_tensor")))
        fail(KILN_UNSUPPORTED, "\"%s\" has is_shape_tensor; Kiln takes it as an ordinary tensor", tensor->name);
    Sizes shape;
    if (config_shape(config, side, tensor->name, &shape) && !fits(&shape, tensor))
        fail(KILN_INVALID_ARGUMENT, "%s \"%s\" has the shape %s in the configuration%s, but %s in the model",
             side_names[side], tensor->name, sizes_text(arena_scratch(), shape.rank, shape.sizes),
             config->max_batch ? ", with the batch" : "", sizes_text(arena_scratch(), tensor->rank, tensor->shape));
}

// The most rows of a batch, such that the engine takes any number up to that. INT64_MAX for no limit.
static int64_t most_rows(const kiln_engine *engine) {
    int64_t most = 0;
    const int profiles = kiln_engine_profile_count(engine);
    for (int turn = 0; turn < profiles * profiles && most < INT64_MAX; turn++) { // they may come in any order
        int64_t low = 0, high = INT64_MAX, min[KILN_MAX_RANK], opt[KILN_MAX_RANK], max[KILN_MAX_RANK];
        for (int i = 0; i < tensor_count(engine, INPUTS); i++) {
            const kiln_tensor_info *input = tensor_at(engine, INPUTS, i);
            if (!input->rank)
                return 0;
            require_success(kiln_engine_profile(engine, turn % profiles, input->name, min, opt, max));
            low = max_i64(low, min[0]);
            high = max[0] < 0 ? high : min_i64(high, max[0]);
        }
        most = low <= most + 1 ? max_i64(most, high) : most;
    }
    return most;
}

void config_check(const Config *config, const kiln_engine *engine) {
    if (member_count(config->json, "batch_input") || member_count(config->json, "batch_output"))
        fail(KILN_UNSUPPORTED, "batch_input and batch_output are not supported");
    if (member_count(json_member(config->json, "sequence_batching"), "state") || kiln_engine_state_count(engine))
        fail(KILN_UNSUPPORTED, "state is not supported; let the client pass it as inputs and outputs");
    if (config->max_batch > most_rows(engine))
        fail(KILN_INVALID_ARGUMENT, "max_batch_size is %" PRId64 ", but the model takes no batch of %" PRId64,
             config->max_batch, most_rows(engine) + 1);
    for (Side side = INPUTS; side <= OUTPUTS; side++)
        for (int i = 0; i < member_count(config->json, side_names[side]); i++)
            check_entry(config, engine, side, member_at(config->json, side_names[side], i));
}

// ---- Completing ----

// The numbers of a tensor's entry are all whole.
static void put_copy(Text *json, const Json *value) {
    if (value->kind == JSON_ARRAY || value->kind == JSON_OBJECT) {
        json_open(json, value->key, value->kind == JSON_ARRAY ? '[' : '{');
        for (int i = 0; i < value->items.count; i++)
            put_copy(json, value->items.items[i]);
        json_close(json, value->kind == JSON_ARRAY ? ']' : '}');
    } else if (value->kind == JSON_NUMBER) {
        json_put_integer(json, value->key, integer_of(value));
    } else if (value->kind == JSON_BOOL) {
        json_put_bool(json, value->key, integer_of(value));
    } else {
        json_put_string(json, value->key, value->string);
    }
}

static void put_dims(Text *json, const kiln_tensor_info *tensor, bool is_batched) {
    json_open(json, "dims", '[');
    for (int axis = is_batched; axis < tensor->rank; axis++)
        json_put_integer(json, NULL, tensor->shape[axis]);
    if (tensor->rank <= is_batched) // Triton takes no empty dims
        json_put_integer(json, NULL, 1);
    json_close(json, ']');
    if (is_batched && tensor->rank == 1) {
        json_open(json, "reshape", '{');
        json_close(json, '}');
    }
}

static void put_entry(Text *json, const Json *given, const kiln_tensor_info *tensor, bool is_batched) {
    const bool has_dims = member_count(given, "dims");
    json_open(json, NULL, '{');
    json_put_string(json, "name", tensor->name);
    json_put_string(json, "data_type", triton_type(tensor)->name);
    if (!has_dims)
        put_dims(json, tensor, is_batched);
    for (int i = 0; given && i < given->items.count; i++) {
        const char *key = given->items.items[i]->key;
        const bool is_shape = !strcmp(key, "dims") || !strcmp(key, "reshape");
        if (is_shape ? has_dims : strcmp(key, "name") != 0 && strcmp(key, "data_type") != 0)
            put_copy(json, given->items.items[i]);
    }
    json_close(json, '}');
}

// The sequence batcher supplies these itself.
static bool is_control_input(const Config *config, const char *name) {
    const Json *control;
    for (int i = 0; (control = member_at(json_member(config->json, "sequence_batching"), "control_input", i)); i++)
        if (!strcmp(member_text(control, "name"), name))
            break;
    return control;
}

// What is listed keeps its order. All inputs are needed, but a list of outputs is a choice.
static void put_side(Text *json, const Config *config, const kiln_engine *engine, Side side) {
    const int listed = member_count(config->json, side_names[side]);
    json_open(json, side_names[side], '[');
    for (int i = 0; i < listed; i++) {
        const Json *entry = member_at(config->json, side_names[side], i);
        const int index = tensor_find(engine, side, member_text(entry, "name"));
        put_entry(json, entry, tensor_at(engine, side, index), config->max_batch);
    }
    for (int i = 0; (side == INPUTS || !listed) && i < tensor_count(engine, side); i++) {
        const kiln_tensor_info *tensor = tensor_at(engine, side, i);
        if (!entry_of(config, side, tensor->name) && !is_control_input(config, tensor->name))
            put_entry(json, NULL, tensor, config->max_batch);
    }
    json_close(json, ']');
}

// Where dims are given, they say whether there is a batch axis.
static bool gives_dims(const Config *config) {
    for (Side side = INPUTS; side <= OUTPUTS; side++)
        for (int i = 0; i < member_count(config->json, side_names[side]); i++)
            if (member_count(member_at(config->json, side_names[side], i), "dims"))
                return true;
    return false;
}

static int64_t default_max_batch(TritonModel *host, const kiln_engine *engine) {
    const int64_t most = most_rows(engine);
    if (most < INT32_MAX)
        return most > 1 ? most : 0;
    TritonBackend *backend;
    TritonMessage *settings;
    triton_must(TRITONBACKEND_ModelBackend(host, &backend));
    triton_must(TRITONBACKEND_BackendConfig(backend, &settings));
    const Json *flags = json_member(parse_message(arena_scratch(), settings), "cmdline");
    const double rows = parse_number(member_text(flags, "default-max-batch-size"));
    if (!(rows >= 0 && rows < INT32_MAX))
        fail(KILN_INVALID_ARGUMENT, "the server's default-max-batch-size is not a number of rows");
    return (int64_t)rows;
}

static void require_inputs(const Config *config, const kiln_engine *engine) {
    for (int i = 0; i < tensor_count(engine, INPUTS); i++) {
        const char *name = tensor_at(engine, INPUTS, i)->name;
        if (!entry_of(config, INPUTS, name) && !is_control_input(config, name))
            fail(KILN_INVALID_ARGUMENT, "the configuration lacks input \"%s\", and the server may not complete it",
                 name);
    }
}

void config_complete(Config *config, TritonModel *host, const kiln_engine *engine, bool may_batch) {
    bool may_complete;
    triton_must(TRITONBACKEND_ModelAutoCompleteConfig(host, &may_complete));
    if (!may_complete) {
        require_inputs(config, engine);
        return;
    }
    if (!config->max_batch && may_batch && !gives_dims(config))
        config->max_batch = default_max_batch(host, engine);

    Arena *scratch = arena_scratch();
    Text json = text_create(scratch);
    json_open(&json, NULL, '{');
    json_put_integer(&json, "max_batch_size", config->max_batch);
    put_side(&json, config, engine, INPUTS);
    put_side(&json, config, engine, OUTPUTS);
    // Triton keeps the settings of a scheduler that is there, but wants it named.
    const char *scheduler = json_member(config->json, "sequence_batching") ? "sequence_batching" : "dynamic_batching";
    if (json_member(config->json, scheduler) || (may_batch && config->max_batch > 1)) {
        json_open(&json, scheduler, '{');
        json_close(&json, '}');
    }
    json_close(&json, '}');
    TritonMessage *message;
    triton_must(TRITONSERVER_MessageNewFromSerializedJson(&message, json.data, json.size));
    arena_defer(scratch, delete_message, message);
    triton_must(TRITONBACKEND_ModelSetConfig(host, CONFIG_FORMAT, message));
}
