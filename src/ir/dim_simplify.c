// Division, extremes and conditions, simplified as far as bounds can prove.
#include "ir/dim_internal.h"

// How many atoms a proof may replace by their limits.
enum { PROOF_STEPS = 8 };

// Whether taking differences of this expression is safe from overflow, as it is unless a model says "to the end".
static bool is_moderate(Dim a) { return a.constant > INT64_MIN / 4 && a.constant < INT64_MAX / 4; }

// ---- Proofs ----

// Up to two expressions that the atom is never above (`upper`), or never below, beyond its numeric bounds.
static int symbolic_limits(const Atom *atom, bool upper, Dim limits[2]) {
    switch (atom->kind) {
    case ATOM_VARIABLE: limits[0] = dim_plus(atom->a, -1); return upper && atom->a.poly;
    case ATOM_MOD: limits[0] = dim_plus(atom->b, -1); return upper && atom->b.poly && dim_lower_bound(atom->b) >= 0;
    case ATOM_MIN:
    case ATOM_MAX:
        limits[0] = atom->a;
        limits[1] = atom->b;
        return upper == (atom->kind == ATOM_MIN) && is_moderate(atom->a) && is_moderate(atom->b) ? 2 : 0;
    default: return 0;
    }
}

// Shows a >= 0 by putting, for one atom after another, the limit that makes `a` smallest.
static bool prove_not_negative(Dim a, int *steps) {
    if (dim_lower_bound(a) >= 0)
        return true;
    if (dim_upper_bound(a) < 0 || !is_moderate(a))
        return false;
    for (int i = 0; i < dim_terms(a); i++) {
        const Term *term = &a.poly->terms[i];
        for (int j = 0; j < term->n_factors; j++) {
            Dim limits[2], others, none;
            int n_limits = symbolic_limits(term->factors[j], term->coefficient < 0, limits);
            if (!n_limits)
                continue;
            Dim atom = dim_of_atom(term->factors[j]);
            dim_long_division(dim_term(a, i), atom, &others, &none);
            if (term->coefficient < 0 ? dim_upper_bound(others) > 0 : dim_lower_bound(others) < 0)
                continue;
            for (int k = 0; k < n_limits && (*steps)-- > 0; k++)
                if (prove_not_negative(dim_add(a, dim_mul(others, dim_sub(limits[k], atom))), steps))
                    return true;
            return false;
        }
    }
    return false;
}

static bool provably_at_most(Dim a, Dim b) {
    if (dim_upper_bound(a) <= dim_lower_bound(b))
        return true;
    int steps = PROOF_STEPS;
    return is_moderate(a) && is_moderate(b) && prove_not_negative(dim_sub(b, a), &steps);
}

static bool provably_below(Dim a, Dim b) {
    return dim_upper_bound(a) < dim_lower_bound(b) || (is_moderate(a) && provably_at_most(dim_plus(a, 1), b));
}

static bool provably_within(Dim a, Dim extent) { return provably_at_most(dim_of(0), a) && provably_below(a, extent); }

static uint64_t magnitude(int64_t a) { return a < 0 ? 0 - (uint64_t)a : (uint64_t)a; }

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    uint64_t x = magnitude(a), y = magnitude(b);
    while (y) {
        uint64_t rest = x % y;
        x = y;
        y = rest;
    }
    return x > INT64_MAX ? (int64_t)(x / 2) : (int64_t)x;
}

int64_t dim_divisor(Dim a) {
    int64_t divisor = greatest_common_divisor(a.constant, 0);
    for (int i = 0; i < dim_terms(a); i++)
        divisor = greatest_common_divisor(divisor, a.poly->terms[i].coefficient);
    return divisor;
}

bool dim_provably_differ(Dim a, Dim b) { return dim_is(dim_equals(a, b), 0); }

// ---- Division ----

// a = *quotient * b + *remainder, with as much as can be seen in the quotient.
static void split(Dim a, Dim b, Dim *quotient, Dim *remainder) {
    dim_long_division(a, b, quotient, remainder);
    if (!b.poly) {
        // Rounding toward zero keeps a remainder non-negative if `a` is, which kernels divide faster.
        *quotient = dim_plus(*quotient, remainder->constant / b.constant);
        remainder->constant %= b.constant;
    } else if (b.poly->n_terms + (b.constant != 0) > 1 && !dim_is(*remainder, 0) && !provably_within(*remainder, b)) {
        *quotient = dim_of(0); // dividing by a sum only helps if it settles the matter
        *remainder = a;
    }
}

// Finds a = *high * factor + *low with 0 <= *low < factor, for the largest such factor of the constant `divisor`.
// Then a / divisor is *high / (divisor / factor). This is what keeps the lanes of a vector together. Returns 1 if none.
static int64_t split_low_digits(Dim a, int64_t divisor, Dim *high, Dim *low) {
    int64_t best = 1;
    for (int i = 0; i < dim_terms(a); i++) {
        int64_t smallest = (int64_t)(magnitude(a.poly->terms[i].coefficient) / 2), factor = divisor;
        for (int j = 0; j < dim_terms(a); j++)
            if ((int64_t)(magnitude(a.poly->terms[j].coefficient) / 2) >= smallest)
                factor = greatest_common_divisor(factor, a.poly->terms[j].coefficient);
        if (factor <= best)
            continue;
        Dim quotient, remainder;
        dim_long_division(a, dim_of(factor), &quotient, &remainder);
        int64_t carried = atom_apply(ATOM_DIV, remainder.constant, factor);
        remainder.constant = atom_apply(ATOM_MOD, remainder.constant, factor);
        if (dim_lower_bound(remainder) >= 0 && dim_upper_bound(remainder) < factor) {
            best = factor;
            *high = dim_plus(quotient, carried);
            *low = remainder;
        }
    }
    return best;
}

static int64_t bound_div(int64_t bound, int64_t divisor) {
    return bound == INT64_MIN || bound == INT64_MAX ? bound : atom_apply(ATOM_DIV, bound, divisor);
}

// (x / c + k) as (x + k * c) / c, if it has that form with a constant c > 0.
static const Atom *as_shifted_quotient(Dim a) {
    const Atom *atom = dim_as_atom((Dim){0, a.poly});
    return atom && atom->kind == ATOM_DIV && dim_lower_bound(atom->b) >= 0 && (!a.constant || !atom->b.poly) ? atom
                                                                                                             : NULL;
}

static Dim divide_remainder(Dim a, Dim b) {
    if (provably_within(a, b))
        return dim_of(0);
    const Atom *inner = as_shifted_quotient(a);
    if (inner && dim_lower_bound(b) >= 0 && bound_mul(dim_upper_bound(inner->b), b.poly ? 0 : b.constant) < INT64_MAX)
        return dim_div(dim_add(inner->a, dim_times(inner->b, a.constant)), dim_mul(inner->b, b));

    int64_t min = dim_lower_bound(a), max = dim_upper_bound(a);
    if (b.poly) {
        bool ordinary = min >= 0 && dim_lower_bound(b) >= 0;
        return dim_make_atom(ATOM_DIV, a, b, ordinary ? 0 : INT64_MIN,
                             ordinary ? bound_div(max, max_i64(dim_lower_bound(b), 1)) : INT64_MAX);
    }
    Dim high, low;
    int64_t factor = split_low_digits(a, b.constant, &high, &low);
    if (factor > 1)
        return dim_div(high, dim_of(b.constant / factor));
    if (!a.poly)
        return dim_of(atom_apply(ATOM_DIV, a.constant, b.constant));
    return dim_make_atom(ATOM_DIV, a, b, bound_div(min, b.constant), bound_div(max, b.constant));
}

Dim dim_div(Dim a, Dim b) {
    if (!a.poly && !b.poly)
        return dim_of(atom_apply(ATOM_DIV, a.constant, b.constant));
    if (dim_is(a, 0) || dim_is(b, 0))
        return dim_of(0);
    if (dim_is(b, 1))
        return a;
    if (!b.poly && b.constant < 0)
        return dim_div(dim_negated(a), dim_negated(b));
    int64_t common = greatest_common_divisor(dim_divisor(a), dim_divisor(b));
    if (b.poly && common > 1)
        return dim_div(dim_div(a, dim_of(common)), dim_div(b, dim_of(common)));
    Dim quotient, remainder;
    split(a, b, &quotient, &remainder);
    return dim_is(remainder, 0) ? quotient : dim_add(quotient, divide_remainder(remainder, b));
}

Dim dim_div_up(Dim a, Dim b) {
    if (dim_lower_bound(b) < 0)
        return dim_negated(dim_div(dim_negated(a), b));
    Dim exact = dim_div(a, b);
    return dim_same(dim_mul(exact, b), a) ? exact : dim_div(dim_add(a, dim_plus(b, -1)), b);
}

Dim dim_mod(Dim a, Dim b) {
    if (!a.poly && !b.poly)
        return dim_of(atom_apply(ATOM_MOD, a.constant, b.constant));
    if (dim_is(b, 0))
        return a;
    if (!b.poly && b.constant < 0)
        return dim_negated(dim_mod(dim_negated(a), dim_negated(b)));
    Dim quotient, rest;
    split(a, b, &quotient, &rest);
    if (dim_is(rest, 0) || provably_within(rest, b))
        return rest;
    if (b.poly) {
        bool ordinary = dim_lower_bound(b) >= 0;
        return dim_make_atom(ATOM_MOD, rest, b, ordinary ? 0 : INT64_MIN,
                             ordinary ? max_i64(bound_add(dim_upper_bound(b), -1, INT64_MAX), 0) : INT64_MAX);
    }

    int64_t period = bound_div(dim_lower_bound(rest), b.constant);
    if (period == bound_div(dim_upper_bound(rest), b.constant))
        return dim_sub(rest, dim_times(b, period));
    const Atom *inner = dim_as_atom(rest);
    if (inner && inner->kind == ATOM_MOD && !inner->b.poly && inner->b.constant % b.constant == 0)
        return dim_mod(inner->a, b);
    Dim high, low;
    int64_t factor = split_low_digits(rest, b.constant, &high, &low);
    if (factor > 1)
        return dim_add(dim_times(dim_mod(high, dim_of(b.constant / factor)), factor), low);
    return dim_make_atom(ATOM_MOD, rest, b, 0, b.constant - 1);
}

Dim dim_recombine(Dim a) {
    for (int i = 0; i < dim_terms(a); i++) {
        const Term *term = &a.poly->terms[i];
        for (int j = 0; j < term->n_factors; j++) {
            const Atom *atom = term->factors[j];
            if (atom->kind != ATOM_MOD)
                continue;
            Dim others, none;
            dim_long_division(dim_term(a, i), dim_of_atom(atom), &others, &none);
            // The remainder is x - x / n * n. Writing it so pays if the quotient then cancels, or merges with a
            // sibling.
            Dim whole = dim_mul(others, dim_mul(dim_div(atom->a, atom->b), atom->b));
            Dim without = dim_sub(dim_sub(a, dim_term(a, i)), whole);
            if (dim_terms(without) < dim_terms(a) - 1)
                return dim_recombine(dim_add(without, dim_mul(others, atom->a)));
        }
    }
    return a;
}

// ---- Extremes and conditions ----

static Dim extreme(AtomKind kind, Dim a, Dim b) {
    if (provably_at_most(a, b))
        return kind == ATOM_MIN ? a : b;
    if (provably_at_most(b, a))
        return kind == ATOM_MIN ? b : a;
    if (dim_hash(a) > dim_hash(b))
        return extreme(kind, b, a);
    return dim_make_atom(kind, a, b, atom_apply(kind, dim_lower_bound(a), dim_lower_bound(b)),
                         atom_apply(kind, dim_upper_bound(a), dim_upper_bound(b)));
}

Dim dim_min(Dim a, Dim b) { return extreme(ATOM_MIN, a, b); }

Dim dim_max(Dim a, Dim b) { return extreme(ATOM_MAX, a, b); }

Dim dim_less(Dim a, Dim b) {
    if (provably_below(a, b))
        return dim_of(1);
    if (provably_at_most(b, a))
        return dim_of(0);
    // x < 0 exactly if x / n < 0. Dividing out what can be gives the lanes of a vector one and the same condition.
    Dim difference = dim_sub(a, b), high, low;
    if (difference.poly && split_low_digits(difference, 0, &high, &low) > 1)
        difference = high;
    if (!difference.poly)
        return dim_of(difference.constant < 0);
    return dim_make_atom(ATOM_NEGATIVE, difference, dim_of(0), 0, 1);
}

Dim dim_less_equal(Dim a, Dim b) {
    if (provably_at_most(a, b))
        return dim_of(1);
    return b.constant == INT64_MAX ? dim_not(dim_less(b, a)) : dim_less(a, dim_plus(b, 1));
}

Dim dim_equals(Dim a, Dim b) {
    if (dim_same(a, b))
        return dim_of(1);
    if (provably_below(a, b) || provably_below(b, a))
        return dim_of(0);
    Dim difference = dim_sub(a, b);
    if (!difference.poly || difference.constant % dim_divisor((Dim){0, difference.poly}))
        return dim_of(0);
    difference = dim_div(difference, dim_of(dim_divisor(difference)));
    if (difference.poly->terms[0].coefficient < 0)
        difference = dim_negated(difference);
    int64_t min = dim_lower_bound(difference), max = dim_upper_bound(difference);
    if (min == 0 && max == 1)
        return dim_not(difference);
    if (min == -1 && max == 0)
        return dim_plus(difference, 1);
    return dim_make_atom(ATOM_ZERO, difference, dim_of(0), 0, 1);
}

Dim dim_not(Dim condition) {
    const Atom *atom = dim_as_atom(condition);
    if (atom && atom->kind == ATOM_NEGATIVE && is_moderate(atom->a))
        return dim_less(dim_of(-1), atom->a);
    return dim_sub(dim_of(1), condition);
}

Dim dim_select(Dim condition, Dim if_true, Dim if_false) {
    if (!condition.poly)
        return condition.constant ? if_true : if_false;
    if (is_moderate(if_true) && is_moderate(if_false))
        return dim_add(if_false, dim_mul(condition, dim_sub(if_true, if_false)));
    return dim_add(dim_mul(condition, if_true), dim_mul(dim_not(condition), if_false));
}
