// What an ONNX name stands for: a tensor or a sequence of tensors, either of which may be optional.
//
// The IR has only tensors. A sequence is a list of nodes while its length is known. Otherwise it is packed into two:
// the elements of all its items, one item after another, and an int64 table with a row of KILN_MAX_RANK sizes for each
// item, filled up with -1.
#pragma once

#include "ir/build.h"

enum { RANK_OF_NONE = -1, RANK_MIXED = -2 };

// What is known of the shapes of a sequence's items.
typedef struct {
    Shape shape;  // its rank may be RANK_OF_NONE, for an empty sequence, or RANK_MIXED
    Axes varying; // the axes whose size in `shape` means nothing
} ItemShape;

typedef struct {
    DType dtype;
    NodeList items;      // if it is a list
    Node *data, *shapes; // if it is packed
    ItemShape item;      // if it is packed
} Sequence;

typedef struct {
    Node *tensor;             // NULL for a sequence
    const Sequence *sequence; // NULL for a tensor
    Node *present;            // a bool of rank 0 if the value is optional; an absent value holds anything of its type
} OnnxValue;

enum { MAX_VALUE_PARTS = 3 };

static inline bool value_exists(OnnxValue value) { return value.tensor || value.sequence; }
static inline OnnxValue tensor_value(Node *tensor) { return (OnnxValue){.tensor = tensor}; }
OnnxValue sequence_value(Graph *g, Sequence sequence);

Sequence sequence_pack(Graph *g, const Sequence *sequence);
Dim sequence_length(const Sequence *sequence);
// `position` must be in range.
Node *sequence_item(Graph *g, const Sequence *sequence, Dim position);
// Replaces `removed` items from `position` on with `inserted`, which may be NULL.
Sequence sequence_splice(Graph *g, const Sequence *sequence, Dim position, int removed, Node *inserted);
// Widens `item` to cover `other` too. Returns whether that changed it.
bool item_shape_cover(ItemShape *item, const ItemShape *other);

// The tensors that stand for the value at the edge of a graph: its data, a sequence's shapes, an optional's presence.
int value_parts(Graph *g, OnnxValue value, Node *parts[MAX_VALUE_PARTS]);
// A value of the same kind as `like` from such tensors. Advances `parts` past them.
OnnxValue value_from_parts(Graph *g, OnnxValue like, Node *const **parts);
