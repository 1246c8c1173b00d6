// The network builder. A model is loaded, copied node by node, changed as its own hash says, and built.
#include "base/hash.h"
#include "harness.h"

#include <kiln/network.h>

enum { MOST_VALUES = 256, MOST_INPUTS = 32, MOST_ATTRIBUTES = 16, EDITS = 4 };

typedef struct {
    kiln_network *copy;
    kiln_value *originals[MOST_VALUES], *copies[MOST_VALUES];
    int count;
    uint64_t random;
} Values;

static void remember(Values *values, kiln_value *original, kiln_value *copy) {
    if (original && copy && values->count < MOST_VALUES) {
        values->originals[values->count] = original;
        values->copies[values->count++] = copy;
    }
}

// NULL if it has none.
static kiln_value *copy_of(Values *values, kiln_graph *graph, kiln_value *original) {
    for (int i = 0; i < values->count; i++)
        if (values->originals[i] == original)
            return values->copies[i];
    const kiln_tensor *tensor;
    kiln_value *copy = NULL;
    if (original && succeeded(kiln_value_constant(original, &tensor)) && tensor)
        succeeded(kiln_graph_add_constant(graph, tensor, values->count % 2 ? KILN_BORROW : KILN_COPY, &copy));
    remember(values, original, copy);
    return copy;
}

static void copy_graph(Values *values, kiln_graph *graph, const kiln_graph *original);

static kiln_attribute copy_attribute(Values *values, kiln_graph *graph, kiln_attribute attribute) {
    kiln_graph *body;
    if (attribute.kind == KILN_ATTRIBUTE_GRAPH && attribute.data && succeeded(kiln_graph_create(graph, &body))) {
        copy_graph(values, body, attribute.data);
        attribute.data = body;
    }
    return attribute;
}

static void copy_node(Values *values, kiln_graph *graph, kiln_node *original) {
    const kiln_node_spec *described;
    if (!succeeded(kiln_node_describe(original, &described)) || described->input_count > MOST_INPUTS ||
        described->attribute_count > MOST_ATTRIBUTES)
        return;
    kiln_value *inputs[MOST_INPUTS];
    kiln_attribute attributes[MOST_ATTRIBUTES];
    kiln_node_spec spec = *described;
    for (int i = 0; i < spec.input_count; i++)
        inputs[i] = copy_of(values, graph, spec.inputs[i]);
    for (int i = 0; i < spec.attribute_count; i++)
        attributes[i] = copy_attribute(values, graph, spec.attributes[i]);
    spec.inputs = inputs;
    spec.attributes = attributes;
    succeeded(kiln_network_supports(values->copy, &spec));
    kiln_node *copy;
    if (!succeeded(kiln_graph_add_node(graph, &spec, &copy)))
        return;
    succeeded(kiln_node_check(copy));
    for (int i = 0; i < spec.output_count; i++)
        remember(values, kiln_node_output(original, i), kiln_node_output(copy, i));
}

static void copy_graph(Values *values, kiln_graph *graph, const kiln_graph *original) {
    for (int i = 0; kiln_graph_input(original, i); i++) {
        const kiln_tensor_info *info;
        kiln_value *copy = NULL;
        if (succeeded(kiln_value_info(kiln_graph_input(original, i), &info)))
            succeeded(kiln_graph_add_input(graph, info->name, info->dtype, info->rank, info->shape, NULL, &copy));
        remember(values, kiln_graph_input(original, i), copy);
    }
    for (int i = 0; kiln_graph_node(original, i); i++)
        copy_node(values, graph, kiln_graph_node(original, i));
    kiln_value *outputs[MOST_INPUTS];
    int count = 0;
    for (; count < MOST_INPUTS && kiln_graph_output(original, count); count++)
        outputs[count] = copy_of(values, graph, kiln_graph_output(original, count));
    succeeded(kiln_graph_set_outputs(graph, count, outputs));
}

static int pick(Values *values, int count) {
    values->random = hash_bytes(values->random, &count, sizeof count);
    return (int)(values->random % (uint64_t)count);
}

static void edit(Values *values, kiln_network *network, kiln_value *const *all) {
    kiln_value *value = all[pick(values, values->count)], *other = all[pick(values, values->count)];
    const int64_t shape[] = {pick(values, 5) - 1, pick(values, 5) - 1, pick(values, 5) - 1};
    const kiln_tensor_info *info;
    switch (pick(values, 8)) {
    case 0: succeeded(kiln_value_replace(value, other)); break;
    case 1: succeeded(kiln_node_set_input(kiln_value_producer(value), pick(values, 3), other)); break;
    case 2: succeeded(kiln_value_set_name(value, kiln_value_name(other))); break;
    case 3: succeeded(kiln_value_set_type(value, pick(values, 12), pick(values, 5) - 1, shape, NULL)); break;
    case 4: succeeded(kiln_graph_set_outputs(kiln_network_graph(network), 2, (kiln_value *[]){value, other})); break;
    case 5: succeeded(kiln_node_set_name(kiln_value_producer(value), kiln_value_name(other))); break;
    case 6: succeeded(kiln_network_set_metadata(network, "key", kiln_value_name(other))); break;
    default: break;
    }
    succeeded(kiln_value_info(other, &info));
}

static void edit_and_build(Values *values, kiln_network *network, kiln_value *const *all, const kiln_options *options) {
    for (int edits = values->count ? pick(values, EDITS) : 0; edits > 0; edits--)
        edit(values, network, all);
    kiln_engine *engine = NULL;
    succeeded(kiln_network_serialize(network, discard, NULL));
    succeeded(kiln_network_build(network, options, &engine));
    kiln_network_destroy(network);
    exercise(engine);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kiln_options *options = harness_options();
    kiln_network *loaded;
    if (succeeded(kiln_network_load_from_memory(data, size, NULL, options, &loaded))) {
        Values values = {.random = hash_bytes(0, data, size)};
        if (succeeded(kiln_network_create(kiln_network_opset(loaded), options, &values.copy))) {
            copy_graph(&values, kiln_network_graph(values.copy), kiln_network_graph(loaded));
            edit_and_build(&values, values.copy, values.copies, options);
        }
        edit_and_build(&values, loaded, values.originals, options);
    }
    kiln_options_destroy(options);
    return 0;
}
