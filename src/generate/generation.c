#include "generate/generation.h"

#include "base/hash.h"
#include "runtime/context.h"

#include <kiln/state.h>
#include <sys/random.h>

enum { INPUT_PADDING, INPUT_RULE, INPUT_TEMPERATURE, INPUT_TOP_P, INPUT_SEEDS, INPUT_COUNT };
enum { SLOTS = 2 };

struct Generation {
    const Stepper *stepper;
    Prompts prompts;
    int64_t max_tokens;
    Tokens stop;
    float temperature, top_p;
    int64_t sorted; // see STEP_TOP_K

    int64_t queued, read; // runs
    int64_t length;       // of the cache, after the runs that are queued
    int64_t read_length;  // and after those that have been read
    int64_t *rules;       // as the device has them; the first run changes them all
    int64_t *chosen;      // by the last run that was read
    bool *has_ended;
    int unfinished;
    void *fed; // room for one run's tokens
};

// ---- The stepper ----

static void free_inputs(void *argument) {
    const Stepper *stepper = argument;
    kiln_status_free(kiln_context_synchronize(stepper->stage.context));
    kiln_device_free(stepper->stage.engine, stepper->inputs);
}

// Evaluates `call` with the stepper's device entered.
#define ON_DEVICE(stepper, call)                           \
    do {                                                   \
        Device *device_ = (stepper)->stage.engine->device; \
        kiln_status status_;                               \
        device_->ops->enter(device_);                      \
        CATCH(status_, call);                              \
        device_->ops->leave(device_);                      \
        require_success(status_);                          \
    } while (0)

void stepper_allocate(Arena *arena, Stepper *stepper) {
    kiln_context *context = stepper->stage.context;
    stepper->stride = (size_t)round_up(stepper->limits.batch * (int64_t)sizeof(int64_t), BUFFER_ALIGNMENT);
    require_success(
        kiln_device_allocate(stepper->stage.engine, INPUT_COUNT * stepper->stride, (void **)&stepper->inputs));
    arena_defer(arena, free_inputs, stepper);
    const int words = (int)(SLOTS * stepper->stride / sizeof(uint32_t));
    ON_DEVICE(stepper,
              stepper->slots = (char *)context->device->ops->allocate_flags(context->device, context->arena, words));
}

void stepper_reset(const Stepper *stepper) {
    // What went wrong in a run that nobody will read does not count.
    kiln_status_free(kiln_context_synchronize(stepper->stage.context));
    require_success(kiln_context_reset_state(stepper->stage.context));
}

// ---- Inputs ----

static void bind_vector(const Stepper *stepper, int input, const char *name, int64_t length) {
    const kiln_tensor tensor = {name, .rank = 1, .shape = &length,
                                .data = stepper->inputs + (size_t)input * stepper->stride, .size = stepper->stride};
    stage_bind(&stepper->stage, &tensor, KILN_MEMORY_DEVICE);
}

// After the runs that are queued.
static void upload(const Stepper *stepper, int input, const void *data, size_t size) {
    const kiln_context *context = stepper->stage.context;
    ON_DEVICE(stepper, context->device->ops->copy(context->stream, stepper->inputs + (size_t)input * stepper->stride,
                                                  data, size));
}

static void set_sampling(const Generation *generation, bool samples) {
    const Stepper *stepper = generation->stepper;
    bind_vector(stepper, INPUT_TEMPERATURE, STEP_TEMPERATURE, samples);
    bind_vector(stepper, INPUT_TOP_P, STEP_TOP_P, samples);
    const kiln_tensor top_k = {STEP_TOP_K, .rank = 2, .shape = (int64_t[]){0, samples ? generation->sorted : 0}};
    stage_bind(&stepper->stage, &top_k, KILN_MEMORY_HOST);
}

static void upload_seeds(Arena *arena, const Stepper *stepper, int count, const Settings *settings) {
    uint64_t seed = settings->seed, *seeds = NEW_ARRAY(arena, uint64_t, count);
    if (!settings->has_seed && getentropy(&seed, sizeof seed) != 0)
        fail(KILN_IO_ERROR, "the system gives no random numbers; set a seed");
    for (int i = 0; i < count; i++)
        seeds[i] = hash_word(hash_word(0, seed), (uint64_t)i);
    upload(stepper, INPUT_SEEDS, seeds, (size_t)count * sizeof *seeds);
}

Generation *generation_start(Arena *arena, const Stepper *stepper, const Prompts *prompts, const Settings *settings,
                             int64_t max_tokens, Tokens stop) {
    const int count = prompts->count;
    const int64_t vocabulary = stepper->traits.vocabulary;
    const bool has_top_k = settings->top_k && settings->top_k < vocabulary, has_top_p = settings->top_p < 1;
    Generation *generation = NEW(arena, Generation);
    *generation = (Generation){stepper,
                               *prompts,
                               max_tokens,
                               stop,
                               settings->temperature,
                               has_top_p ? settings->top_p : INFINITY, // a rounded sum may reach 1 early
                               has_top_k   ? settings->top_k
                               : has_top_p ? vocabulary
                                           : 0,
                               .rules = NEW_ARRAY(arena, int64_t, count),
                               .chosen = NEW_ARRAY(arena, int64_t, count),
                               .has_ended = NEW_ARRAY(arena, bool, count),
                               .unfinished = max_tokens ? count : 0,
                               .fed = NEW_ARRAY(arena, int64_t, count * stepper->limits.chunk)};
    bind_vector(stepper, INPUT_PADDING, STEP_PADDING, count);
    bind_vector(stepper, INPUT_RULE, STEP_RULE, count);
    bind_vector(stepper, INPUT_SEEDS, STEP_SEEDS, count);
    set_sampling(generation, false);
    upload(stepper, INPUT_PADDING, generation->chosen, (size_t)count * sizeof(int64_t)); // zeros
    upload(stepper, INPUT_TEMPERATURE, &generation->temperature, sizeof(float));
    upload(stepper, INPUT_TOP_P, &generation->top_p, sizeof(float));
    upload_seeds(arena, stepper, count, settings);
    return generation;
}

// ---- Queueing a run ----

static void feed(const Generation *generation, int64_t start, int64_t end) {
    const Prompts *prompts = &generation->prompts;
    const Stepper *stepper = generation->stepper;
    const DType dtype = stepper->traits.token_type;
    int64_t count = 0;
    for (int i = 0; i < prompts->count; i++)
        for (int64_t column = start; column < end; column++) {
            const int64_t token = prompts->tokens[i * prompts->width + column];
            scalar_store(dtype, generation->fed, count++,
                         scalar_from_int(dtype, token == KILN_NO_TOKEN ? generation->chosen[i] : token));
        }
    if (start == prompts->padded_from)
        upload(stepper, INPUT_PADDING, prompts->padding, (size_t)prompts->count * sizeof(int64_t));
    require_success(kiln_context_write_state(stepper->stage.context, STEP_TOKENS, 2,
                                             (int64_t[]){prompts->count, end - start}, generation->fed,
                                             (size_t)(count * dtype_size(dtype)), KILN_MEMORY_HOST));
}

// For the run that is being queued. A choice before the end of a prompt can only be that of a language, which is never
// sampled.
static void update_rules(Generation *generation) {
    const Prompts *prompts = &generation->prompts;
    bool has_changed = false, makes_tokens = false;
    for (int i = 0; i < prompts->count; i++) {
        const int64_t beyond = generation->length - prompts->ends[i];
        const Rule rule = beyond < 0 ? RULE_LANGUAGE : beyond == 0 ? RULE_FIRST : RULE_LATER;
        has_changed |= rule != generation->rules[i];
        makes_tokens |= beyond >= 0;
        generation->rules[i] = rule;
    }
    if (has_changed && stage_input(&generation->stepper->stage, STEP_RULE))
        upload(generation->stepper, INPUT_RULE, generation->rules, (size_t)prompts->count * sizeof(int64_t));
    if (has_changed && makes_tokens && generation->temperature > 0)
        set_sampling(generation, true);
}

static int64_t *slot_of(const Stepper *stepper, int64_t run) {
    return (int64_t *)(stepper->slots + (size_t)(run % SLOTS) * stepper->stride);
}

static void enqueue(kiln_context *context) {
    context_enqueue(context);
    if (!context->device->is_host)
        context->device->ops->wait_for_previous_mark(context->stream);
}

// It returns once the run before this one has ended.
static void queue_run(Generation *generation) {
    const Stepper *stepper = generation->stepper;
    const Prompts *prompts = &generation->prompts;
    const int64_t start = generation->length;
    generation->length = prompts_run_end(prompts, start, stepper->limits.chunk);
    if (start < prompts->width)
        feed(generation, start, generation->length);
    update_rules(generation);
    kiln_context *context = stepper->stage.context;
    require_success(kiln_context_bind(context, STEP_CHOSEN, slot_of(stepper, generation->queued++), stepper->stride,
                                      KILN_MEMORY_DEVICE));
    ON_DEVICE(stepper, enqueue(context));
}

// ---- Reading a run ----

static bool is_listed(const Tokens *tokens, int64_t token) {
    for (int i = 0; i < tokens->count; i++)
        if (tokens->items[i] == token)
            return true;
    return false;
}

static void take_tokens(Generation *generation, int64_t *tokens) {
    const Prompts *prompts = &generation->prompts;
    const int64_t vocabulary = generation->stepper->traits.vocabulary;
    const int64_t *slot = slot_of(generation->stepper, generation->read++);
    for (int i = 0; i < prompts->count; i++) {
        const int64_t token = slot[i], made = generation->read_length - prompts->ends[i] + 1;
        generation->chosen[i] = min_i64(token, vocabulary - 1);
        if (generation->has_ended[i] || made < 1)
            continue;
        if (token >= vocabulary)
            fail(KILN_BAD_DATA, "the model's scores for new token %d of prompt %d hold a NaN", (int)made, i);
        tokens[i] = token;
        generation->has_ended[i] = made == generation->max_tokens || is_listed(&generation->stop, token);
        generation->unfinished -= generation->has_ended[i];
    }
}

static void check_faults(kiln_context *context) {
    if (context->earlier_failure)
        context_synchronize(context);
    context_poll(context);
}

int generation_next(Generation *generation, int64_t *tokens) {
    const Prompts *prompts = &generation->prompts;
    for (int i = 0; i < prompts->count; i++)
        tokens[i] = KILN_NO_TOKEN;
    if (!generation->unfinished)
        return 0;
    kiln_context *context = generation->stepper->stage.context;
    if (generation->queued == generation->read)
        queue_run(generation);
    generation->read_length = generation->length;
    const int64_t made = generation->length - prompts->width + 1;
    if (!context->device->is_host && made >= 1 && made < generation->max_tokens) {
        queue_run(generation);
        ON_DEVICE(generation->stepper, check_faults(context));
    } else {
        require_success(kiln_context_synchronize(context));
    }
    take_tokens(generation, tokens);
    return generation->unfinished;
}
