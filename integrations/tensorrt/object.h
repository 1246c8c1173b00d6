// Objects and their properties. A class is a table of properties, each of which is either stored or computed.
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "base/table.h"
#include "base/text.h"

#include <kiln/tensorrt.h>
#include <stdatomic.h>

typedef kiln_trt_object Object;
typedef kiln_trt_value Value;
typedef struct Property Property;

// One value of a property.
typedef struct {
    const Property *property;
    const char *key; // NULL unless it is KEYED
    int index;       // 0 unless it is INDEXED
} Slot;

enum {
    KEYED = 1,
    INDEXED = 2,
    OPTIONAL = 4, // it may be NONE, and a stored one is until it is set
    READ_ONLY = 8,
};

struct Property {
    const char *name;
    kiln_trt_kind kind;
    int flags;
    double fallback;                                // of a stored number; a getter may use it otherwise
    int choices;                                    // of an enumeration; else 0
    Value (*get)(Object *object, Slot slot);        // NULL to read what is stored
    void (*set)(Object *object, Slot, Value value); // NULL to store it
    int input;                                      // of a layer: the input that takes its place, or 0
};

typedef struct Class {
    const char *name;
    const Property *properties; // they end with one that has no name
    const struct Class *base;
    void (*on_set)(Object *object, Slot slot);
} Class;

#define PROPERTIES(...) ((const Property[]){__VA_ARGS__, {0}})
#define UNUSED __attribute__((unused))

typedef struct {
    Slot slot;
    Value value;
} Entry;

struct kiln_trt_object {
    const Class *class;
    Arena *arena;
    atomic_int references; // 0 for a part of another object
    VEC(Entry) entries;
};

// An object of `size` bytes that begins with an Object, in an arena of its own. It ends with the CATCH unless it is
// kept.
void *object_create(const Class *class, size_t size);
Object *object_keep(void *object);
// `owner` keeps the other alive.
void object_hold(Object *owner, Object *object);
// Fails unless the object is of that class, or of one that is derived from it.
void *object_as(const Object *object, const Class *class);

Slot object_slot(const Object *object, const char *property, const char *key, int index);
// What was stored, or else the property's default.
Value object_load(const Object *object, Slot slot);
void object_store(Object *object, Slot slot, Value value);
// For properties without a key or an index.
bool is_set(const void *object, const char *property);
Value value_of(void *object, const char *property);
static inline int64_t int_of(void *object, const char *property) { return value_of(object, property).integer; }
static inline const char *text_of(void *object, const char *property) { return value_of(object, property).data; }

static inline Value int_value(int64_t integer) { return (Value){KILN_TRT_INT, integer}; }
static inline Value text_value(const char *text) { return (Value){text ? KILN_TRT_TEXT : KILN_TRT_NONE, .data = text}; }
static inline Value object_value(const void *object) {
    return (Value){object ? KILN_TRT_OBJECT : KILN_TRT_NONE, .data = object};
}
static inline bool weights_are_same(Value a, Value b) {
    return a.data == b.data && a.count == b.count && a.integer == b.integer;
}
Value dims_value(int count, const int64_t *dims);
bool is_dynamic(Value shape);
// Such as "[1, 3, -1]". It lasts until the CATCH ends.
const char *dims_text(int64_t count, const int64_t *dims);

// ---- What several classes need ----

// TensorRT's DataType.
enum { TRT_FLOAT, TRT_HALF, TRT_INT8, TRT_INT32, TRT_BOOL, TRT_UINT8, TRT_FP8, TRT_BF16, TRT_INT64, TRT_TYPES = 12 };

kiln_dtype dtype_from_trt(int64_t type);
// `tensor` is for the message.
int dtype_to_trt(kiln_dtype dtype, const char *tensor);
// The bytes of `count` weights.
size_t weights_size(kiln_dtype dtype, int64_t count);
// How TensorRT describes a dense tensor of that type.
const char *format_text(kiln_dtype dtype);

Log log_of(const kiln_trt_logger *logger);
// They end with the CATCH. `threads` may be 0.
kiln_options *options_with(const Log *log, int64_t threads);
