// The attributes of the node that is being lowered.
#include "onnx/call.h"

#include <strings.h>

enum { MAX_SHOWN_TEXT = 100 };

static const OnnxAttribute *find_in_list(const AttributeList *list, const char *name) {
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->items[i].name, name) == 0)
            return &list->items[i];
    return NULL;
}

static const OnnxAttribute *find_attribute(const OnnxCall *c, const char *name) {
    const OnnxAttribute *attribute = find_in_list(&c->node->attributes, name);
    if (!attribute || !attribute->reference)
        return attribute;
    if (!c->scope->caller)
        call_fail(c, "attribute \"%s\" refers to a function's attribute, outside any function", name);
    const OnnxAttribute *given = find_attribute(c->scope->caller, attribute->reference);
    return given ? given : find_in_list(&c->scope->function->defaults, attribute->reference);
}

const OnnxAttribute *attr_find(const OnnxCall *c, const char *name, AttributeKind kind) {
    const OnnxAttribute *found = find_attribute(c, name);
    if (!found)
        return NULL;
    bool is_tensor = kind == ATTRIBUTE_TENSOR || kind == ATTRIBUTE_SPARSE_TENSOR;
    if (found->kind != kind || (is_tensor && !found->tensor) || (kind == ATTRIBUTE_GRAPH && !found->graph) ||
        (kind == ATTRIBUTE_TYPE && !found->type))
        call_fail(c, "attribute \"%s\" has the wrong type", name);
    return found;
}

const OnnxAttribute *attr_needed(const OnnxCall *c, const char *name, AttributeKind kind) {
    const OnnxAttribute *attribute = attr_find(c, name, kind);
    if (!attribute)
        call_fail(c, "attribute \"%s\" is missing", name);
    return attribute;
}

int64_t attr_int(const OnnxCall *c, const char *name, int64_t fallback) {
    const OnnxAttribute *attribute = attr_find(c, name, ATTRIBUTE_INT);
    return attribute ? attribute->i : fallback;
}

int64_t attr_positive(const OnnxCall *c, const char *name) {
    int64_t value = attr_needed(c, name, ATTRIBUTE_INT)->i;
    if (value < 1 || value > INT32_MAX)
        call_fail(c, "attribute \"%s\" is %lld, but must be from 1 to %d", name, (long long)value, INT32_MAX);
    return value;
}

int64_t attr_count(const OnnxCall *c, const char *name) {
    return attr_find(c, name, ATTRIBUTE_INT) ? attr_positive(c, name) : 1;
}

float attr_float(const OnnxCall *c, const char *name, float fallback) {
    const OnnxAttribute *attribute = attr_find(c, name, ATTRIBUTE_FLOAT);
    return attribute ? attribute->f : fallback;
}

IntList attr_ints(const OnnxCall *c, const char *name) {
    const OnnxAttribute *attribute = attr_find(c, name, ATTRIBUTE_INTS);
    return attribute ? attribute->ints : (IntList){0};
}

FloatList attr_floats(const OnnxCall *c, const char *name) {
    const OnnxAttribute *attribute = attr_find(c, name, ATTRIBUTE_FLOATS);
    return attribute ? attribute->floats : (FloatList){0};
}

int attr_axis(const OnnxCall *c, int64_t fallback, int rank) {
    return call_axis(c, attr_int(c, "axis", fallback), rank);
}

DType attr_dtype(const OnnxCall *c, const char *name, DType fallback) {
    int64_t code = fallback ? attr_int(c, name, 0) : attr_needed(c, name, ATTRIBUTE_INT)->i;
    if (code == 0 && fallback)
        return fallback;
    if (dtype_is_valid(code))
        return (DType)code;
    return onnx_dtype(code, arena_format(c->im->arena, "node \"%s\" (%s): attribute \"%s\"", c->origin->name,
                                         c->origin->op_type, name));
}

int call_choose(const OnnxCall *c, const char *name, Bytes text, const char *const *choices) {
    Text known = text_create(c->im->arena);
    for (int i = 0; choices[i]; i++) {
        if (text.size == strlen(choices[i]) && strncasecmp(text.data, choices[i], text.size) == 0)
            return i;
        text_format(&known, "%s%s", i ? ", " : "", choices[i]);
    }
    call_fail(c, "attribute \"%s\" is \"%.*s\", which is not one of: %s", name,
              (int)min_i64((int64_t)text.size, MAX_SHOWN_TEXT), text.size ? (const char *)text.data : "", known.data);
}

int attr_choice(const OnnxCall *c, const char *name, const char *const *choices) {
    const OnnxAttribute *attribute = attr_find(c, name, ATTRIBUTE_STRING);
    return attribute && attribute->s.size ? call_choose(c, name, attribute->s, choices) : 0;
}
