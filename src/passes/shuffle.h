// Any chain of reshapes and transposes as one object, so that chains can be joined, undone and moved.
//
// A shuffle cuts a tensor's row-major position into digits, the pieces, and puts them in another order. It does not
// depend on the shapes at its two ends: those only say where it is convenient to cut.
#pragma once

#include "ir/build.h"

typedef struct {
    Dim size;
    int place;             // among the pieces in the source's order
    int axis, source_axis; // that it is part of, once the shuffle is cut to the result's or the source's shape
} ShufflePiece;

typedef struct {
    int count;
    ShufflePiece pieces[MAX_RANK]; // in the result's order
} Shuffle;

// Whether `whole` is `part` times some expression, which is then in `quotient`.
static inline bool divides_exactly(Dim part, Dim whole, Dim *quotient) {
    *quotient = dim_div(whole, part);
    return !dim_is(part, 0) && dim_same(dim_mul(*quotient, part), whole);
}

// The node under the reshapes and transposes that end in `node`, and what they do. The pieces are as few as can be.
Node *shuffle_source(Node *node, Shuffle *shuffle);
static inline bool shuffle_moves_data(const Shuffle *shuffle) { return shuffle->count > 1; }
// Drops the pieces of size 1, and joins those that are neighbours at both ends.
void shuffle_join(Shuffle *shuffle);
// Cuts pieces until each axis of the result, or of the source, is a run of them. Changes nothing if that cannot be.
bool shuffle_cut(Shuffle *shuffle, const Shape *shape);
bool shuffle_cut_source(Shuffle *shuffle, const Shape *shape);
// After shuffle_cut, gives each axis of size 1 a piece, which follows the piece before it at both ends.
bool shuffle_add_unit_pieces(Shuffle *shuffle, const Shape *shape);
// The one piece that is all of an axis, or NULL.
ShufflePiece *shuffle_piece_of(Shuffle *shuffle, int axis);
// One axis for each piece, in the source's order.
Shape shuffle_source_shape(const Shuffle *shuffle);

// Shuffles `source`, and gives the result `shape`.
Node *build_shuffle(Graph *g, Node *source, const Shuffle *shuffle, const Shape *shape);
// What build_shuffle would turn into `x`, in the shape that shuffle_source_shape gives.
Node *build_unshuffle(Graph *g, Node *x, const Shuffle *shuffle);
// The same value, with the chain that ends in `node`, or under its broadcast, cut down to one transpose at most.
Node *build_tidy(Graph *g, Node *node);
