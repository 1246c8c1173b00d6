/* A plugin with one operator, example.Distances: from points a [N, D] and b [M, D], the distance of each pair [N, M].
 * With the attribute squared = 1 it takes no root.
 *
 *     cc -shared -fPIC $(pkg-config --cflags kiln) distances.c -lm -o distances.so
 *     nvcc -shared -Xcompiler -fPIC $(pkg-config --cflags kiln) -DWITH_CUDA distances.c distances.cu -o distances.so
 *     kiln run model.onnx --plugins ./distances.so --device cpu
 */
#include "distances.h"

#include <math.h>
#include <string.h>

static const char *configure(kiln_plugin_node *node) {
    if (node->input_count != 2 || node->output_count != 1)
        return "it takes two inputs and gives one output";
    const kiln_plugin_type *a = &node->inputs[0];
    const kiln_plugin_type *b = &node->inputs[1];
    if (a->dtype != KILN_FLOAT32 || b->dtype != KILN_FLOAT32 || a->rank != 2 || b->rank != 2)
        return "the inputs must be float32 matrices";
    node->require_equal(node, a->shape[1], b->shape[1], "the points must have equally many coordinates");
    node->outputs[0] = (kiln_plugin_type){KILN_FLOAT32, 2, {a->shape[0], b->shape[0]}};

    /* The squared length of each point goes in the workspace. */
    kiln_plugin_size points = node->compute(node, KILN_PLUGIN_ADD, a->shape[0], b->shape[0]);
    node->workspace = node->compute(node, KILN_PLUGIN_MULTIPLY, points, (kiln_plugin_size){sizeof(float), NULL});
    return NULL;
}

int distances_are_squared(const kiln_plugin_call *call) {
    for (int i = 0; i < call->attribute_count; i++) {
        const kiln_plugin_attribute *attribute = &call->attributes[i];
        if (strcmp(attribute->name, "squared") == 0 && attribute->integers && attribute->count == 1)
            return attribute->integers[0] != 0;
    }
    return 0;
}

static float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static const char *run_cpu(const kiln_plugin_call *call) {
    const float *a = call->inputs[0].data;
    const float *b = call->inputs[1].data;
    float *distances = call->outputs[0].data;
    int64_t rows = call->outputs[0].shape[0];
    int64_t columns = call->outputs[0].shape[1];
    int64_t depth = call->inputs[0].shape[1];
    int squared = distances_are_squared(call);

    float *lengths = call->workspace;
    for (int64_t i = 0; i < rows + columns; i++) {
        const float *point = i < rows ? a + i * depth : b + (i - rows) * depth;
        lengths[i] = dot(point, point, depth);
    }
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            float product = dot(a + row * depth, b + column * depth, depth);
            float square = fmaxf(lengths[row] + lengths[rows + column] - 2 * product, 0);
            distances[row * columns + column] = squared ? square : sqrtf(square);
        }
    }
    return NULL;
}

const kiln_plugin *kiln_plugin_entry(void) {
    static const kiln_plugin_operator distances = {
        .domain = "example",
        .name = "Distances",
        .configure = configure,
        .run_cpu = run_cpu,
#ifdef WITH_CUDA
        .enqueue_cuda = distances_enqueue_cuda,
#endif
    };
    static const kiln_plugin_operator *const operators[] = {&distances};
    static const kiln_plugin plugin = {KILN_PLUGIN_VERSION, 1, operators};
    return &plugin;
}
