// An engine as TensorRT shows it. What Kiln's engines do not keep of a build travels in the model's metadata, as notes.
#pragma once

#include "object.h"

#include <pthread.h>

// An input or output.
typedef struct {
    const kiln_tensor_info *info;
    bool is_input, is_on_host;
    bool is_shape_input, is_sized_by_shape_inputs;
    Value shape; // with any implicit batch; -1 where it differs within the profiles
} Port;

// One of Kiln's engines. TensorRT refits an engine in place, so it has one of these after another.
typedef struct {
    Object object;
    kiln_engine *kiln;
} Version;

typedef struct {
    Object object;
    Log log;
    pthread_mutex_t lock; // for taking hold of `version`
    _Atomic(Version *) version;
    int gpu; // -1 for the CPU
    bool is_refittable;
    atomic_int n_captured; // contexts whose run has been captured into a graph of the program's
    int n_ports, n_inputs, n_profiles;
    Port *ports;
    Table *ports_by_name;
    const char **binding_names; // the ports' for each profile in turn
    int64_t max_batch;          // 0 unless the batch is implicit
    atomic_bool has_shown_types;
} Engine;

extern const Class engine_class;

// A place for an engine, which is destroyed with the CATCH unless the place is cleared.
kiln_engine **engine_place(void);
// Takes the engine from its place.
Object *engine_wrap(kiln_engine **place, const Log *log);
// The same.
Version *version_create(kiln_engine **place);
// Its present version, which `holder` keeps alive.
Version *engine_hold(const Engine *engine, Arena *holder);
// The same, until the CATCH ends.
static inline kiln_engine *engine_now(const Engine *engine) { return engine_hold(engine, arena_scratch())->kiln; }
// Takes over the caller's reference.
void engine_replace(Engine *engine, Version *version);
int engine_find_port(const Engine *engine, const char *name);
// The shape without any implicit batch.
Value engine_shown_shape(const Engine *engine, Value shape);
// An input's least, usual and largest shape in a profile.
void engine_profile(const Engine *engine, int profile, const char *input, Value shapes[3]);

// `tensor` may be NULL.
const char *engine_note_key(Arena *arena, const char *property, const char *tensor, int index);
// Empty if there is none. It lasts until the CATCH ends.
const char *engine_read_note(const Engine *engine, const char *property, const char *tensor, int index);
// Of an integer, a list of them, or text.
const char *engine_note_text(Arena *arena, const Value *value);

// How many of the `size` bytes at `address` belong to its allocation, as far as the device can tell.
size_t buffer_room(const kiln_engine *engine, const char *tensor, const void *address, size_t size);
