#include "onnx/standard.h"

#include "onnx/operators.h"

Node *call_standard(const OnnxCall *c, const StandardCall *standard) {
    Arena *arena = c->im->arena;
    OnnxNode node = {.name = c->node->name, .op_type = standard->op_type, .domain = ""};
    for (int i = 0; i < MOST_STANDARD_ATTRIBUTES; i++)
        if (standard->attributes[i].name)
            VEC_PUSH(arena, &node.attributes, standard->attributes[i]);
    for (int i = 0; standard->inherits && i < c->node->attributes.count; i++)
        VEC_PUSH(arena, &node.attributes, c->node->attributes.items[i]);
    for (int i = 0; i < MOST_STANDARD_OUTPUTS; i++)
        VEC_PUSH(arena, &node.outputs, i == 0 || (standard->gives_outputs && call_wants(c, i)) ? "wanted" : "");

    OnnxValue in[MOST_STANDARD_INPUTS], out[MOST_STANDARD_OUTPUTS] = {0};
    OnnxCall inner = *c;
    inner.node = &node;
    inner.opset = standard->opset ? standard->opset : ONNX_NEWEST_OPSET;
    inner.rule = onnx_find_rule(c->im, &node, inner.opset);
    inner.in = in;
    inner.out = out;
    inner.n_in = 0;
    inner.n_out = MOST_STANDARD_OUTPUTS;
    for (int i = 0; i < MOST_STANDARD_INPUTS; i++) {
        in[i] = tensor_value(standard->in[i]);
        inner.n_in = standard->in[i] ? i + 1 : inner.n_in;
    }
    call_give(&inner, 0, inner.rule->lower(&inner));
    for (int i = 0; i < MOST_STANDARD_OUTPUTS; i++) {
        if (standard->outputs)
            standard->outputs[i] = out[i].tensor;
        else if (standard->gives_outputs && i > 0)
            call_give(c, i, out[i].tensor);
    }
    return out[0].tensor;
}

void refuse_input(const OnnxCall *c, int index, const char *name) {
    if (call_optional(c, index))
        graph_fail(c->g, KILN_UNSUPPORTED, "the input \"%s\" is not supported", name);
}

void refuse_unless(const OnnxCall *c, const char *attribute, int64_t usual) {
    if (attr_int(c, attribute, usual) != usual)
        graph_fail(c->g, KILN_UNSUPPORTED, "attribute \"%s\" is %lld, but only %lld is supported", attribute,
                   (long long)attr_int(c, attribute, usual), (long long)usual);
}

Node *add_optional(const OnnxCall *c, Node *y, int index) {
    Node *bias = call_optional(c, index);
    return bias ? build_add(c->g, y, build_broadcast(c->g, build_cast(c->g, bias, y->dtype), &y->shape)) : y;
}
