// Expressions must keep their value whatever is simplified, and must simplify where kernels depend on it.
#include "check.h"

#include "base/hash.h"
#include "ir/shape.h"

enum { SYMBOLS = 2, VARIABLES = 3, POINTS = 24, ROUNDS = 3000, DEPTH = 10 };

static uint64_t random_state;

static int64_t random_below(int64_t limit) { return (int64_t)(hash_word(1, random_state++) % (uint64_t)limit); }

// An expression, and the values that plain arithmetic gives it at each point.
typedef struct {
    Dim dim;
    int64_t values[POINTS];
} Sample;

static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && a < 0); }

static Sample constant_sample(int64_t value) {
    Sample sample = {dim_of(value)};
    for (int i = 0; i < POINTS; i++)
        sample.values[i] = value;
    return sample;
}

static Sample combine(int how, const Sample *a, const Sample *b) {
    static Dim (*const queue[])(Dim, Dim) = {dim_add, dim_sub, dim_mul,  dim_div,        dim_mod,   dim_div_up,
                                             dim_min, dim_max, dim_less, dim_less_equal, dim_equals};
    Sample result = {dim_recombine(queue[how](a->dim, b->dim))};
    for (int i = 0; i < POINTS; i++) {
        int64_t x = a->values[i], y = b->values[i], divisor = max_i64(y, 1), quotient = floor_div(x, divisor);
        int64_t all[] = {
            x + y,         x - y, x * y,  quotient, x - quotient * y, -floor_div(-x, divisor), min_i64(x, y),
            max_i64(x, y), x < y, x <= y, x == y};
        result.values[i] = all[how];
    }
    return result;
}

static void random_expressions_keep_their_values(void) {
    enum { MUL = 2, DIV_UP = 5, KINDS = 11 };
    for (int round = 0; round < ROUNDS; round++) {
        Arena *arena = arena_scratch();
        DimPool *pool = dim_pool_create(arena);
        Symbol symbols[SYMBOLS] = {{0, "n", 1, 12, 4}, {1, "m", 1, INT64_MAX, 4}};
        Sample samples[SYMBOLS + VARIABLES + DEPTH] = {{dim_symbol(pool, &symbols[0])},
                                                       {dim_symbol(pool, &symbols[1])}};
        Dim extents[VARIABLES] = {dim_of(4), dim_of(96), samples[1].dim};
        for (int i = 0; i < VARIABLES; i++)
            samples[SYMBOLS + i].dim = dim_variable(pool, "i", extents[i]);
        int64_t points[POINTS][SYMBOLS + VARIABLES];
        for (int p = 0; p < POINTS; p++)
            for (int i = 0; i < SYMBOLS + VARIABLES; i++)
                samples[i].values[p] = points[p][i] =
                    i < SYMBOLS ? 1 + random_below(12) : random_below(dim_eval(extents[i - SYMBOLS], points[p], NULL));

        for (int n = SYMBOLS + VARIABLES; n < COUNT(samples); n++) {
            int how = (int)random_below(random_below(3) ? DIV_UP : KINDS);
            Sample a = samples[max_i64(random_below(n), random_below(n))], b = samples[random_below(n)];
            if (how >= MUL && how <= DIV_UP)
                b = random_below(4) ? constant_sample((1 + random_below(3)) << random_below(3))
                                    : samples[random_below(SYMBOLS)];
            else if (!random_below(3))
                b = constant_sample(random_below(17) - 8);
            const Sample *made = &samples[n];
            samples[n] = combine(how, &a, &b);
            for (int p = 0; p < POINTS; p++) {
                CHECK(dim_eval(made->dim, points[p], points[p] + SYMBOLS) == made->values[p]);
                CHECK(dim_lower_bound(made->dim) <= made->values[p] && made->values[p] <= dim_upper_bound(made->dim));
            }
        }
        arena_destroy(arena);
    }
}

static void indices_simplify(void) {
    DimPool *pool = dim_pool_create(arena_scratch());
    Symbol batch = {0, "batch", 0, INT64_MAX, 1}, length = {1, "length", 0, INT64_MAX, 1};
    Dim b = dim_symbol(pool, &batch), s = dim_symbol(pool, &length);
    Shape shapes[] = {SHAPE(b, s, dim_of(12), dim_of(64)), SHAPE(dim_of(3), b, dim_plus(s, 1), dim_of(8)),
                      SHAPE(dim_of(2), dim_of(7), dim_of(7), dim_of(24))};
    for (const Shape *shape = shapes; shape < shapes + COUNT(shapes); shape++) {
        Dim coordinates[MAX_RANK], again[MAX_RANK];
        Dim vector = dim_variable(pool, "vector", dim_div(shape_elements(shape), dim_of(8)));
        Dim flat = dim_plus(dim_times(vector, 8), 5);
        index_split(shape->rank, shape->dims, flat, coordinates);
        CHECK(dim_same(index_flatten(shape->rank, shape->dims, coordinates), flat));

        for (int axis = 0; axis < shape->rank; axis++)
            coordinates[axis] = dim_variable(pool, "i", shape->dims[axis]);
        index_split(shape->rank, shape->dims, index_flatten(shape->rank, shape->dims, coordinates), again);
        for (int axis = 0; axis < shape->rank; axis++)
            CHECK(dim_same(again[axis], coordinates[axis]));
    }

    Dim lanes = dim_times(dim_variable(pool, "vector", dim_of(100)), 8);
    CHECK(dim_same(dim_less(lanes, dim_of(64)), dim_less(dim_plus(lanes, 7), dim_of(64))));
    Dim rows = dim_mul(b, dim_add(s, b));
    CHECK(dim_is(dim_div(dim_times(rows, 768), dim_times(rows, 64)), 12));
    CHECK(dim_same(dim_min(s, dim_of(INT64_MAX)), s));
    CHECK(dim_same(dim_max(dim_min(s, dim_of(512)), s), s));
    CHECK(dim_provably_differ(s, dim_of(-1)));
    CHECK(dim_is(dim_div_up(dim_of(-6), dim_of(-3)), 2) && dim_is(dim_div_up(dim_of(-7), dim_of(-3)), 3));
    CHECK_FAILS(dim_times(dim_of(INT64_MAX), 2), KILN_UNSUPPORTED, "overflows");
}

// Multiplied out, this product would have 3^8 terms.
static void long_products_keep_their_brackets(void) {
    enum { FACTORS = 8, SUMMANDS = 3, COUNT_OF_SYMBOLS = FACTORS * SUMMANDS };
    DimPool *pool = dim_pool_create(arena_scratch());
    Symbol symbols[COUNT_OF_SYMBOLS];
    int64_t values[COUNT_OF_SYMBOLS], expected = 1;
    Dim product = dim_of(1);
    for (int factor = 0, id = 0; factor < FACTORS; factor++) {
        Dim sum = dim_of(0);
        int64_t value = 0;
        for (int i = 0; i < SUMMANDS; i++, id++) {
            symbols[id] = (Symbol){.id = id, .min = -9, .max = 9};
            values[id] = id % 7 - 2;
            sum = dim_add(sum, dim_times(dim_symbol(pool, &symbols[id]), 2));
            value += 2 * values[id];
        }
        product = dim_mul(product, dim_plus(sum, factor ? 1 : 0));
        expected *= value + (factor ? 1 : 0);
    }
    CHECK(expected != 0 && dim_eval(product, values, NULL) == expected);
    CHECK(dim_divisor(product) == 2);
}

int main(void) {
    RUN(long_products_keep_their_brackets);
    RUN(random_expressions_keep_their_values);
    RUN(indices_simplify);
    return 0;
}
