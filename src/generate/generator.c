// The public calls on a generator, and the building of its engines.
#include "api/api.h"
#include "generate/encoder.h"
#include "generate/generation.h"

#include <inttypes.h>

enum { USUAL_LENGTH = 4096, TYPICAL_LENGTH = 1024 };
// A prompt is read in chunks, which bounds the activations' memory.
enum { MOST_CHUNK = 1024, LEAST_CHUNK = 32, CHUNK_ROWS = 4096 };

struct kiln_generator {
    Arena *arena;
    kiln_options *options;
    ModelFolder folder;
    Bytes model; // if there is no folder
    Settings settings;
    DecoderTraits traits;

    // Each of these parts has an arena, which is NULL while it is absent.
    Arena *loaded; // until a build changes the network
    kiln_network *network;
    Decoder decoder;
    Arena *encoding;
    Encoder *encoder;
    Arena *built;
    Stepper stepper;
    Arena *running;
    Generation *generation;
};

static void drop(Arena **part) {
    arena_destroy(*part);
    *part = NULL;
}

// Hands a finished part over to the generator.
static Arena *keep(kiln_generator *generator, Arena *part) {
    arena_adopt(generator->arena, part);
    return part;
}

static const char *model_name(const kiln_generator *generator) {
    return generator->folder.decoder ? arena_format(arena_scratch(), "\"%s\"", generator->folder.decoder) : "the model";
}

// ---- Building ----

static void load_decoder(kiln_generator *generator) {
    Arena *arena = arena_scratch();
    const ModelFolder *folder = &generator->folder;
    generator->network = stage_load(arena, folder->decoder, generator->model, generator->options);
    generator->decoder = decoder_read(arena, generator->network, model_name(generator));
    if (generator->decoder.traits.has_encoder && !folder->encoder)
        fail(KILN_UNSUPPORTED,
             "%s takes the output of an encoder. Kiln looks for encoder_model.onnx beside decoder_model_merged.onnx "
             "or decoder_with_past_model.onnx",
             model_name(generator));
    if (generator->decoder.cross.count && !folder->first_step)
        fail(KILN_UNSUPPORTED, "%s needs decoder_model.onnx beside it", model_name(generator));
    generator->traits = generator->decoder.traits;
    generator->loaded = keep(generator, arena);
}

static void build(kiln_generator *generator, StepLimits limits) {
    drop(&generator->built); // first, so that the weights are not on the device twice
    if (!generator->loaded)
        load_decoder(generator);
    Arena *scratch = arena_scratch(), *arena = arena_scratch();
    arena_adopt(scratch, generator->loaded);
    generator->loaded = NULL;
    const Decoder *decoder = &generator->decoder;
    if (decoder->traits.has_encoder && !generator->encoding) {
        Arena *encoding = arena_scratch();
        generator->encoder = encoder_create(encoding, &generator->folder, decoder, generator->options);
        generator->encoding = keep(generator, encoding);
    }
    StepBuilder b = {decoder->graph, options_copy(scratch, generator->options), limits};
    if (generator->encoder)
        encoder_declare(generator->encoder, decoder, &b);
    step_wrap(&b, decoder, &generator->folder);
    generator->stepper = (Stepper){stage_build(arena, generator->network, b.options), decoder->traits, limits};
    stepper_allocate(arena, &generator->stepper);
    generator->built = keep(generator, arena);
    arena_destroy(scratch);
}

// Lowers the room to a limit, unless that is 0 for none.
static int64_t within(int64_t room, int64_t needed, int64_t limit, const char *words) {
    if (limit && needed > limit)
        fail(KILN_INVALID_ARGUMENT, "the longest prompt and its new tokens take %" PRId64 " positions, but %s %" PRId64,
             needed, words, limit);
    return limit ? min_i64(room, limit) : room;
}

// The length of the cache for a generation that needs this much.
static int64_t room_for(const kiln_generator *generator, int64_t needed) {
    const ModelFolder *folder = &generator->folder;
    const int64_t given = generator->settings.max_length;
    int64_t room = given == UNSET ? USUAL_LENGTH : given;
    while (given == UNSET && room < needed)
        room *= 2;
    room = within(room, needed, generator->traits.capacity, "the model's cache has");
    room = within(room, needed, folder->rescaling_length, "the model's LongRoPE makes its cache invalid after");
    if (given != UNSET)
        return within(room, needed, given, "the maximum length is");
    return within(room, needed, folder->most_positions ? folder->most_positions : INT32_MAX, "the model has");
}

static void ensure_engine(kiln_generator *generator, int count, int64_t room) {
    const DecoderTraits *traits = &generator->traits;
    const StepLimits *old = generator->built ? &generator->stepper.limits : &(StepLimits){0};
    if (traits->batch && count != traits->batch)
        fail(KILN_INVALID_ARGUMENT, "%s was exported for a batch of exactly %" PRId64 ", not %d", model_name(generator),
             traits->batch, count);
    if (count <= old->batch && room <= old->length)
        return;
    StepLimits limits = {max_i64(count, old->batch), max_i64(room, old->length)};
    // Whoever states a length is likely to use most of it.
    limits.typical_length = limits.length * 3 / 4;
    if (generator->settings.max_length == UNSET && limits.length <= USUAL_LENGTH)
        limits.typical_length = min_i64(limits.typical_length, TYPICAL_LENGTH);
    limits.chunk = min_i64(max_i64(CHUNK_ROWS / limits.batch, LEAST_CHUNK), min_i64(MOST_CHUNK, limits.length));
    limits.chunk = traits->takes_one_token ? 1 : limits.chunk;
    build(generator, limits);
}

// ---- Generating ----

static Prompts arrange_start(Arena *arena, const kiln_generator *generator, int count) {
    const Tokens start = setting_tokens(arena, &generator->settings.start, generator->folder.start);
    if (!start.count || start.items[0] == KILN_NO_TOKEN)
        fail(KILN_INVALID_ARGUMENT,
             "the decoder has no token to start with: give one, or a configuration with \"decoder_start_token_id\"");
    kiln_tensor *rows = NEW_ARRAY(arena, kiln_tensor, count);
    const int64_t length = start.count;
    for (int i = 0; i < count; i++)
        rows[i] = (kiln_tensor){NULL, KILN_INT64, 1, &length, start.items};
    return prompts_arrange(arena, count, rows, PADDING_NONE);
}

static void start(kiln_generator *generator, int count, const kiln_tensor *given) {
    if (generator->built)
        stepper_reset(&generator->stepper);
    drop(&generator->running);
    if (count < 1)
        fail(KILN_INVALID_ARGUMENT, "there must be at least one prompt");
    const Settings *settings = &generator->settings;
    const bool has_encoder = generator->traits.has_encoder;
    if (!has_encoder && settings->start.count != UNSET)
        fail(KILN_INVALID_ARGUMENT, "start tokens are for an encoder-decoder; this model starts with its prompt");
    // An encoder may have a vocabulary of its own, which its run checks.
    prompts_check(count, given, has_encoder ? INT32_MAX : generator->traits.vocabulary);
    Arena *arena = arena_scratch();
    const Prompts prompts = has_encoder ? arrange_start(arena, generator, count)
                                        : prompts_arrange(arena, count, given, generator->traits.padding);
    const bool fills_room = settings->max_tokens == UNSET;
    const int64_t room = room_for(generator, prompts.width + (fills_room ? 1 : settings->max_tokens));
    ensure_engine(generator, count, room);
    if (has_encoder)
        encoder_run(generator->encoder, count, given, &generator->stepper.stage);
    generator->generation = generation_start(arena, &generator->stepper, &prompts, settings,
                                             fills_room ? room - prompts.width : settings->max_tokens,
                                             setting_tokens(arena, &settings->stop, generator->folder.stop));
    generator->running = keep(generator, arena);
}

static kiln_generator *create(const char *path, Bytes model, const kiln_options *options) {
    Arena *arena = arena_scratch();
    kiln_generator *generator = NEW(arena, kiln_generator);
    generator->arena = arena;
    generator->options = options_copy(arena, options);
    generator->settings = default_settings;
    if (path)
        generator->folder = model_folder_read(arena, path);
    else
        generator->model = (Bytes){arena_copy(arena, model.data, model.size), model.size};
    load_decoder(generator);
    arena_adopt(NULL, arena);
    return generator;
}

// ---- The public calls ----

kiln_status kiln_generator_create(const char *path, const kiln_options *options, kiln_generator **generator) {
    REQUIRE_RESULT(generator);
    REQUIRE(path);
    RETURN_CAUGHT(*generator = create(path, (Bytes){0}, options));
}

kiln_status kiln_generator_create_from_memory(const void *model, size_t size, const kiln_options *options,
                                              kiln_generator **generator) {
    REQUIRE_RESULT(generator);
    REQUIRE(model);
    RETURN_CAUGHT(*generator = create(NULL, (Bytes){model, size}, options));
}

void kiln_generator_destroy(kiln_generator *generator) {
    if (!generator)
        return;
    drop(&generator->built); // a run that is still queued reads the other parts
    arena_destroy(generator->arena);
}

kiln_status kiln_generator_set(kiln_generator *generator, const char *name, const char *value) {
    REQUIRE(generator);
    REQUIRE(name);
    RETURN_CAUGHT(settings_set(&generator->settings, name, value));
}

kiln_status kiln_generator_start(kiln_generator *generator, int count, const kiln_tensor *prompts) {
    REQUIRE(generator);
    REQUIRE(prompts);
    RETURN_CAUGHT(start(generator, count, prompts));
}

kiln_status kiln_generator_next(kiln_generator *generator, int64_t *tokens, int *unfinished) {
    REQUIRE(generator);
    REQUIRE(tokens);
    REQUIRE(unfinished);
    *unfinished = 0;
    if (!generator->running)
        return status_create(KILN_INVALID_ARGUMENT, "no generation is under way; kiln_generator_start begins one");
    kiln_status status;
    CATCH(status, *unfinished = generation_next(generator->generation, tokens));
    if (status) {
        kiln_status_free(kiln_context_synchronize(generator->stepper.stage.context));
        drop(&generator->running);
    }
    return status;
}

const kiln_engine *kiln_generator_engine(const kiln_generator *generator) {
    return generator && generator->built ? generator->stepper.stage.engine : NULL;
}
