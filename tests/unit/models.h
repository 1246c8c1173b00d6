// Writes small ONNX models, for tests of the C interface.
#pragma once

#include "base/text.h"
#include "check.h"

enum { DYNAMIC = -1 };

static inline void put_varint(Text *out, uint64_t value) {
    do {
        uint8_t byte = (value & 0x7f) | (value > 0x7f ? 0x80 : 0);
        text_append(out, &byte, 1);
        value >>= 7;
    } while (value);
}

static inline void put_integer(Text *out, int field, int64_t value) {
    put_varint(out, (uint64_t)field << 3);
    put_varint(out, (uint64_t)value);
}

static inline void put_bytes(Text *out, int field, const void *data, size_t size) {
    put_varint(out, (uint64_t)field << 3 | 2);
    put_varint(out, size);
    text_append(out, data, size);
}

static inline void put_string(Text *out, int field, const char *string) {
    put_bytes(out, field, string, strlen(string));
}

static inline void put_message(Text *out, int field, Text message) {
    put_bytes(out, field, message.data, message.size);
}

// Names with spaces between them.
static inline void put_names(Text *out, int field, const char *names) {
    for (size_t length; (length = strcspn(names, " ")) > 0; names += length + (names[length] == ' '))
        put_bytes(out, field, names, length);
}

// The field numbers are those of onnx.proto. The node is named after its outputs.
static inline void graph_node(Text *graph, const char *op_type, const char *inputs, const char *outputs) {
    Text node = text_create(graph->arena);
    put_names(&node, 1, inputs);
    put_names(&node, 2, outputs);
    put_string(&node, 3, outputs);
    put_string(&node, 4, op_type);
    put_message(graph, 1, node);
}

// A float32 matrix.
static inline void graph_input(Text *graph, const char *name, int64_t rows, int64_t columns) {
    Text shape = text_create(graph->arena);
    const int64_t sizes[] = {rows, columns};
    for (int axis = 0; axis < COUNT(sizes); axis++) {
        Text dim = text_create(graph->arena);
        if (sizes[axis] == DYNAMIC)
            put_string(&dim, 2, "batch");
        else
            put_integer(&dim, 1, sizes[axis]);
        put_message(&shape, 1, dim);
    }
    Text tensor = text_create(graph->arena);
    put_integer(&tensor, 1, KILN_FLOAT32);
    put_message(&tensor, 2, shape);
    Text type = text_create(graph->arena);
    put_message(&type, 1, tensor);
    Text info = text_create(graph->arena);
    put_string(&info, 1, name);
    put_message(&info, 2, type);
    put_message(graph, 11, info);
}

static inline void graph_output(Text *graph, const char *name) {
    Text info = text_create(graph->arena);
    put_string(&info, 1, name);
    put_message(graph, 12, info);
}

// Values from -0.5 to 0.5.
static inline float *test_values(Arena *arena, int64_t count, int64_t seed) {
    float *values = NEW_ARRAY(arena, float, count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)((i * i + 31 * seed + 7 * i) % 101) / 100 - 0.5F;
    return values;
}

static inline void graph_weights(Text *graph, const char *name, int64_t rows, int64_t columns) {
    Text tensor = text_create(graph->arena);
    put_integer(&tensor, 1, rows);
    put_integer(&tensor, 1, columns);
    put_integer(&tensor, 2, KILN_FLOAT32);
    put_string(&tensor, 8, name);
    put_bytes(&tensor, 9, test_values(graph->arena, rows * columns, rows), (size_t)(rows * columns) * sizeof(float));
    put_message(graph, 5, tensor);
}

static inline Bytes model_of(Text graph) {
    Text opset = text_create(graph.arena);
    put_integer(&opset, 2, 17);
    Text model = text_create(graph.arena);
    put_integer(&model, 1, 8);
    put_message(&model, 7, graph);
    put_message(&model, 8, opset);
    return (Bytes){model.data, model.size};
}

enum { FEATURES = 16, HIDDEN = 32, CLASSES = 8 };

// x [batch, FEATURES] -> y [batch, CLASSES]
static inline Text perceptron_graph(Arena *arena, int64_t batch) {
    Text graph = text_create(arena);
    graph_input(&graph, "x", batch, FEATURES);
    graph_weights(&graph, "w", FEATURES, HIDDEN);
    graph_weights(&graph, "v", HIDDEN, CLASSES);
    graph_node(&graph, "MatMul", "x w", "hidden");
    graph_node(&graph, "Relu", "hidden", "active");
    graph_node(&graph, "MatMul", "active v", "scores");
    graph_node(&graph, "Softmax", "scores", "y");
    graph_output(&graph, "y");
    return graph;
}

// ---- The public interface ----

static inline void check_ok(kiln_status status, const char *file, int line) {
    check(!status, kiln_status_message(status), file, line);
}

static inline void check_refused(kiln_status status, kiln_code code, const char *words, const char *file, int line) {
    check(kiln_status_code(status) == code && strstr(kiln_status_message(status), words), kiln_status_message(status),
          file, line);
    kiln_status_free(status);
}

#define CHECK_OK(call) check_ok(call, __FILE__, __LINE__)
#define CHECK_REFUSED(call, code, words) check_refused(call, code, words, __FILE__, __LINE__)

static inline kiln_engine *build_on(const char *device, Bytes model) {
    kiln_options *options;
    kiln_engine *engine;
    CHECK_OK(kiln_options_create(&options));
    CHECK_OK(kiln_options_set(options, "device", device));
    CHECK_OK(kiln_engine_build_from_memory(model.data, model.size, options, &engine));
    kiln_options_destroy(options);
    return engine;
}

// Runs the perceptron on host buffers.
static inline kiln_status run_perceptron(kiln_context *context, int64_t batch, const float *x, float *y) {
    kiln_status status = kiln_context_set_shape(context, "x", 2, (const int64_t[]){batch, FEATURES});
    if (!status)
        status = kiln_context_bind(context, "x", (void *)x, (size_t)batch * FEATURES * sizeof *x, KILN_MEMORY_HOST);
    if (!status)
        status = kiln_context_bind(context, "y", y, (size_t)batch * CLASSES * sizeof *y, KILN_MEMORY_HOST);
    return status ? status : kiln_context_run(context);
}
