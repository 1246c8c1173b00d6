// What was decided about precision, by ONNX name. Engine files keep the encoded form, so it must stay readable.
//
// It is a list of records: a kind byte, a name and its terminating zero, and two little-endian 32-bit words.
#pragma once

#include "base/table.h"
#include "base/text.h"
#include "passes/passes.h"

typedef enum {
    DECISION_RANGE = 'r',   // a tensor, and the float32 bits of its lowest and highest value
    DECISION_PATTERN = 'p', // the nodes that match, with * for any text, and their Precision; later ones win
    DECISION_LAYER = 'l',   // the node of just that name, and its Precision; it wins over the patterns
    DECISION_METHOD = 'm',  // how the ranges were chosen
    DECISION_BUDGET = 'b',  // of a refittable engine: no name, and the float32 bits of its "max-error"
} DecisionKind;

typedef struct {
    float low, high;
} Range;

typedef struct {
    const char *name;
    Range range;
} NamedRange;

typedef struct {
    const char *pattern;
    Precision precision;
} PrecisionRule;

typedef struct {
    VEC(NamedRange) ranges;
    VEC(PrecisionRule) rules;
    Table *layers; // Precision * by name
    const char *method;
    float budget; // 0 if there is none
} Decisions;

// The method of an engine whose ranges are made up, and which is good for timing only.
#define PLACEHOLDER_METHOD "placeholder"

// Each of these appends one record.
void decide_range(Text *encoded, const char *tensor, Range range);
void decide_precision(Text *encoded, DecisionKind kind, const char *name, Precision precision);
void decide_method(Text *encoded, const char *method);
void decide_budget(Text *encoded, float max_error);
// Appends the records that state a precision.
void decide_precisions_of(Text *encoded, Bytes earlier);
// The names point into `encoded`.
Decisions decisions_read(Arena *arena, Bytes encoded);

// Whether a precision is stated for the node of this name.
bool decisions_precision(const Decisions *decisions, const char *name, Precision *precision);
// The pattern must cover the whole name, and * in it stands for any text.
bool name_matches(const char *pattern, const char *name);
static inline bool precision_is_quantized(Precision precision) { return precision >= PRECISION_INT8; }
