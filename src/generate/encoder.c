#include "generate/encoder.h"

#include "api/api.h"
#include "runtime/context.h"

static const char ENCODED[] = "encoder_hidden_states", ENCODER_MASK[] = "encoder_attention_mask";
static const char MASK[] = "attention_mask", MASK_OUTPUT[] = OWN("mask");

struct Encoder {
    Stage encoder, cross; // the second is empty if the decoder takes no keys and values
    const kiln_tensor_info *prompt;
};

// ---- Building ----

// It gives its mask back, so that the decoder finds that on the device.
static void build_encoder(Arena *arena, Encoder *encoder, const char *path, const kiln_options *options) {
    Arena *scratch = arena_scratch();
    kiln_network *network = stage_load(scratch, path, (Bytes){0}, options);
    kiln_graph *graph = kiln_network_graph(network);
    kiln_value *input, *prompt = NULL, *outputs[2] = {kiln_graph_output(graph, 0)};
    for (int i = 0; (input = kiln_graph_input(graph, i)); i++) {
        if (!strcmp(kiln_value_name(input), MASK) && info_of(input)->rank == 2)
            outputs[1] = add_named(graph, input, MASK_OUTPUT);
        else if (!prompt && info_of(input)->rank >= 2)
            prompt = input;
        else
            fail(KILN_UNSUPPORTED, "\"%s\" has an input that Kiln cannot supply when generating: \"%s\"", path,
                 kiln_value_name(input));
    }
    if (!prompt || !outputs[0])
        fail(KILN_UNSUPPORTED, "\"%s\" is no encoder: it lacks an input for the prompts, or an output", path);
    require_success(kiln_graph_set_outputs(graph, outputs[1] ? 2 : 1, outputs));
    encoder->encoder = stage_build(arena, network, options);
    encoder->prompt = stage_input(&encoder->encoder, kiln_value_name(prompt));
    arena_destroy(scratch);
}

// The batch comes first, and any other dynamic size is the length of the encoder's output.
static void take_shape(kiln_value *input, const kiln_tensor_info *result, int64_t batch) {
    int64_t shape[KILN_MAX_RANK];
    const char *names[KILN_MAX_RANK];
    for (int axis = 0; axis < result->rank; axis++) {
        shape[axis] = axis ? result->shape[axis] : batch == 1 ? 1 : -1;
        names[axis] = shape[axis] >= 0 ? NULL : axis ? "encoded" : "batch";
    }
    require_success(kiln_value_set_type(input, info_of(input)->dtype, result->rank, shape, names));
}

static const kiln_tensor_info *encoder_output(const Encoder *encoder, Role role) {
    const kiln_tensor_info *output = kiln_engine_output(encoder->encoder.engine, role == ROLE_ENCODER_MASK);
    if (!output)
        fail(KILN_UNSUPPORTED, "the decoder takes \"%s\", but its encoder has no \"%s\"", ENCODER_MASK, MASK);
    return output;
}

// The keys and values depend on the encoder's output alone, so zeros do for the decoder's other inputs.
static void supply_zeros(kiln_graph *graph, kiln_value *input, kiln_value *batch) {
    const kiln_tensor_info *info = info_of(input);
    int64_t shape[KILN_MAX_RANK];
    for (int axis = 0; axis < info->rank; axis++)
        shape[axis] = info->shape[axis] < 0 ? 1 : info->shape[axis];
    const int is_batched = info->rank >= 2;
    kiln_value *sizes = add_constant(graph, KILN_INT64, 1, (int64_t[]){info->rank - is_batched}, shape + is_batched);
    if (is_batched)
        sizes = OP(graph, "Concat", {batch, sizes}, {{"axis", 0}});
    require_success(
        kiln_value_replace(input, OP(graph, "Expand", {add_cast(graph, add_int(graph, 0), info->dtype), sizes})));
}

static kiln_value *cross_output(kiln_graph *graph, const char *input, const char *path) {
    kiln_value *output;
    for (int i = 0; (output = kiln_graph_output(graph, i)); i++)
        if (is_present_of(kiln_value_name(output), input))
            return output;
    fail(KILN_UNSUPPORTED, "\"%s\" has no output that gives the decoder's input \"%s\"", path, input);
}

static void build_cross(Arena *arena, Encoder *encoder, const char *path, const Caches *cross,
                        const kiln_options *given) {
    Arena *scratch = arena_scratch();
    kiln_options *options = options_copy(scratch, given);
    kiln_network *network = stage_load(scratch, path, (Bytes){0}, options);
    kiln_graph *graph = kiln_network_graph(network);
    VEC(kiln_value *) others = {0};
    kiln_value *input, *encoded = NULL;
    for (int i = 0; (input = kiln_graph_input(graph, i)); i++) {
        const Role role = role_of(kiln_value_name(input));
        if (role == ROLE_ENCODED || role == ROLE_ENCODER_MASK)
            take_shape(input, encoder_output(encoder, role), 0);
        else
            VEC_PUSH(scratch, &others, input);
        encoded = role == ROLE_ENCODED ? input : encoded;
    }
    if (!encoded)
        fail(KILN_UNSUPPORTED, "\"%s\" has no input \"%s\"", path, ENCODED);
    for (int i = 0; i < others.count; i++)
        supply_zeros(graph, others.items[i], add_size(graph, encoded, 0));

    // Each step reads them all, so they are kept as narrow as it computes.
    const Precision precision = options->source->precision;
    kiln_value **outputs = NEW_ARRAY(scratch, kiln_value *, cross->count);
    for (int i = 0; i < cross->count; i++) {
        const char *name = kiln_value_name(cross->items[i].past);
        outputs[i] = cross_output(graph, name, path);
        if (cross->items[i].dtype == KILN_FLOAT32 && (precision == PRECISION_FP16 || precision == PRECISION_BF16))
            require_success(kiln_options_set_type(options, kiln_value_name(outputs[i]),
                                                  precision == PRECISION_FP16 ? KILN_FLOAT16 : KILN_BFLOAT16));
    }
    require_success(kiln_graph_set_outputs(graph, cross->count, outputs));
    encoder->cross = stage_build(arena, network, options);
    arena_destroy(scratch);
}

Encoder *encoder_create(Arena *arena, const ModelFolder *folder, const Decoder *decoder, const kiln_options *options) {
    Encoder *encoder = NEW(arena, Encoder);
    build_encoder(arena, encoder, folder->encoder, options);
    if (decoder->cross.count)
        build_cross(arena, encoder, folder->first_step, &decoder->cross, options);
    return encoder;
}

void encoder_declare(const Encoder *encoder, const Decoder *decoder, StepBuilder *b) {
    for (Role role = ROLE_ENCODED; role <= ROLE_ENCODER_MASK; role++)
        if (decoder->inputs[role])
            take_shape(decoder->inputs[role], encoder_output(encoder, role), b->limits.batch);
    for (int i = 0; i < decoder->cross.count; i++) {
        const Cache *cache = &decoder->cross.items[i];
        const kiln_tensor_info *result = kiln_engine_output(encoder->cross.engine, i);
        take_shape(cache->past, result, b->limits.batch);
        if (result->dtype != cache->dtype)
            require_success(kiln_options_set_type(b->options, kiln_value_name(cache->past), result->dtype));
    }
}

// ---- Running ----

static kiln_tensor zeros(Arena *arena, const kiln_tensor_info *input, const int64_t *shape) {
    Dim size = dim_of(dtype_size(input->dtype));
    for (int axis = 0; axis < input->rank; axis++)
        size = dim_times(size, shape[axis]);
    void *data = arena_alloc(arena, (size_t)size.constant, 1);
    return (kiln_tensor){input->name, input->dtype, input->rank, shape, data, (size_t)size.constant};
}

// The shape of the prompts together. With a mask, the shorter ones are padded at the end of their first axis.
static const int64_t *batch_shape(Arena *arena, const Encoder *encoder, int count, const kiln_tensor *prompts) {
    const kiln_tensor_info *input = encoder->prompt;
    const bool has_mask = stage_input(&encoder->encoder, MASK);
    int64_t *shape = NEW_ARRAY(arena, int64_t, input->rank);
    shape[0] = count;
    for (int i = 0; i < count; i++) {
        if (prompts[i].rank != input->rank - 1 || dtype_is_float(prompts[i].dtype) != dtype_is_float(input->dtype))
            fail(KILN_INVALID_ARGUMENT,
                 "prompt %d is %s of rank %d, but the encoder's \"%s\" takes %s of rank %d for each", i,
                 dtype_name(prompts[i].dtype), prompts[i].rank, input->name, dtype_name(input->dtype), input->rank - 1);
        for (int axis = 1; axis < input->rank; axis++) {
            if (i && prompts[i].shape[axis - 1] != shape[axis] && !(has_mask && axis == 1))
                fail(KILN_INVALID_ARGUMENT, "prompts 0 and %d differ in shape, and the encoder has no mask for that",
                     i);
            shape[axis] = max_i64(shape[axis], prompts[i].shape[axis - 1]);
        }
    }
    return shape;
}

static void run_encoder(const Encoder *encoder, int count, const kiln_tensor *prompts) {
    Arena *scratch = arena_scratch();
    const int64_t *shape = batch_shape(scratch, encoder, count, prompts);
    const kiln_tensor batch = zeros(scratch, encoder->prompt, shape);
    for (int i = 0; i < count; i++)
        for (size_t at = 0; at < prompts[i].size / kiln_dtype_size(prompts[i].dtype); at++) {
            const double value =
                scalar_to_double(prompts[i].dtype, scalar_load(prompts[i].dtype, prompts[i].data, (int64_t)at));
            scalar_store(batch.dtype, (char *)batch.data + batch.size / (size_t)count * (size_t)i, (int64_t)at,
                         scalar_from_double(batch.dtype, value));
        }
    stage_bind(&encoder->encoder, &batch, KILN_MEMORY_HOST);
    const kiln_tensor_info *mask_input = stage_input(&encoder->encoder, MASK);
    if (mask_input) {
        const kiln_tensor mask = zeros(scratch, mask_input, shape);
        for (int i = 0; i < count; i++)
            for (int64_t at = 0; at < prompts[i].shape[0]; at++)
                scalar_store(mask.dtype, (void *)mask.data, i * shape[1] + at, scalar_from_int(mask.dtype, 1));
        stage_bind(&encoder->encoder, &mask, KILN_MEMORY_HOST);
    }
    require_success(kiln_context_run(encoder->encoder.context));
    arena_destroy(scratch);
}

// An output stays where its context has left it.
static void pass_on(const Stage *from, int output, const Stage *to, const char *input) {
    const kiln_tensor_info *info = kiln_engine_output(from->engine, output);
    if (!info)
        return;
    const Binding *binding = &from->context->bindings[engine_find(from->engine, info->name, OUTPUT_TENSOR)];
    stage_bind(to, &(kiln_tensor){input, info->dtype, info->rank, binding->shape, binding->result, binding->size},
               KILN_MEMORY_DEVICE);
}

static void pass_encoded(const Encoder *encoder, const Stage *to) {
    pass_on(&encoder->encoder, 0, to, ENCODED);
    pass_on(&encoder->encoder, 1, to, ENCODER_MASK);
}

void encoder_run(Encoder *encoder, int count, const kiln_tensor *prompts, const Stage *step) {
    run_encoder(encoder, count, prompts);
    pass_encoded(encoder, step);
    const Stage *cross = &encoder->cross;
    if (!cross->engine)
        return;
    pass_encoded(encoder, cross);
    require_success(kiln_context_run(cross->context));
    const kiln_tensor_info *input;
    for (int i = 0; (input = kiln_engine_input(step->engine, i)); i++)
        for (int output = 0; output < kiln_engine_output_count(cross->engine); output++)
            if (is_present_of(kiln_engine_output(cross->engine, output)->name, input->name))
                pass_on(cross, output, step, input->name);
}
