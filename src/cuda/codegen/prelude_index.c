#include "cuda/codegen/prelude_index.h"

#include <inttypes.h>

static bool is_wide(const IndexPrinter *printer, Dim dim) {
    return printer->prelude->wide_index || dim_lower_bound(dim) <= INT32_MIN || dim_upper_bound(dim) > INT32_MAX;
}

static const char *type_text(bool wide) { return wide ? "i64" : "i32"; }

static const char *number_text(Arena *arena, int64_t value, bool wide) {
    return value == INT64_MIN ? "(-0x7fffffffffffffffLL - 1)"
                              : arena_format(arena, "%" PRId64 "%s", value, wide ? "LL" : "");
}

// An atom may be a bool, so it is declared apart from the polynomial that is just that atom.
typedef struct {
    DimKey value;
    uint64_t is_atom;
} Declared;

static const char *recall(const IndexPrinter *printer, Declared key) {
    return printer->declared ? table_get(printer->declared, &key, sizeof key) : NULL;
}

static const char *declare(IndexPrinter *printer, Declared key, const char *type, const char *expression) {
    Prelude *prelude = printer->prelude;
    if (!printer->declared)
        return arena_format(prelude->arena, "((%s)(%s))", type, expression);
    char *name = arena_format(prelude->arena, "e%d_", printer->n_declared++);
    text_format(&prelude->text, "    const %s %s = %s;\n", type, name, expression);
    table_put(printer->declared, &key, sizeof key, name);
    return name;
}

static const char *symbol_text(const Prelude *prelude, const Symbol *symbol) {
    for (int i = 0; i < prelude->group->n_symbols; i++)
        if (prelude->group->symbols[i]->id == symbol->id)
            return arena_format(prelude->arena, "%s(args.symbols[%d])",
                                symbol->counts_runs ? "*(const i64 *)"
                                : symbol->is_length ? "read_length"
                                                    : "",
                                i);
    fail(KILN_INTERNAL, "a kernel uses a size that its group does not have");
}

static const char *operation_text(IndexPrinter *printer, const Atom *atom) {
    Arena *arena = printer->prelude->arena;
    const char *a = index_text(printer, atom->a), *b = index_text(printer, atom->b), *function;
    bool is_natural = dim_lower_bound(atom->a) >= 0 && dim_lower_bound(atom->b) >= 0;
    switch (atom->kind) {
    case ATOM_NEGATIVE: return arena_format(arena, "%s < 0", a);
    case ATOM_ZERO: return arena_format(arena, "%s == 0", a);
    case ATOM_DIV: function = is_natural ? "natural_div" : "floor_div"; break;
    case ATOM_MOD: function = is_natural ? "natural_mod" : "floor_mod"; break;
    default: function = atom->kind == ATOM_MIN ? "smaller" : "larger"; break;
    }
    const char *type = type_text(is_wide(printer, atom->a) || is_wide(printer, atom->b));
    return arena_format(arena, "%s((%s)%s, (%s)%s)", function, type, a, type, b);
}

static bool is_condition(const Atom *atom) { return atom->kind == ATOM_NEGATIVE || atom->kind == ATOM_ZERO; }

static const char *atom_text(IndexPrinter *printer, const Atom *atom) {
    if (atom->kind == ATOM_VARIABLE)
        return atom->name;
    const Declared key = {dim_key((Dim){0, atom->alone}), true};
    const char *known = recall(printer, key);
    if (known)
        return known;
    const char *expression = atom->symbol ? symbol_text(printer->prelude, atom->symbol) : operation_text(printer, atom);
    return declare(printer, key, is_condition(atom) ? "bool" : type_text(is_wide(printer, (Dim){0, atom->alone})),
                   expression);
}

static const char *poly_text(IndexPrinter *printer, const Poly *poly) {
    const Declared key = {dim_key((Dim){0, poly}), false};
    const char *known = recall(printer, key);
    if (known)
        return known;
    Arena *arena = printer->prelude->arena;
    bool wide = is_wide(printer, (Dim){0, poly});
    Text sum = text_create(arena);
    for (const Term *term = poly->terms; term < poly->terms + poly->n_terms; term++) {
        text_format(&sum, "%s%s", term == poly->terms ? "" : " + ", number_text(arena, term->coefficient, wide));
        for (int i = 0; i < term->n_factors; i++)
            text_format(&sum, " * (%s)%s", type_text(wide), atom_text(printer, term->factors[i]));
    }
    return declare(printer, key, type_text(wide), sum.data);
}

const char *index_text(IndexPrinter *printer, Dim dim) {
    Arena *arena = printer->prelude->arena;
    const char *constant = number_text(arena, dim.constant, is_wide(printer, dim));
    if (!dim.poly)
        return constant;
    const char *poly = poly_text(printer, dim.poly);
    return dim.constant ? arena_format(arena, "(%s + %s)", poly, constant) : poly;
}

const char *condition_text(IndexPrinter *printer, Dim condition) {
    Arena *arena = printer->prelude->arena;
    if (!condition.poly)
        return condition.constant ? "true" : "false";
    if (condition.constant || condition.poly->n_terms > 1)
        return arena_format(arena, "(%s != 0)", index_text(printer, condition));
    Text all = text_create(arena);
    for (int i = 0; i < condition.poly->terms->n_factors; i++)
        text_format(&all, "%s(bool)%s", i ? " & " : "(", atom_text(printer, condition.poly->terms->factors[i]));
    text_format(&all, ")");
    return all.data;
}
