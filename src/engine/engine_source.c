#include "engine/engine_source.h"

#include "base/suggest.h"
#include "ir/build.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

static const int64_t DEFAULT_WORKSPACE = (int64_t)4 << 30;

const char *const recipe_setting_names[] = {"precision", "unquantized-precision", "workspace", "disable", "type", NULL};

Recipe *recipe_create(Arena *arena) {
    Recipe *recipe = NEW(arena, Recipe);
    recipe->arena = arena;
    recipe->unquantized = PRECISION_FP16;
    recipe->workspace = DEFAULT_WORKSPACE;
    return recipe;
}

void recipe_add_custom(Recipe *recipe, const Recipe *from) {
    for (int i = 0; i < from->custom.count; i++)
        VEC_PUSH(recipe->arena, &recipe->custom, from->custom.items[i]);
}

Recipe *recipe_copy(Arena *arena, const Recipe *recipe) {
    Recipe *copy = recipe_create(arena);
    recipe_add_custom(copy, recipe);
    copy->model = recipe->model;
    copy->model_path = recipe->model_path;
    copy->from_engine_file = recipe->from_engine_file;
    copy->decisions = recipe->decisions;
    for (int i = 0; i < recipe->externals.count; i++)
        VEC_PUSH(arena, &copy->externals, recipe->externals.items[i]);
    for (int i = 0; i < recipe->settings.count; i++)
        recipe_set(copy, recipe->settings.items[i].name, recipe->settings.items[i].value);
    for (int profile = 0; profile < recipe->profiles.count; profile++)
        for (int i = 0; i < recipe->profiles.items[profile].count; i++)
            recipe_set_shape(copy, profile, &recipe->profiles.items[profile].items[i]);
    return copy;
}

// ---- Settings ----

static Precision parse_float_precision(const char *value) {
    for (Precision precision = PRECISION_FP32; precision <= PRECISION_BF16; precision++)
        if (!strcasecmp(value, precision_name(precision)))
            return precision;
    fail(KILN_INVALID_ARGUMENT, "the unquantized precision must be fp32, tf32, fp16 or bf16, not \"%s\"", value);
}

static TypeOverride parse_type(Arena *arena, const char *value) {
    const char *equals = strrchr(value, '=');
    for (int code = 0; equals && code <= UINT8_MAX; code++)
        if (dtype_is_valid(code) && !strcmp(equals + 1, dtype_name((DType)code)))
            return (TypeOverride){arena_format(arena, "%.*s", (int)(equals - value), value), (DType)code};
    fail(KILN_INVALID_ARGUMENT, "a type is set as NAME=TYPE, such as image=uint8 or x=float16, not \"%s\"", value);
}

// Two overrides of one tensor would convert it twice, so the later takes the place of the earlier.
static void set_type(Recipe *recipe, TypeOverride type) {
    for (int i = 0; i < recipe->types.count; i++) {
        if (!strcmp(recipe->types.items[i].tensor, type.tensor)) {
            recipe->types.items[i] = type;
            return;
        }
    }
    VEC_PUSH(recipe->arena, &recipe->types, type);
}

bool recipe_set(Recipe *recipe, const char *name, const char *value) {
    Arena *arena = recipe->arena;
    Setting setting = {arena_format(arena, "%s", name), arena_format(arena, "%s", value)};
    bool repeats = false;
    if (!strcmp(name, "precision")) {
        recipe->precision = precision_parse(value);
    } else if (!strcmp(name, "unquantized-precision")) {
        recipe->unquantized = parse_float_precision(value);
    } else if (!strcmp(name, "workspace")) {
        recipe->workspace = parse_size(value, "the workspace");
    } else if (!strcmp(name, "disable")) {
        recipe->disabled = setting.value;
    } else if (!strcmp(name, "type")) {
        set_type(recipe, parse_type(arena, value));
        repeats = true;
    } else {
        return false;
    }
    for (int i = 0; !repeats && i < recipe->settings.count; i++) {
        if (!strcmp(recipe->settings.items[i].name, name)) {
            recipe->settings.items[i] = setting;
            return true;
        }
    }
    VEC_PUSH(arena, &recipe->settings, setting);
    return true;
}

void recipe_set_shape(Recipe *recipe, int profile, const ShapeRange *range) {
    if (profile < 0 || profile >= MAX_PROFILES)
        fail(KILN_INVALID_ARGUMENT, "profiles are numbered from 0 to %d, not %d", MAX_PROFILES - 1, profile);
    for (int axis = 0; axis < range->rank; axis++)
        if (range->min[axis] < 0 || range->min[axis] > range->opt[axis] || range->opt[axis] > range->max[axis])
            fail(KILN_INVALID_ARGUMENT,
                 "input \"%s\", axis %d: the sizes must be 0 <= min <= opt <= max, not %" PRId64 ", %" PRId64
                 " and %" PRId64,
                 range->input, axis, range->min[axis], range->opt[axis], range->max[axis]);
    ShapeRange copy = *range;
    copy.input = arena_format(recipe->arena, "%s", range->input);
    while (recipe->profiles.count <= profile)
        VEC_PUSH(recipe->arena, &recipe->profiles, (Profile){0});
    Profile *ranges = &recipe->profiles.items[profile];
    for (int i = 0; i < ranges->count; i++) {
        if (!strcmp(ranges->items[i].input, range->input)) {
            ranges->items[i] = copy;
            return;
        }
    }
    VEC_PUSH(recipe->arena, ranges, copy);
}

// ---- Importing ----

static Bytes open_external(void *argument, const char *location) {
    Recipe *recipe = argument;
    for (int i = 0; i < recipe->externals.count; i++)
        if (!strcmp(recipe->externals.items[i].location, location))
            return recipe->externals.items[i].bytes;
    if (!recipe->model_path)
        fail(KILN_BAD_MODEL,
             "the model keeps weights in the external file \"%s\", which cannot be found from bytes in memory; "
             "give the model's path instead",
             location);
    Snapshot source = snapshot_take(recipe->arena, onnx_find_external(recipe->arena, recipe->model_path, location));
    VEC_PUSH(recipe->arena, &recipe->sources, source);
    VEC_PUSH(recipe->arena, &recipe->externals,
             (ExternalFile){arena_format(recipe->arena, "%s", location), source.bytes});
    return source.bytes;
}

static void retype_input(Graph *graph, int index, DType dtype) {
    Node *old = graph->inputs.items[index];
    if (old->dtype == dtype)
        return;
    // The old node keeps its users, and becomes the conversion.
    graph->cursor = old;
    Node *input = graph_insert(graph, OP_INPUT, dtype, &old->shape, NULL, 0, old->attrs);
    graph->cursor = NULL;
    graph->inputs.items[index] = input;
    input->tensor_name = old->tensor_name;
    input->origin = old->origin;
    old->op = OP_MAP;
    old->attrs = (Attrs){.map = MAP_CAST};
    old->in = arena_copy(graph->model->arena, (const void *)&input, sizeof(Node *));
    old->n_in = 1;
}

static void override_type(Model *model, TypeOverride type) {
    Graph *graph = model->main;
    Arena *scratch = arena_scratch();
    VEC(const char *) names = {0};
    bool found = false;
    for (int i = 0; i < graph->inputs.count; i++) {
        VEC_PUSH(scratch, &names, model->input_names[i]);
        if (!strcmp(model->input_names[i], type.tensor)) {
            retype_input(graph, i, type.dtype);
            found = true;
        }
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        VEC_PUSH(scratch, &names, model->output_names[i]);
        if (!strcmp(model->output_names[i], type.tensor)) {
            graph->origin = graph->outputs.items[i]->origin;
            graph->outputs.items[i] = build_cast(graph, graph->outputs.items[i], type.dtype);
            found = true;
        }
    }
    if (!found)
        fail(KILN_INVALID_ARGUMENT, "a type is set for \"%s\", which is not an input or output of the model; %s",
             type.tensor, suggest_name(scratch, type.tensor, names.items, names.count));
    arena_destroy(scratch);
}

void recipe_import(Recipe *recipe, int profile, Model *model) {
    OnnxSource source = {.model = recipe->model, .open_external = open_external, .argument = recipe};
    source.was_accepted = recipe->from_engine_file;
    source.custom = recipe->custom.items;
    source.n_custom = recipe->custom.count;
    if (recipe->profiles.count) {
        source.ranges = recipe->profiles.items[profile].items;
        source.n_ranges = recipe->profiles.items[profile].count;
        if (!source.n_ranges)
            fail(KILN_INVALID_ARGUMENT, "profile %d has no shapes; number the profiles from 0, without gaps", profile);
    }
    int n_sources = recipe->sources.count;
    onnx_import(model, &source);
    // Files that are read one after another must all be of one export.
    if (recipe->sources.count > n_sources)
        for (int i = 0; i < recipe->sources.count; i++)
            snapshot_require_current(&recipe->sources.items[i]);
    for (int i = 0; i < recipe->types.count; i++)
        override_type(model, recipe->types.items[i]);
}

static bool bytes_hold(Bytes bytes, const void *data) { return (uintptr_t)data - (uintptr_t)bytes.data < bytes.size; }

bool recipe_holds(const Recipe *recipe, const void *data) {
    for (int i = 0; i < recipe->externals.count; i++)
        if (bytes_hold(recipe->externals.items[i].bytes, data))
            return true;
    return bytes_hold(recipe->model, data);
}
