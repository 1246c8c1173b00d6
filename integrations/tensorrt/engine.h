// An engine as TensorRT shows it. What Kiln's engines do not keep of a build travels in the model's metadata, as notes.
#pragma once

#include "object.h"

// An input or output.
typedef struct {
    const kiln_tensor_info *info;
    bool is_input, is_on_host;
    bool is_shape_input, is_sized_by_shape_inputs;
    Value shape; // with any implicit batch; -1 where it differs within the profiles
} Port;

typedef struct {
    Object object;
    Log log;
    kiln_engine *kiln;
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
int engine_find_port(const Engine *engine, const char *name);
// The shape without any implicit batch.
Value engine_shown_shape(const Engine *engine, Value shape);
// An input's least, usual and largest shape in a profile.
void engine_profile(const Engine *engine, int profile, const char *input, Value shapes[3]);

// `tensor` may be NULL.
const char *engine_note_key(Arena *arena, const char *property, const char *tensor, int index);
// Of an integer, a list of them, or text.
const char *engine_note_text(Arena *arena, const Value *value);

// How many of the `size` bytes at `address` belong to its allocation, as far as the device can tell.
size_t buffer_room(const kiln_engine *engine, const char *tensor, const void *address, size_t size);
