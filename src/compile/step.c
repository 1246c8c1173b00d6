#include "compile/step.h"

static const Symbol *rows_added(const Model *model) {
    for (int i = 0; i < model->states.count; i++) {
        const Symbol *rows = dim_as_symbol(model->states.items[i].added);
        if (rows && rows->min <= 1 && !rows->definer)
            return rows;
    }
    return NULL;
}

static bool counts_rows(const Symbol *size, const Symbol *rows) {
    return size && (size == rows || symbols_are_namesakes(size, rows)) && size->min <= 1;
}

Profile step_profile(Arena *arena, const Model *model) {
    const Symbol *rows = rows_added(model);
    Profile profile = {0};
    for (int input = 0; rows && input < model->main->inputs.count; input++) {
        const State *state = model_state_at(model, input);
        const Shape *shape = &model_boundary(model, input)->shape;
        ShapeRange range = {model->input_names[input], shape->rank};
        for (int axis = 0; axis < shape->rank; axis++) {
            const Dim size = shape->dims[axis];
            const bool grows = state && state->axis == axis, is_one = !grows && counts_rows(dim_as_symbol(size), rows);
            range.min[axis] = is_one ? 1 : dim_lower_bound(size);
            range.max[axis] = is_one ? 1 : dim_upper_bound(size);
            // A typical step is the one for the last row of a typical run, so that other sizes still suit it.
            range.opt[axis] =
                clamp_i64(dim_typical(size) + (grows ? rows->typical - 1 : 0), range.min[axis], range.max[axis]);
        }
        VEC_PUSH(arena, &profile, range);
    }
    return profile;
}
