#include "onnx/value.h"

#include "onnx/emit.h"

OnnxValue sequence_value(Graph *g, Sequence sequence) {
    return (OnnxValue){.sequence = arena_copy(g->model->arena, &sequence, sizeof sequence)};
}

bool item_shape_cover(ItemShape *item, const ItemShape *other) {
    if (other->shape.rank == RANK_OF_NONE || item->shape.rank == RANK_MIXED)
        return false;
    if (item->shape.rank == RANK_OF_NONE) {
        *item = *other;
        return true;
    }
    if (item->shape.rank != other->shape.rank) {
        item->shape.rank = RANK_MIXED;
        return true;
    }
    Axes before = item->varying;
    item->varying |= other->varying;
    for (int axis = 0; axis < item->shape.rank; axis++)
        if (!dim_same(item->shape.dims[axis], other->shape.dims[axis]))
            item->varying |= axis_bit(axis);
    return item->varying != before;
}

static Node *shape_row(Graph *g, const Shape *shape) {
    Dim row[KILN_MAX_RANK];
    for (int axis = 0; axis < KILN_MAX_RANK; axis++)
        row[axis] = axis < shape->rank ? shape->dims[axis] : dim_of(-1);
    return build_dims(g, KILN_INT64, &SHAPE(dim_of(1), dim_of(KILN_MAX_RANK)), row);
}

Sequence sequence_pack(Graph *g, const Sequence *sequence) {
    if (sequence->data)
        return *sequence;
    Sequence packed = {.dtype = sequence->dtype, .item.shape.rank = RANK_OF_NONE};
    int count = sequence->items.count;
    if (count == 0) {
        packed.data = emit_filled(g, sequence->dtype, &SHAPE(dim_of(0)), 0);
        packed.shapes = emit_filled(g, KILN_INT64, &SHAPE(dim_of(0), dim_of(KILN_MAX_RANK)), 0);
        return packed;
    }
    Node **data = NEW_ARRAY(g->model->arena, Node *, count), **rows = NEW_ARRAY(g->model->arena, Node *, count);
    for (int i = 0; i < count; i++) {
        Node *item = sequence->items.items[i];
        data[i] = build_flatten(g, item);
        rows[i] = shape_row(g, &item->shape);
        item_shape_cover(&packed.item, &(ItemShape){item->shape});
    }
    packed.data = build_concat(g, data, count, 0);
    packed.shapes = build_concat(g, rows, count, 0);
    return packed;
}

Dim sequence_length(const Sequence *sequence) {
    return sequence->data ? sequence->shapes->shape.dims[0] : dim_of(sequence->items.count);
}

// Where an item starts in the data of a packed sequence.
static Dim item_offset(Graph *g, const Sequence *packed, Dim position) {
    if (dim_is(position, 0))
        return position;
    if (dim_same(position, sequence_length(packed)))
        return packed->data->shape.dims[0];
    if (packed->item.shape.rank >= 0 && !packed->item.varying)
        return dim_mul(position, shape_elements(&packed->item.shape));
    Node *rows = build_unary(g, MAP_ABS, build_slice_axis(g, packed->shapes, 0, dim_of(0), position));
    Node *sizes = build_reduce(g, rows, COMBINE_PRODUCT, axis_bit(1));
    return build_values(g, build_reduce(g, sizes, COMBINE_SUM, axis_bit(0)), 0)[0];
}

// The shapes come from the caller when the sequence is an input, so they may claim more than the data holds.
static Node *slice_data(Graph *g, const Sequence *packed, Dim start, Dim end) {
    Dim size = packed->data->shape.dims[0];
    graph_require(g, dim_mul(dim_less_equal(start, end), dim_less_equal(end, size)),
                  "a sequence's shapes must not need more elements than its data has", end, size);
    return build_slice_axis(g, packed->data, 0, start, dim_sub(end, start));
}

Node *sequence_item(Graph *g, const Sequence *sequence, Dim position) {
    if (!sequence->data && dim_is_constant(position))
        return sequence->items.items[position.constant];
    Sequence packed = sequence_pack(g, sequence);
    Shape shape = packed.item.shape;
    if (shape.rank == RANK_OF_NONE)
        graph_fail(g, KILN_BAD_MODEL, "the sequence is empty");
    if (shape.rank == RANK_MIXED)
        graph_fail(g, KILN_UNSUPPORTED, "the rank of the sequence's items is not stated, or differs between them");
    if (packed.item.varying) {
        Node *row = build_slice_axis(g, packed.shapes, 0, position, dim_of(1));
        const Dim *sizes = build_values(g, build_slice_axis(g, row, 1, dim_of(0), dim_of(shape.rank)), 0);
        for (int axis = 0; axis < shape.rank; axis++)
            if (packed.item.varying & axis_bit(axis))
                shape.dims[axis] = sizes[axis];
    }
    Dim start = item_offset(g, &packed, position);
    return build_reshape(g, slice_data(g, &packed, start, dim_add(start, shape_elements(&shape))), &shape);
}

static Sequence splice_list(Graph *g, const Sequence *list, int position, int removed, Node *inserted) {
    Sequence result = *list;
    // Lists that grow at the end share their items, as long as no other has taken the next place.
    if (inserted && position == list->items.count && position < list->items.capacity && !list->items.items[position]) {
        result.items.items[result.items.count++] = inserted;
        return result;
    }
    result.items = (NodeList){.capacity = 2 * list->items.count + 1};
    result.items.items = NEW_ARRAY(g->model->arena, Node *, result.items.capacity);
    for (int i = 0; i <= list->items.count; i++) {
        if (i == position && inserted)
            result.items.items[result.items.count++] = inserted;
        if (i < list->items.count && (i < position || i >= position + removed))
            result.items.items[result.items.count++] = list->items.items[i];
    }
    return result;
}

Sequence sequence_splice(Graph *g, const Sequence *sequence, Dim position, int removed, Node *inserted) {
    if (!sequence->data && dim_is_constant(position))
        return splice_list(g, sequence, (int)position.constant, removed, inserted);
    Sequence old = sequence_pack(g, sequence), result = old;
    Sequence middle = sequence_pack(g, &(Sequence){old.dtype, {&inserted, inserted != NULL}});
    Dim resume = dim_plus(position, removed);
    Dim cut = item_offset(g, &old, position), rest = removed ? item_offset(g, &old, resume) : cut;
    Node *data[] = {slice_data(g, &old, dim_of(0), cut), middle.data,
                    slice_data(g, &old, rest, old.data->shape.dims[0])};
    Node *rows[] = {build_slice_axis(g, old.shapes, 0, dim_of(0), position), middle.shapes,
                    build_slice_axis(g, old.shapes, 0, resume, dim_sub(sequence_length(&old), resume))};
    result.data = build_concat(g, data, COUNT(data), 0);
    result.shapes = build_concat(g, rows, COUNT(rows), 0);
    item_shape_cover(&result.item, &middle.item);
    return result;
}

int value_parts(Graph *g, OnnxValue value, Node *parts[MAX_VALUE_PARTS]) {
    int count = 0;
    if (value.sequence) {
        Sequence packed = sequence_pack(g, value.sequence);
        parts[count++] = packed.data;
        parts[count++] = packed.shapes;
    } else {
        parts[count++] = value.tensor;
    }
    if (value.present)
        parts[count++] = value.present;
    return count;
}

OnnxValue value_from_parts(Graph *g, OnnxValue like, Node *const **parts) {
    OnnxValue value = tensor_value(*(*parts)++);
    if (like.sequence)
        value = sequence_value(g, (Sequence){.dtype = value.tensor->dtype,
                                             .data = value.tensor,
                                             .shapes = *(*parts)++,
                                             .item = like.sequence->item});
    if (like.present)
        value.present = *(*parts)++;
    return value;
}
