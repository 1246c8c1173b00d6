#include "cuda/codegen/saturation.h"

typedef struct {
    Value value; // before it is rounded and clamped
    double low, high;
} Clamped;

static const Step *map_at(const Formula *formula, Value value, MapOp map) {
    const Step *step = &formula->steps.items[value];
    return step->kind == STEP_MAP && step->map == map ? step : NULL;
}

// Takes one `map` with a whole literal off the value, if it has one.
static bool peel_bound(const Formula *formula, MapOp map, Value *value, double *bound) {
    const Step *step = map_at(formula, *value, map);
    const Step *limit = step ? &formula->steps.items[step->args[1]] : NULL;
    if (!limit || limit->kind != STEP_LITERAL || limit->dtype != KILN_FLOAT32 ||
        limit->literal.f != floor(limit->literal.f))
        return false;
    *value = step->args[0];
    *bound = limit->literal.f;
    return true;
}

static double limit_of(DType dtype, Scalar limit) { return scalar_to_double(dtype, limit); }

static bool find_clamped(const Formula *formula, const Step *store, Clamped *clamped) {
    const DType dtype = store->dtype;
    const Step *cast = map_at(formula, store->args[0], MAP_CAST);
    clamped->value = cast && cast->dtype == dtype ? cast->args[0] : store->args[0];
    if (!peel_bound(formula, MAP_MIN, &clamped->value, &clamped->high) ||
        !peel_bound(formula, MAP_MAX, &clamped->value, &clamped->low) || clamped->low > clamped->high ||
        clamped->low < limit_of(dtype, dtype_lowest(dtype)) || clamped->high > limit_of(dtype, dtype_highest(dtype)))
        return false;
    if (dtype == KILN_FLOAT8_E4M3FN)
        return true;
    const Step *round = map_at(formula, clamped->value, MAP_ROUND);
    if (round)
        clamped->value = round->args[0];
    return round && (dtype == KILN_INT8 || dtype == KILN_UINT8);
}

bool print_saturated_store(Prelude *prelude, const Formula *formula, const Value *stores, int count,
                           const char *address, const char *guard) {
    Text values = text_create(prelude->arena);
    for (int i = 0; i < count; i++) {
        const Step *store = &formula->steps.items[stores[i]];
        Clamped clamped;
        if (count < 2 || dtype_size(store->dtype) != 1 || !find_clamped(formula, store, &clamped))
            return false;
        const char *value = arena_format(prelude->arena, "v%d", clamped.value);
        if (clamped.low > limit_of(store->dtype, dtype_lowest(store->dtype)))
            value = arena_format(prelude->arena, "max_or_nan(%s, %d)", value, (int)clamped.low);
        if (clamped.high < limit_of(store->dtype, dtype_highest(store->dtype)))
            value = arena_format(prelude->arena, "min_or_nan(%s, %d)", value, (int)clamped.high);
        text_format(&values, "%s%s", i ? ", " : "", value);
    }
    text_format(&prelude->text, "    if (%s) { const float all[] = {%s}; store_saturated(%s, all); }\n", guard,
                values.data, address);
    return true;
}
