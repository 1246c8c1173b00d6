// The canonical form of expressions: their sums and products.
#include "base/error.h"
#include "base/hash.h"
#include "ir/dim_internal.h"

#include <pthread.h>
#include <stdatomic.h>

// Limits the size of an expression written out as a tree, and so the time that any walk over it takes.
enum { MAX_WEIGHT = 1 << 14 };
// A product of sums that would be larger than this when multiplied out keeps its brackets.
enum { MOST_EXPANDED_WEIGHT = 1 << 10 };

struct DimPool {
    Arena *arena;
    pthread_mutex_t lock;
    uint64_t serial;
    int n_variables;
};

DimPool *dim_pool_create(Arena *arena) {
    static atomic_uint_least64_t pools_made;
    DimPool *pool = NEW(arena, DimPool);
    *pool = (DimPool){arena_create(arena), PTHREAD_MUTEX_INITIALIZER, ++pools_made};
    return pool;
}

int dim_pool_variables(const DimPool *pool) { return pool->n_variables; }

static void *pool_alloc(DimPool *pool, size_t size) {
    pthread_mutex_lock(&pool->lock);
    void *data = arena_try_alloc(pool->arena, size);
    pthread_mutex_unlock(&pool->lock);
    if (!data)
        fail(KILN_OUT_OF_MEMORY, "out of host memory");
    return data;
}

static DimPool *newer_pool(DimPool *a, DimPool *b) { return !a || (b && b->serial > a->serial) ? b : a; }

static DimPool *pool_of(Dim a) { return a.poly ? a.poly->pool : NULL; }

static _Noreturn void too_complex(void) { fail(KILN_UNSUPPORTED, "a size or index expression is too complex"); }

void dim_overflow(void) { fail(KILN_UNSUPPORTED, "a size overflows 64 bits"); }

int64_t checked_add(int64_t a, int64_t b) {
    int64_t sum;
    if (__builtin_add_overflow(a, b, &sum))
        dim_overflow();
    return sum;
}

int64_t checked_mul(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product))
        dim_overflow();
    return product;
}

// ---- Bounds ----

static bool is_unlimited(int64_t bound) { return bound == INT64_MIN || bound == INT64_MAX; }

int64_t bound_add(int64_t a, int64_t b, int64_t unlimited) {
    int64_t sum;
    return a == unlimited || b == unlimited || __builtin_add_overflow(a, b, &sum) ? unlimited : sum;
}

int64_t bound_mul(int64_t a, int64_t b) {
    int64_t product = 0;
    if (a && b && (is_unlimited(a) || is_unlimited(b) || __builtin_mul_overflow(a, b, &product)))
        return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
    return product;
}

static void term_bounds(const Term *term, int64_t *min, int64_t *max) {
    *min = *max = term->coefficient;
    for (int i = 0; i < term->n_factors; i++) {
        const Atom *atom = term->factors[i];
        int64_t corners[] = {bound_mul(*min, atom->min), bound_mul(*min, atom->max), bound_mul(*max, atom->min),
                             bound_mul(*max, atom->max)};
        *min = min_i64(min_i64(corners[0], corners[1]), min_i64(corners[2], corners[3]));
        *max = max_i64(max_i64(corners[0], corners[1]), max_i64(corners[2], corners[3]));
    }
}

// `terms` are in order, and their factors are already in a pool.
static Dim from_terms(int64_t constant, const Term *terms, int n_terms, DimPool *pool) {
    if (!n_terms)
        return dim_of(constant);
    Poly *poly = pool_alloc(pool, sizeof *poly + (size_t)n_terms * sizeof *terms);
    *poly = (Poly){.n_terms = n_terms, .terms = memcpy(poly + 1, terms, (size_t)n_terms * sizeof *terms), .pool = pool};
    for (const Term *term = terms; term < terms + n_terms; term++) {
        int64_t min, max;
        term_bounds(term, &min, &max);
        poly->min = bound_add(poly->min, min, INT64_MIN);
        poly->max = bound_add(poly->max, max, INT64_MAX);
        poly->hash = hash_word(poly->hash, (uint64_t)term->coefficient);
        for (int i = 0; i < term->n_factors; i++) {
            const Atom *atom = term->factors[i];
            poly->hash = hash_word(poly->hash, atom->hash);
            poly->has_variables |= atom->has_variables;
            poly->weight += atom->weight;
        }
        if (poly->weight > MAX_WEIGHT)
            too_complex();
    }
    return (Dim){constant, poly};
}

Dim dim_term(Dim a, int index) { return from_terms(0, &a.poly->terms[index], 1, a.poly->pool); }

// ---- Atoms ----

Dim dim_of_atom(const Atom *atom) { return (Dim){0, atom->alone}; }

const Atom *dim_as_atom(Dim a) {
    if (a.constant || dim_terms(a) != 1)
        return NULL;
    const Term *term = a.poly->terms;
    return term->coefficient == 1 && term->n_factors == 1 ? term->factors[0] : NULL;
}

static Dim add_atom(DimPool *pool, Atom description) {
    if (description.min == description.max && !is_unlimited(description.min))
        return dim_of(description.min);
    struct {
        Atom atom;
        const Atom *factor;
    } *made = pool_alloc(pool, sizeof *made);
    made->atom = description;
    made->atom.weight++;
    made->factor = &made->atom;
    made->atom.alone = from_terms(0, &(Term){1, 1, &made->factor}, 1, pool).poly;
    return dim_of_atom(&made->atom);
}

Dim dim_symbol(DimPool *pool, Symbol *symbol) {
    return add_atom(pool, (Atom){.kind = ATOM_SYMBOL,
                                 .symbol = symbol,
                                 .min = symbol->min,
                                 .max = symbol->max,
                                 .hash = hash_word(ATOM_SYMBOL, (uint64_t)symbol->id)});
}

Dim dim_variable(DimPool *pool, const char *name, Dim extent) {
    int number = pool->n_variables++;
    return add_atom(pool, (Atom){.kind = ATOM_VARIABLE,
                                 .a = extent,
                                 .variable = number,
                                 .name = name,
                                 .max = max_i64(bound_add(dim_upper_bound(extent), -1, INT64_MAX), 0),
                                 .hash = hash_word(ATOM_VARIABLE, (uint64_t)number),
                                 .has_variables = true});
}

Dim dim_make_atom(AtomKind kind, Dim a, Dim b, int64_t min, int64_t max) {
    Atom atom = {.kind = kind, .a = a, .b = b, .min = min, .max = max};
    atom.hash = hash_word(hash_word(kind, dim_hash(a)), dim_hash(b));
    atom.has_variables = dim_has_variables(a) || dim_has_variables(b);
    atom.weight = (a.poly ? a.poly->weight : 0) + (b.poly ? b.poly->weight : 0);
    return add_atom(newer_pool(pool_of(a), pool_of(b)), atom);
}

// ---- Sums and products ----

// a + scale * b
static Dim add_scaled(Dim a, int64_t scale, Dim b) {
    int64_t constant = checked_add(a.constant, checked_mul(scale, b.constant));
    if (!b.poly || !scale)
        return (Dim){constant, a.poly};
    if (!a.poly && scale == 1)
        return (Dim){constant, b.poly};

    Term terms[MAX_TERMS];
    int n = 0;
    for (int i = 0, j = 0; i < dim_terms(a) || j < dim_terms(b);) {
        int order = i == dim_terms(a)   ? 1
                    : j == dim_terms(b) ? -1
                                        : monomial_compare(&a.poly->terms[i], &b.poly->terms[j]);
        Term term = order <= 0 ? a.poly->terms[i] : b.poly->terms[j];
        term.coefficient = order <= 0 ? a.poly->terms[i++].coefficient : 0;
        if (order >= 0)
            term.coefficient = checked_add(term.coefficient, checked_mul(scale, b.poly->terms[j++].coefficient));
        if (!term.coefficient)
            continue;
        if (n == MAX_TERMS)
            too_complex();
        terms[n++] = term;
    }
    return from_terms(constant, terms, n, newer_pool(pool_of(a), pool_of(b)));
}

Dim dim_add(Dim a, Dim b) { return b.poly ? add_scaled(a, 1, b) : (Dim){checked_add(a.constant, b.constant), a.poly}; }

Dim dim_sub(Dim a, Dim b) { return add_scaled(a, -1, b); }

static Dim monomial(int64_t coefficient, const Atom *const *factors, int n_factors, DimPool *pool) {
    if (!n_factors)
        return dim_of(coefficient);
    size_t size = (size_t)n_factors * sizeof(const Atom *);
    return from_terms(0, &(Term){coefficient, n_factors, memcpy(pool_alloc(pool, size), factors, size)}, 1, pool);
}

static Dim multiply_terms(const Term *a, const Term *b, DimPool *pool) {
    const Atom *factors[MAX_FACTORS];
    int n = 0;
    for (int i = 0, j = 0; i < a->n_factors || j < b->n_factors;) {
        bool from_a = j == b->n_factors || (i < a->n_factors && atom_compare(a->factors[i], b->factors[j]) <= 0);
        const Atom *atom = from_a ? a->factors[i++] : b->factors[j++];
        if (n && atom->min == 0 && atom->max == 1 && atom_compare(factors[n - 1], atom) == 0)
            continue; // a condition times itself
        if (n == MAX_FACTORS)
            too_complex();
        factors[n++] = atom;
    }
    return monomial(checked_mul(a->coefficient, b->coefficient), factors, n, pool);
}

static Dim multiply_out(Dim a, Dim b) {
    if (!a.poly)
        return add_scaled(dim_of(0), a.constant, b);
    Dim product = add_scaled(dim_of(0), b.constant, a);
    product = add_scaled(product, a.constant, (Dim){0, b.poly});
    DimPool *pool = newer_pool(pool_of(a), pool_of(b));
    for (int i = 0; i < dim_terms(a); i++)
        for (int j = 0; j < dim_terms(b); j++)
            product = dim_add(product, multiply_terms(&a.poly->terms[i], &b.poly->terms[j], pool));
    return product;
}

static int summands(Dim a) { return dim_terms(a) + (a.constant != 0); }

// A sum as one term. Its atom is a division by 1, and its divisor stays in sight for alignment.
static Dim bracketed(Dim a) {
    if (summands(a) == 1)
        return a;
    const int64_t divisor = dim_divisor(a);
    a = dim_div(a, dim_of(divisor));
    return dim_times(dim_make_atom(ATOM_DIV, a, dim_of(1), dim_lower_bound(a), dim_upper_bound(a)), divisor);
}

Dim dim_mul(Dim a, Dim b) {
    bool is_large =
        a.poly && b.poly && a.poly->weight * summands(b) + b.poly->weight * summands(a) > MOST_EXPANDED_WEIGHT;
    return is_large ? multiply_out(bracketed(a), bracketed(b)) : multiply_out(a, b);
}

static bool divide_terms(const Term *a, const Term *b, DimPool *pool, Dim *quotient) {
    if (a->coefficient == INT64_MIN || a->coefficient % b->coefficient)
        return false;
    const Atom *factors[MAX_FACTORS];
    int n = 0, matched = 0;
    for (int i = 0; i < a->n_factors; i++) {
        if (matched < b->n_factors && atom_compare(a->factors[i], b->factors[matched]) == 0)
            matched++;
        else
            factors[n++] = a->factors[i];
    }
    if (matched < b->n_factors)
        return false;
    *quotient = monomial(a->coefficient / b->coefficient, factors, n, pool);
    return true;
}

void dim_long_division(Dim a, Dim b, Dim *quotient, Dim *remainder) {
    const Term *leading = b.poly ? b.poly->terms : &(Term){b.constant};
    *quotient = dim_of(0);
    *remainder = a;
    // Each step cancels one term, and changes only terms that come after it.
    for (int i = 0, steps = 0; i < dim_terms(*remainder) && steps < MAX_TERMS;) {
        Dim part;
        if (!divide_terms(&remainder->poly->terms[i], leading, newer_pool(pool_of(a), pool_of(b)), &part)) {
            i++;
            continue;
        }
        *quotient = dim_add(*quotient, part);
        *remainder = dim_sub(*remainder, multiply_out(part, b));
        steps++;
    }
}

int64_t dim_lower_bound(Dim a) { return a.poly ? bound_add(a.poly->min, a.constant, INT64_MIN) : a.constant; }

int64_t dim_upper_bound(Dim a) { return a.poly ? bound_add(a.poly->max, a.constant, INT64_MAX) : a.constant; }
