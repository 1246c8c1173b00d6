#include "passes/shuffle.h"

// Tidy chains have three nodes at most, so this is ample, and keeps the work on untidy ones bounded.
enum { MAX_CHAIN = 12 };

static Shuffle inverse(const Shuffle *shuffle) {
    Shuffle result = {.count = shuffle->count};
    for (int i = 0; i < shuffle->count; i++) {
        const ShufflePiece *piece = &shuffle->pieces[i];
        result.pieces[piece->place] = (ShufflePiece){piece->size, i, piece->source_axis, piece->axis};
    }
    return result;
}

static void remove_piece(Shuffle *shuffle, int index) {
    int place = shuffle->pieces[index].place;
    shuffle->count--;
    for (int i = 0; i < shuffle->count; i++) {
        shuffle->pieces[i] = shuffle->pieces[i + (i >= index)];
        shuffle->pieces[i].place -= shuffle->pieces[i].place > place;
    }
}

static bool insert_piece(Shuffle *shuffle, int index, ShufflePiece piece) {
    if (shuffle->count == MAX_RANK)
        return false;
    for (int i = shuffle->count++; i-- > 0;) {
        shuffle->pieces[i].place += shuffle->pieces[i].place >= piece.place;
        shuffle->pieces[i + (i >= index)] = shuffle->pieces[i];
    }
    shuffle->pieces[index] = piece;
    return true;
}

void shuffle_join(Shuffle *shuffle) {
    ShufflePiece *pieces = shuffle->pieces;
    for (int i = shuffle->count; i-- > 0;)
        if (dim_is(pieces[i].size, 1))
            remove_piece(shuffle, i);
    for (int i = shuffle->count; i-- > 1;)
        if (pieces[i].place == pieces[i - 1].place + 1) {
            pieces[i - 1].size = dim_mul(pieces[i - 1].size, pieces[i].size);
            remove_piece(shuffle, i);
        }
}

bool shuffle_cut(Shuffle *shuffle, const Shape *shape) {
    Shuffle cut = *shuffle;
    int next = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        for (Dim left = shape->dims[axis], rest; !dim_is(left, 1); next++) {
            if (next == cut.count)
                return false;
            ShufflePiece *piece = &cut.pieces[next];
            piece->axis = axis;
            if (divides_exactly(piece->size, left, &rest)) {
                left = rest;
                continue;
            }
            if (!divides_exactly(left, piece->size, &rest) ||
                !insert_piece(&cut, next + 1, (ShufflePiece){rest, piece->place + 1, axis, piece->source_axis}))
                return false;
            piece->size = left;
            left = dim_of(1);
        }
    if (next < cut.count)
        return false;
    *shuffle = cut;
    return true;
}

bool shuffle_cut_source(Shuffle *shuffle, const Shape *shape) {
    Shuffle backwards = inverse(shuffle);
    if (!shuffle_cut(&backwards, shape))
        return false;
    *shuffle = inverse(&backwards);
    return true;
}

bool shuffle_add_unit_pieces(Shuffle *shuffle, const Shape *shape) {
    for (int axis = 0, next = 0; axis < shape->rank; axis++) {
        ShufflePiece unit = {.size = dim_of(1), .place = next ? shuffle->pieces[next - 1].place + 1 : 0, .axis = axis};
        if (dim_is(shape->dims[axis], 1) && !insert_piece(shuffle, next, unit))
            return false;
        while (next < shuffle->count && shuffle->pieces[next].axis == axis)
            next++;
    }
    return true;
}

ShufflePiece *shuffle_piece_of(Shuffle *shuffle, int axis) {
    ShufflePiece *found = NULL;
    for (ShufflePiece *piece = shuffle->pieces; piece < shuffle->pieces + shuffle->count; piece++)
        if (piece->axis == axis) {
            if (found)
                return NULL;
            found = piece;
        }
    return found;
}

Shape shuffle_source_shape(const Shuffle *shuffle) {
    Shape shape = {.rank = shuffle->count};
    for (int i = 0; i < shuffle->count; i++)
        shape.dims[shuffle->pieces[i].place] = shuffle->pieces[i].size;
    return shape;
}

static Shuffle identity(const Node *node) {
    Shuffle shuffle = {1, {{.size = shape_elements(&node->shape)}}};
    shuffle_join(&shuffle);
    return shuffle;
}

static bool follow_transpose(Shuffle *shuffle, const Node *transpose) {
    Shuffle before = *shuffle;
    if (!shuffle_cut(&before, &transpose->in[0]->shape))
        return false;
    shuffle->count = 0;
    for (int axis = 0; axis < transpose->shape.rank; axis++)
        for (int i = 0; i < before.count; i++)
            if (before.pieces[i].axis == transpose->attrs.permutation[axis])
                shuffle->pieces[shuffle->count++] = before.pieces[i];
    shuffle_join(shuffle);
    return true;
}

static Node *find_source(Node *node, Shuffle *shuffle, int depth) {
    // A reshape that stays on top of a broadcast repeats elements, as an upsampling does, and counts as a source.
    if (depth && node->op == OP_RESHAPE && node->in[0]->op != OP_BROADCAST &&
        dim_same(shape_elements(&node->shape), shape_elements(&node->in[0]->shape)))
        return find_source(node->in[0], shuffle, depth - 1);
    if (depth && node->op == OP_TRANSPOSE) {
        Node *source = find_source(node->in[0], shuffle, depth - 1);
        if (follow_transpose(shuffle, node))
            return source;
        *shuffle = identity(node);
        if (follow_transpose(shuffle, node))
            return node->in[0];
    }
    *shuffle = identity(node);
    return node;
}

Node *shuffle_source(Node *node, Shuffle *shuffle) { return find_source(node, shuffle, MAX_CHAIN); }

static Node *build_as_cut(Graph *g, Node *source, const Shuffle *shuffle) {
    int permutation[MAX_RANK] = {0};
    for (int i = 0; i < shuffle->count; i++)
        permutation[i] = shuffle->pieces[i].place;
    Shape pieces = shuffle_source_shape(shuffle);
    return build_transpose(g, build_reshape(g, source, &pieces), permutation);
}

Node *build_shuffle(Graph *g, Node *source, const Shuffle *shuffle, const Shape *shape) {
    Shuffle cut = *shuffle;
    shuffle_join(&cut);
    if (!shuffle_moves_data(&cut))
        return build_reshape(g, source, shape);
    // Cutting at both ends' axes leaves reshapes that only split or only join, whose index arithmetic is simplest.
    shuffle_cut(&cut, shape);
    shuffle_cut_source(&cut, &source->shape);
    return build_reshape(g, build_as_cut(g, source, &cut), shape);
}

Node *build_unshuffle(Graph *g, Node *x, const Shuffle *shuffle) {
    Shuffle backwards = inverse(shuffle);
    return build_tidy(g, build_as_cut(g, x, &backwards));
}

Node *build_tidy(Graph *g, Node *node) {
    if (node->op == OP_BROADCAST)
        return build_broadcast(g, build_tidy(g, node->in[0]), &node->shape);
    Shuffle shuffle;
    Node *source = shuffle_source(node, &shuffle);
    return source == node || source == node->in[0] ? node : build_shuffle(g, source, &shuffle, &node->shape);
}
