// Walks over expressions: evaluating, searching, substituting and printing them.
#include "base/error.h"
#include "ir/dim_internal.h"

#include <inttypes.h>

int64_t atom_apply(AtomKind kind, int64_t a, int64_t b) {
    switch (kind) {
    case ATOM_DIV: return b == 0 ? 0 : b == -1 ? checked_mul(a, -1) : a / b - (a % b && (a < 0) != (b < 0));
    case ATOM_MOD: return b == 0 ? a : b == -1 ? 0 : a % b + (a % b && (a < 0) != (b < 0) ? b : 0);
    case ATOM_MIN: return min_i64(a, b);
    case ATOM_MAX: return max_i64(a, b);
    case ATOM_NEGATIVE: return a < 0;
    default: return a == 0;
    }
}

// Without `symbols`, each is at its typical value.
int64_t dim_eval(Dim a, const int64_t *symbols, const int64_t *variables) {
    int64_t sum = a.constant;
    for (int i = 0; i < dim_terms(a); i++) {
        const Term *term = &a.poly->terms[i];
        int64_t product = term->coefficient;
        for (int j = 0; j < term->n_factors && product; j++) {
            const Atom *atom = term->factors[j];
            int64_t value;
            if (atom->kind == ATOM_SYMBOL)
                value = symbols ? symbols[atom->symbol->id] : atom->symbol->typical;
            else if (atom->kind == ATOM_VARIABLE)
                value = variables ? variables[atom->variable] : 0;
            else
                value = atom_apply(atom->kind, dim_eval(atom->a, symbols, variables),
                                   dim_eval(atom->b, symbols, variables));
            product = checked_mul(product, value);
        }
        sum = checked_add(sum, product);
    }
    return sum;
}

bool dim_try_eval(Dim a, const int64_t *symbols, int64_t *value) {
    kiln_status overflow;
    CATCH(overflow, *value = dim_eval(a, symbols, NULL));
    kiln_status_free(overflow);
    return !overflow;
}

int64_t dim_typical(Dim a) { return dim_eval(a, NULL, NULL); }

Symbol *dim_as_symbol(Dim a) {
    const Atom *atom = dim_as_atom(a);
    return atom ? atom->symbol : NULL;
}

static bool is_leaf(const Atom *atom) { return atom->kind == ATOM_SYMBOL || atom->kind == ATOM_VARIABLE; }

void dim_visit(Dim a, void (*visit)(void *argument, const Atom *atom), void *argument) {
    for (int i = 0; i < dim_terms(a); i++) {
        for (int j = 0; j < a.poly->terms[i].n_factors; j++) {
            const Atom *atom = a.poly->terms[i].factors[j];
            if (is_leaf(atom)) {
                visit(argument, atom);
            } else {
                dim_visit(atom->a, visit, argument);
                dim_visit(atom->b, visit, argument);
            }
        }
    }
}

bool dim_any(Dim a, bool (*test)(const void *argument, const Atom *atom), const void *argument) {
    for (int i = 0; i < dim_terms(a); i++) {
        for (int j = 0; j < a.poly->terms[i].n_factors; j++) {
            const Atom *atom = a.poly->terms[i].factors[j];
            if (is_leaf(atom) ? test(argument, atom)
                              : dim_any(atom->a, test, argument) || dim_any(atom->b, test, argument))
                return true;
        }
    }
    return false;
}

static bool is_atom(const void *wanted, const Atom *atom) { return atom_compare(atom, wanted) == 0; }

static bool is_length(const void *argument, const Atom *atom) {
    (void)argument;
    return atom->kind == ATOM_SYMBOL && atom->symbol->is_length;
}

bool dim_has_lengths(Dim a) { return dim_any(a, is_length, NULL); }

bool dim_uses(Dim a, Dim variable) {
    const Atom *wanted = dim_as_atom(variable);
    return wanted && (!wanted->has_variables || dim_has_variables(a)) && dim_any(a, is_atom, wanted);
}

static bool has_definer(const void *unused, const Atom *atom) {
    (void)unused;
    return atom->kind == ATOM_SYMBOL && atom->symbol->definer;
}

bool dim_needs_run(Dim a) { return dim_any(a, has_definer, NULL); }

bool dim_linear_in(Dim a, Dim variable, Dim *base, Dim *stride) {
    *base = a;
    *stride = dim_of(0);
    if (!dim_uses(a, variable))
        return true;
    dim_long_division(a, variable, stride, base);
    return !dim_uses(*stride, variable) && !dim_uses(*base, variable);
}

static Dim rebuild(AtomKind kind, Dim a, Dim b) {
    switch (kind) {
    case ATOM_DIV: return dim_div(a, b);
    case ATOM_MOD: return dim_mod(a, b);
    case ATOM_MIN: return dim_min(a, b);
    case ATOM_MAX: return dim_max(a, b);
    case ATOM_NEGATIVE: return dim_less(a, b);
    default: return dim_equals(a, b);
    }
}

Dim dim_substitute(Dim a, bool (*replace)(void *argument, const Atom *atom, Dim *with), void *argument) {
    Dim sum = dim_of(a.constant);
    for (int i = 0; i < dim_terms(a); i++) {
        Dim product = dim_of(a.poly->terms[i].coefficient);
        for (int j = 0; j < a.poly->terms[i].n_factors; j++) {
            const Atom *atom = a.poly->terms[i].factors[j];
            Dim value;
            if (!is_leaf(atom))
                value = rebuild(atom->kind, dim_substitute(atom->a, replace, argument),
                                dim_substitute(atom->b, replace, argument));
            else if (!replace(argument, atom, &value))
                value = dim_of_atom(atom);
            product = dim_mul(product, value);
        }
        sum = dim_add(sum, product);
    }
    return sum;
}

static void print_atom(Text *text, const Atom *atom) {
    static const struct {
        const char *open, *between, *close;
    } forms[] = {
        [ATOM_DIV] = {"div(", ", ", ")"}, [ATOM_MOD] = {"mod(", ", ", ")"},    [ATOM_MIN] = {"min(", ", ", ")"},
        [ATOM_MAX] = {"max(", ", ", ")"}, [ATOM_NEGATIVE] = {"(", " < ", ")"}, [ATOM_ZERO] = {"(", " == ", ")"},
    };
    if (is_leaf(atom)) {
        const char *name = atom->symbol ? atom->symbol->name : atom->name;
        text_format(text, "%s", name ? name : "?");
        return;
    }
    text_format(text, "%s", forms[atom->kind].open);
    dim_print(text, atom->a);
    text_format(text, "%s", forms[atom->kind].between);
    dim_print(text, atom->b);
    text_format(text, "%s", forms[atom->kind].close);
}

// Prints the sign, and the magnitude unless it is a factor of 1.
static void print_coefficient(Text *text, int64_t value, bool first, bool is_factor) {
    uint64_t size = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    text_format(text, "%s", value < 0 ? (first ? "-" : " - ") : (first ? "" : " + "));
    if (size != 1 || !is_factor)
        text_format(text, "%" PRIu64 "%s", size, is_factor ? "*" : "");
}

void dim_print(Text *text, Dim a) {
    for (int i = 0; i < dim_terms(a); i++) {
        print_coefficient(text, a.poly->terms[i].coefficient, i == 0, true);
        for (int j = 0; j < a.poly->terms[i].n_factors; j++) {
            text_format(text, "%s", j ? "*" : "");
            print_atom(text, a.poly->terms[i].factors[j]);
        }
    }
    if (a.constant || !a.poly)
        print_coefficient(text, a.constant, !a.poly, false);
}

static bool put_coordinate(void *coordinates, const Atom *atom, Dim *with) {
    if (atom->kind == ATOM_VARIABLE)
        *with = ((const Dim *)coordinates)[atom->variable];
    return atom->kind == ATOM_VARIABLE;
}

Dim dim_at(Dim a, const Dim *coordinates) { return dim_substitute(a, put_coordinate, (void *)coordinates); }
