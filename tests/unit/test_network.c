// Building a model node by node, and changing one that was loaded.
#include "models.h"

#include <kiln/network.h>

enum { OPSET = 21 };

static void destroy_network(void *network) { kiln_network_destroy(network); }
static void destroy_engine(void *engine) { kiln_engine_destroy(engine); }
static void destroy_options(void *options) { kiln_options_destroy(options); }

static void need(kiln_status status) {
    if (status)
        fail_with(status);
}

static kiln_network *new_network(int opset) {
    Arena *arena = arena_scratch();
    kiln_network *network;
    need(kiln_network_create(opset, NULL, &network));
    arena_defer(arena, destroy_network, network);
    return network;
}

static kiln_value *add_input(kiln_graph *graph, const char *name, kiln_dtype dtype, int rank, const int64_t *shape) {
    kiln_value *value;
    need(kiln_graph_add_input(graph, name, dtype, rank, shape, (const char *[]){"batch", NULL}, &value));
    return value;
}

static kiln_value *add_constant(kiln_graph *graph, kiln_tensor tensor) {
    kiln_value *value;
    need(kiln_graph_add_constant(graph, &tensor, KILN_BORROW, &value));
    return value;
}

static kiln_value *add_node(kiln_graph *graph, kiln_node_spec spec) {
    kiln_node *node;
    spec.output_count = 1;
    need(kiln_graph_add_node(graph, &spec, &node));
    return kiln_node_output(node, 0);
}

#define INPUTS(...) \
    .input_count = COUNT(((kiln_value *[]){__VA_ARGS__})), .inputs = (kiln_value *[]) { __VA_ARGS__ }
#define NODE(graph, ...) add_node(graph, (kiln_node_spec){__VA_ARGS__})

static void set_output(kiln_graph *graph, kiln_value *value) {
    need(kiln_value_set_name(value, "y"));
    need(kiln_graph_set_outputs(graph, 1, &value));
}

static const kiln_tensor_info *info_of(kiln_value *value) {
    const kiln_tensor_info *info;
    need(kiln_value_info(value, &info));
    return info;
}

static kiln_engine *build(kiln_network *network) {
    kiln_options *options;
    kiln_engine *engine;
    need(kiln_options_create(&options));
    arena_defer(arena_scratch(), destroy_options, options);
    need(kiln_options_set(options, "device", "cpu"));
    need(kiln_network_build(network, options, &engine));
    arena_defer(arena_scratch(), destroy_engine, engine);
    return engine;
}

// For an engine from "x", of shape [1, 2], to two floats in "y".
static bool gives(const kiln_engine *engine, float x0, float x1, float y0, float y1) {
    kiln_context *context;
    float x[] = {x0, x1}, y[2];
    CHECK_OK(kiln_context_create(engine, &context));
    CHECK_OK(kiln_context_set_shape(context, "x", 2, (int64_t[]){1, 2}));
    CHECK_OK(kiln_context_bind(context, "x", x, sizeof x, KILN_MEMORY_HOST));
    CHECK_OK(kiln_context_bind(context, "y", y, sizeof y, KILN_MEMORY_HOST));
    CHECK_OK(kiln_context_run(context));
    kiln_context_destroy(context);
    return y[0] == y0 && y[1] == y1;
}

static int append(void *text, const void *data, size_t size) {
    text_append(text, data, size);
    return 0;
}

static kiln_network *written_and_loaded(kiln_network *network) {
    Text model = text_create(arena_scratch());
    need(kiln_network_serialize(network, append, &model));
    need(kiln_network_load_from_memory(model.data, model.size, NULL, NULL, &network));
    arena_defer(model.arena, destroy_network, network);
    return network;
}

static const float WEIGHTS[] = {1, 2, 3, -4};

// y = relu(x * weights)
static kiln_network *layer(int opset, const float *weights) {
    kiln_network *network = new_network(opset);
    kiln_graph *graph = kiln_network_graph(network);
    kiln_value *x = add_input(graph, "x", KILN_FLOAT32, 2, (int64_t[]){-1, 2});
    kiln_value *w =
        add_constant(graph, (kiln_tensor){"w", KILN_FLOAT32, 2, (int64_t[]){2, 2}, weights, sizeof WEIGHTS});
    kiln_value *product = NODE(graph, "MatMul", .name = "product", INPUTS(x, w));
    set_output(graph, NODE(graph, "Relu", INPUTS(product)));
    return network;
}

static void types_are_known_as_it_grows_and_follow_a_changed_input(void) {
    kiln_graph *graph = kiln_network_graph(layer(OPSET, WEIGHTS));
    kiln_value *y = kiln_graph_output(graph, 0), *x = kiln_graph_input(graph, 0);
    const kiln_attribute axis = {"axis", KILN_ATTRIBUTE_INT, .data = &(int64_t){0}};
    kiln_value *twice = NODE(graph, "Concat", INPUTS(y, x), .attribute_count = 1, .attributes = &axis);
    const kiln_tensor_info *info = info_of(twice);
    CHECK(info->dtype == KILN_FLOAT32 && info->rank == 2 && info->shape[0] == -1 && info->shape[1] == 2);
    CHECK(!strcmp(info->sizes[0], "2*batch"));
    need(kiln_value_set_type(x, KILN_FLOAT32, 2, (int64_t[]){5, 2}, NULL));
    CHECK(info_of(twice)->shape[0] == 10);
    need(kiln_value_set_type(x, KILN_FLOAT32, 2, (int64_t[]){5, 3}, NULL));
    CHECK_FAILS(info_of(twice), KILN_BAD_MODEL, "node \"product\" (MatMul)");
}

static void an_engine_needs_neither_the_network_nor_its_weights(void) {
    float weights[COUNT(WEIGHTS)];
    memcpy(weights, WEIGHTS, sizeof weights);
    kiln_network *network = layer(OPSET, weights);
    need(kiln_network_set_metadata(network, "author", "nobody"));
    const kiln_engine *engine = build(network);
    memset(weights, 0, sizeof weights);
    CHECK(gives(engine, 1, 1, 4, 0));
    const char *value;
    size_t size;
    need(kiln_engine_metadata(engine, "author", &value, &size));
    CHECK(size == strlen("nobody") && !memcmp(value, "nobody", size));
    need(kiln_engine_metadata(engine, "other", &value, &size));
    CHECK(!value);
}

static void a_loaded_model_is_read_and_added_to_in_another_opset(void) {
    kiln_network *network = written_and_loaded(layer(11, WEIGHTS));
    kiln_graph *graph = kiln_network_graph(network);
    CHECK(gives(build(network), 1, 1, 4, 0));
    const kiln_node_spec *product;
    const kiln_tensor *weights;
    need(kiln_node_describe(kiln_graph_node(graph, 0), &product));
    need(kiln_value_constant(product->inputs[1], &weights));
    CHECK(!strcmp(product->op_type, "MatMul") && !memcmp(weights->data, (const void *)WEIGHTS, sizeof WEIGHTS));

    // Opset 11 takes the axes as an attribute. The old output keeps the name "y", and has to give way.
    kiln_value *axes = add_constant(graph, (kiln_tensor){NULL, KILN_INT64, 1, &(int64_t){1}, &(int64_t){1}, 8});
    kiln_value *sum = NODE(graph, "ReduceSum", .opset = OPSET, INPUTS(kiln_graph_output(graph, 0), axes));
    CHECK(info_of(sum)->shape[1] == 1);
    set_output(graph, NODE(graph, "Add", INPUTS(sum, kiln_graph_input(graph, 0))));
    CHECK(gives(build(written_and_loaded(network)), 1, 2, 8, 9));
    need(kiln_node_set_input(kiln_graph_node(graph, 1), 0, kiln_graph_input(graph, 0)));
    CHECK(gives(build(network), 1, 2, 4, 5));

    kiln_value *x = kiln_graph_input(graph, 0), *other = add_input(graph, "other", KILN_FLOAT32, 2, (int64_t[]){-1, 2});
    need(kiln_value_replace(x, NODE(graph, "Add", INPUTS(other, other))));
    CHECK(kiln_graph_input(graph, 0) == other && !kiln_graph_input(graph, 1));
    need(kiln_value_set_name(other, "x"));
    CHECK(gives(build(network), 1, 2, 8, 10));
}

// x is multiplied by the weights three times.
static kiln_network *loop(void) {
    static const int64_t three = 3;
    kiln_network *network = layer(OPSET, WEIGHTS);
    kiln_graph *graph = kiln_network_graph(network), *body;
    const kiln_node_spec *product;
    need(kiln_node_describe(kiln_graph_node(graph, 0), &product));
    need(kiln_graph_create(graph, &body));
    add_input(body, "i", KILN_INT64, 0, NULL);
    kiln_value *goes_on = add_input(body, "goes_on", KILN_BOOL, 0, NULL), *carried = add_input(body, "x", 0, -1, NULL);
    kiln_value *next = NODE(body, "MatMul", INPUTS(carried, product->inputs[1]));
    need(kiln_graph_set_outputs(body, 2, (kiln_value *[]){goes_on, next}));
    kiln_value *count = add_constant(graph, (kiln_tensor){NULL, KILN_INT64, 0, NULL, &three, sizeof three});
    set_output(graph, NODE(graph, "Loop", INPUTS(count, NULL, product->inputs[0]), .attribute_count = 1,
                           .attributes = &(kiln_attribute){"body", KILN_ATTRIBUTE_GRAPH, .data = body}));
    return network;
}

static void a_body_reads_the_values_around_it(void) {
    kiln_network *network = written_and_loaded(loop());
    kiln_graph *graph = kiln_network_graph(network);
    CHECK(info_of(kiln_graph_output(graph, 0))->shape[1] == 2);
    need(kiln_value_set_name(kiln_graph_output(graph, 0), "other"));
    set_output(graph, kiln_graph_output(graph, 0));
    CHECK(gives(build(network), 1, 0, -11, 38));
}

static void four_bit_constants_are_packed(void) {
    kiln_network *network = new_network(OPSET);
    kiln_graph *graph = kiln_network_graph(network);
    kiln_value *x = add_input(graph, "x", KILN_FLOAT32, 2, (int64_t[]){-1, 2});
    kiln_value *q = add_constant(graph, (kiln_tensor){NULL, KILN_INT4, 1, &(int64_t){2}, &(uint8_t){0xf3}, 1});
    kiln_value *scale = add_constant(graph, (kiln_tensor){NULL, KILN_FLOAT32, 0, NULL, &(float){2}, sizeof(float)});
    kiln_value *weights = NODE(graph, "DequantizeLinear", INPUTS(q, scale));
    set_output(graph, NODE(graph, "Add", INPUTS(x, weights)));
    CHECK(gives(build(network), 0, 0, 6, -2));
    const kiln_tensor *again;
    need(kiln_value_constant(q, &again));
    CHECK(again->size == 1 && *(const uint8_t *)again->data == 0xf3);
}

static void mistakes_are_named(void) {
    kiln_network *network = layer(OPSET, WEIGHTS);
    kiln_graph *graph = kiln_network_graph(network), *body;
    kiln_value *x = kiln_graph_input(graph, 0), *y = kiln_graph_output(graph, 0);
    const kiln_attribute typo = {"axes", KILN_ATTRIBUTE_INT, .data = &(int64_t){0}};
    CHECK_REFUSED(kiln_network_supports(network, &(kiln_node_spec){"Sofmax"}), KILN_UNSUPPORTED, "Sofmax");
    CHECK_OK(kiln_network_supports(network, &(kiln_node_spec){"BiasGelu", "com.microsoft"}));
    CHECK_FAILS(NODE(graph, "Softmax", INPUTS(x), .attribute_count = 1, .attributes = &typo), KILN_BAD_MODEL, "axes");
    CHECK_FAILS(add_constant(graph, (kiln_tensor){"short", KILN_FLOAT32, 1, &(int64_t){5}, WEIGHTS, sizeof WEIGHTS}),
                KILN_INVALID_ARGUMENT, "\"short\" has 16 bytes of data, but its type and shape need 20");
    need(kiln_graph_create(graph, &body));
    CHECK_FAILS(NODE(graph, "Relu", INPUTS(add_input(body, "inner", KILN_FLOAT32, 0, NULL))), KILN_INVALID_ARGUMENT,
                "\"inner\" belongs neither");
    CHECK(!kiln_graph_node(graph, 2));
    need(kiln_value_set_name(y, "x"));
    CHECK_FAILS(build(network), KILN_BAD_MODEL, "two of the inputs and outputs are called \"x\"");
    need(kiln_value_set_name(y, "y"));
    need(kiln_node_set_input(kiln_graph_node(graph, 0), 0, y));
    CHECK_FAILS(info_of(y), KILN_BAD_MODEL, "cycle");
    CHECK_FAILS(build(network), KILN_BAD_MODEL, "cycle");
}

static void a_long_chain_needs_no_deep_stack(void) {
    kiln_graph *graph = kiln_network_graph(layer(OPSET, WEIGHTS));
    kiln_value *last = kiln_graph_output(graph, 0);
    for (int i = 0; i < 50000; i++)
        last = NODE(graph, "Sin", INPUTS(last));
    CHECK(info_of(last)->shape[1] == 2);
}

static void a_fault_is_found_once_and_spoils_nothing_else(void) {
    kiln_graph *graph = kiln_network_graph(layer(OPSET, WEIGHTS));
    kiln_value *x = kiln_graph_input(graph, 0), *last = NODE(graph, "MatMul", .name = "lonely", INPUTS(x));
    for (int i = 0; i < 20000; i++) {
        last = NODE(graph, "Sin", INPUTS(last));
        CHECK_REFUSED(kiln_node_check(kiln_value_producer(last)), KILN_BAD_MODEL, "lonely");
    }
    CHECK(info_of(NODE(graph, "Sin", INPUTS(x)))->rank == 2);
}

static int refuse(void *user, const void *data, size_t size) { return !user && data && size; }

static void infer_and_write(void) {
    kiln_network *network = loop();
    info_of(kiln_graph_output(kiln_network_graph(network), 0));
    kiln_status status = kiln_network_serialize(network, refuse, NULL);
    CHECK(status);
    kiln_status_free(status);
}

static void any_allocation_may_fail(void) { check_any_allocation_may_fail(infer_and_write, 1); }

int main(void) {
    RUN(types_are_known_as_it_grows_and_follow_a_changed_input);
    RUN(an_engine_needs_neither_the_network_nor_its_weights);
    RUN(a_loaded_model_is_read_and_added_to_in_another_opset);
    RUN(a_body_reads_the_values_around_it);
    RUN(four_bit_constants_are_packed);
    RUN(mistakes_are_named);
    RUN(a_long_chain_needs_no_deep_stack);
    RUN(a_fault_is_found_once_and_spoils_nothing_else);
    RUN(any_allocation_may_fail);
    return 0;
}
