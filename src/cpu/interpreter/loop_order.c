#include "cpu/interpreter/loop_order.h"

// Rough costs in nanoseconds: of moving an element, and of starting one step on a row or on a tile.
static const double CONTIGUOUS_COST = 0.05;
static const double STRIDED_COST = 0.6;
static const double SCATTERED_COST = 1.5;
static const double ROW_COST = 1.5;
static const double TILE_COST = 15;

typedef struct {
    const Shape *domain;
    Axes reduced;
    const Formula *formula;
    const Dim *at;
    int axes[MAX_RANK]; // those whose size is not 1
    int n_axes;
} AccessProbe;

static bool is_access(const Step *step) { return step->kind == STEP_LOAD || step->kind == STEP_STORE; }

static bool stride_along(const AccessProbe *probe, const Step *step, int axis, Dim *stride) {
    Dim base;
    return dim_linear_in(step->index, probe->at[axis], &base, stride);
}

static bool is_reduced(const AccessProbe *probe, int axis) { return probe->reduced >> axis & 1; }

// Whether stepping off the end of `inner` is one step along `outer`, for every tensor.
static bool run_together(const AccessProbe *probe, int outer, int inner) {
    if (is_reduced(probe, outer) != is_reduced(probe, inner))
        return false;
    for (int i = 0; probe->formula && i < probe->formula->steps.count; i++) {
        const Step *step = &probe->formula->steps.items[i];
        Dim outer_stride;
        Dim inner_stride;
        if (!is_access(step))
            continue;
        if (dim_uses(step->guard, probe->at[outer]) || dim_uses(step->guard, probe->at[inner]) ||
            !stride_along(probe, step, outer, &outer_stride) || !stride_along(probe, step, inner, &inner_stride) ||
            !dim_same(outer_stride, dim_mul(inner_stride, probe->domain->dims[inner])))
            return false;
    }
    return true;
}

// The roles if the columns are probe->axes[first .. last].
static Roles roles_around(const AccessProbe *probe, int first, int last, bool has_folds) {
    Roles roles = {0};
    Axes columns = 0;
    Axes others = 0;
    for (int i = 0; i < probe->n_axes; i++)
        *(first <= i && i <= last ? &columns : &others) |= 1U << probe->axes[i];
    roles.reduced[ROLE_COLUMN] = columns & probe->reduced;
    roles.reduced[ROLE_ROW] = has_folds && (!roles.reduced[ROLE_COLUMN] || others & probe->reduced);
    for (int i = 0; i < probe->n_axes; i++) {
        int axis = probe->axes[i];
        Role role = columns >> axis & 1                                  ? ROLE_COLUMN
                    : is_reduced(probe, axis) == roles.reduced[ROLE_ROW] ? ROLE_ROW
                                                                         : ROLE_PLANE;
        roles.axes[role][roles.count[role]++] = axis;
    }
    return roles;
}

static double typical_extent(const Roles *roles, const Shape *domain, Role role) {
    double extent = 1;
    for (int i = 0; i < roles->count[role]; i++)
        extent *= (double)max_i64(1, dim_typical(domain->dims[roles->axes[role][i]]));
    return extent;
}

static int last_column_axis(const Roles *roles) { return roles->axes[ROLE_COLUMN][roles->count[ROLE_COLUMN] - 1]; }

static double cost_per_element(const AccessProbe *probe, const Roles *roles) {
    double columns = typical_extent(roles, probe->domain, ROLE_COLUMN);
    double rows = typical_extent(roles, probe->domain, ROLE_ROW);
    double cost = probe->formula->steps.count * (ROW_COST / columns + TILE_COST / (rows * columns));
    for (int i = 0; i < probe->formula->steps.count; i++) {
        const Step *step = &probe->formula->steps.items[i];
        Dim stride;
        if (!is_access(step))
            continue;
        // Scattered writes cost more than scattered reads.
        double weight = step->kind == STEP_STORE ? 2 : 1;
        if (!stride_along(probe, step, last_column_axis(roles), &stride))
            cost += weight * SCATTERED_COST;
        else if (!dim_is(stride, 0))
            cost += weight * (dim_is(stride, 1) ? CONTIGUOUS_COST : STRIDED_COST);
    }
    return cost;
}

// The place among the row axes of one along which a tensor that is strided along the columns is contiguous, or -1.
static int transposed_axis(const AccessProbe *probe, const Roles *roles) {
    for (int i = 0; i < probe->formula->steps.count; i++) {
        const Step *step = &probe->formula->steps.items[i];
        Dim stride;
        if (!is_access(step) || !stride_along(probe, step, last_column_axis(roles), &stride) || dim_is(stride, 0) ||
            dim_is(stride, 1))
            continue;
        for (int place = 0; place < roles->count[ROLE_ROW]; place++)
            if (stride_along(probe, step, roles->axes[ROLE_ROW][place], &stride) && dim_is(stride, 1))
                return place;
    }
    return -1;
}

// For a transposition, only the axes that are contiguous in the other tensor stay rows, if that leaves enough work in
// a plane. Addresses in a tile are then linear.
static Roles suit_transposition(const AccessProbe *probe, Roles roles) {
    const int *rows = roles.axes[ROLE_ROW];
    const int last = transposed_axis(probe, &roles);
    roles.transposes = last >= 0;
    if (!roles.transposes || roles.reduced[ROLE_ROW])
        return roles;
    int first = last;
    while (first > 0 && run_together(probe, rows[first - 1], rows[first]))
        first--;
    Roles narrowed = roles;
    narrowed.count[ROLE_ROW] = 0;
    for (int place = 0; place < roles.count[ROLE_ROW]; place++) {
        Role role = first <= place && place <= last ? ROLE_ROW : ROLE_PLANE;
        narrowed.axes[role][narrowed.count[role]++] = rows[place];
    }
    double plane =
        typical_extent(&narrowed, probe->domain, ROLE_ROW) * typical_extent(&narrowed, probe->domain, ROLE_COLUMN);
    return plane * STRIDED_COST > TILE_COST * probe->formula->steps.count * 2 ? narrowed : roles;
}

Roles roles_choose(const Shape *domain, Axes reduced, bool has_folds, const Formula *formula, const Dim *at) {
    AccessProbe probe = {domain, reduced, formula, at};
    for (int axis = 0; axis < domain->rank; axis++)
        if (!dim_is(domain->dims[axis], 1))
            probe.axes[probe.n_axes++] = axis;
    Roles best = roles_around(&probe, 0, -1, has_folds);
    double lowest = 0;
    for (int last = probe.n_axes - 1, first; last >= 0; last = first - 1) {
        for (first = last; first > 0 && run_together(&probe, probe.axes[first - 1], probe.axes[first]);)
            first--;
        Roles roles = roles_around(&probe, first, last, has_folds);
        if (!formula)
            return roles;
        double cost = cost_per_element(&probe, &roles);
        if (last == probe.n_axes - 1 || cost < lowest) {
            best = roles;
            lowest = cost;
        }
    }
    return probe.n_axes ? suit_transposition(&probe, best) : best;
}

static Shape role_shape(const Roles *roles, const Shape *domain, Role role) {
    Shape shape = {.rank = roles->count[role]};
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = domain->dims[roles->axes[role][i]];
    return shape;
}

Dim role_extent(const Roles *roles, const Shape *domain, Role role) {
    Shape shape = role_shape(roles, domain, role);
    return shape_elements(&shape);
}

void role_split(const Roles *roles, const Shape *domain, Role role, Dim variable, Dim *at) {
    Shape shape = role_shape(roles, domain, role);
    Dim coordinates[MAX_RANK];
    index_split(shape.rank, shape.dims, variable, coordinates);
    for (int i = 0; i < shape.rank; i++)
        at[roles->axes[role][i]] = coordinates[i];
}
