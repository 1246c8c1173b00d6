// Integer expressions: the sizes of tensors, and the index arithmetic inside kernels.
//
// A Dim is a constant plus a polynomial over atoms, in a canonical form, so equal expressions compare equal and
// Dims that differ by a constant share their polynomial. Only very long products are not multiplied out. Arithmetic
// that overflows fails with KILN_UNSUPPORTED. Making Dims allocates and is safe from any thread; evaluating them does
// not allocate.
#pragma once

#include "base/key.h"
#include "base/text.h"

#include <stdatomic.h>

typedef struct DimPool DimPool;
typedef struct Poly Poly;

typedef struct {
    int64_t constant;
    const Poly *poly; // NULL if the Dim is just the constant
} Dim;

// A size that is known only when running. Its value is at `id` in a context's array of symbol values.
typedef struct Symbol {
    int id;
    const char *name;     // for messages only: it may come from the model
    int64_t min, max;     // INT64_MIN and INT64_MAX for no limit
    int64_t typical;      // the value to tune for
    bool is_guessed;      // no profile gave that value, or limits the size
    struct Node *definer; // the node that sets it during a run; NULL if it is known before the run
    bool counts_runs;     // it is no size, and a GPU's kernels read it from memory, so that a replay sees it change
    bool is_length;       // it changes as state grows, and kernels may read it from the device; see runtime/lengths.c
    bool is_capacity;     // it is the rows that a state's buffer has room for, which the context sets
    Digest family;        // the same for sizes that the model gives one name, though they may differ; else zeros
    Dim joint;            // the result of broadcasting it against a size with the same `joint`; or the constant 0
    VEC(const struct Symbol *) operands; // if it is such a result, and no input's size: it is the first that is not 1
} Symbol;

static inline bool symbol_has_namesakes(const Symbol *symbol) { return !digest_same(symbol->family, (Digest){0}); }

static inline bool symbols_are_namesakes(const Symbol *a, const Symbol *b) {
    return a && b && symbol_has_namesakes(a) && digest_same(a->family, b->family);
}

typedef enum {
    ATOM_SYMBOL,
    ATOM_VARIABLE, // an index inside a kernel, from 0 to below `a`
    ATOM_DIV,      // a / b, rounded down; 0 if b is 0
    ATOM_MOD,      // a - a / b * b
    ATOM_MIN,
    ATOM_MAX,
    ATOM_NEGATIVE, // 1 if a < 0, else 0
    ATOM_ZERO,     // 1 if a == 0, else 0
} AtomKind;

typedef struct {
    AtomKind kind;
    Dim a, b;
    Symbol *symbol;   // ATOM_SYMBOL
    int variable;     // ATOM_VARIABLE: its number in its pool, from 0
    const char *name; // ATOM_VARIABLE: its name in generated code
    int64_t min, max;
    uint64_t hash;
    const Poly *alone; // the polynomial that is just this atom
    int weight;        // how many atoms it has, written out
    bool has_variables;
} Atom;

enum { MAX_FACTORS = 48 };

typedef struct {
    int64_t coefficient;
    int n_factors;
    const Atom *const *factors;
} Term;

struct Poly {
    int n_terms;
    const Term *terms;
    int64_t min, max;
    uint64_t hash;
    DimPool *pool;
    int weight;
    bool has_variables;
    atomic_bool has_digest;
    _Atomic uint64_t digest[2];
};

// An expression lives in the newest pool among those of its operands. A kernel's variables get a pool of their own,
// so that its index arithmetic is freed with it.
DimPool *dim_pool_create(Arena *arena);
// The symbol's limits must be final, and it must outlive the pool.
Dim dim_symbol(DimPool *pool, Symbol *symbol);
// A new variable. If `extent` is the constant 1 this gives the constant 0, but still takes a number.
Dim dim_variable(DimPool *pool, const char *name, Dim extent);
int dim_pool_variables(const DimPool *pool);

static inline Dim dim_of(int64_t value) { return (Dim){value, NULL}; }
static inline bool dim_is_constant(Dim a) { return !a.poly; }
static inline bool dim_is(Dim a, int64_t value) { return !a.poly && a.constant == value; }
static inline bool dim_has_variables(Dim a) { return a.poly && a.poly->has_variables; }

Dim dim_add(Dim a, Dim b);
Dim dim_sub(Dim a, Dim b);
Dim dim_mul(Dim a, Dim b);
Dim dim_div(Dim a, Dim b); // rounds down
Dim dim_div_up(Dim a, Dim b);
Dim dim_mod(Dim a, Dim b); // has b's sign
Dim dim_min(Dim a, Dim b);
Dim dim_max(Dim a, Dim b);
static inline Dim dim_plus(Dim a, int64_t b) { return dim_add(a, dim_of(b)); }
static inline Dim dim_times(Dim a, int64_t b) { return dim_mul(a, dim_of(b)); }
static inline Dim dim_negated(Dim a) { return dim_times(a, -1); }

// Conditions are 0 or 1, and dim_mul is their "and".
Dim dim_less(Dim a, Dim b);
Dim dim_less_equal(Dim a, Dim b);
Dim dim_equals(Dim a, Dim b);
Dim dim_not(Dim condition);
Dim dim_select(Dim condition, Dim if_true, Dim if_false);

// Whether the two are the same expression. False does not mean that their values differ.
bool dim_same(Dim a, Dim b);
bool dim_provably_differ(Dim a, Dim b);
int64_t dim_lower_bound(Dim a); // INT64_MIN if there is none
int64_t dim_upper_bound(Dim a); // INT64_MAX if there is none
// A number that always divides `a`, as large as can be seen; 0 if `a` is 0.
int64_t dim_divisor(Dim a);
uint64_t dim_hash(Dim a);

// An expression's identity, for tables. It has no padding, and is the same in every process.
typedef struct {
    int64_t constant;
    Digest poly; // zeros for a constant
} DimKey;

DimKey dim_key(Dim a);
void key_put_dim(Key *key, Dim a);

// The atom, if `a` is nothing more than one; else NULL.
const Atom *dim_as_atom(Dim a);
// The symbol, if `a` is nothing more than one; else NULL.
Symbol *dim_as_symbol(Dim a);
// Calls `visit` for each symbol and variable in `a`, perhaps more than once.
void dim_visit(Dim a, void (*visit)(void *argument, const Atom *atom), void *argument);
// Whether `test` holds for any of those.
bool dim_any(Dim a, bool (*test)(const void *argument, const Atom *atom), const void *argument);
// Whether a run has to start before `a` is known.
bool dim_needs_run(Dim a);
bool dim_has_lengths(Dim a);
bool dim_uses(Dim a, Dim variable);
// Whether a = *base + *stride * variable, where neither part uses the variable.
bool dim_linear_in(Dim a, Dim variable, Dim *base, Dim *stride);
// Joins x / n * n + x % n back into x, which splitting an index and flattening it again leaves behind.
Dim dim_recombine(Dim a);
// `a` with each symbol and variable replaced by what `replace` returns, or kept if that returns false.
Dim dim_substitute(Dim a, bool (*replace)(void *argument, const Atom *atom, Dim *with), void *argument);
// `a` with each variable replaced by the coordinate of its number.
Dim dim_at(Dim a, const Dim *coordinates);

// `variables` may be NULL if `a` has none. Fails if the value overflows.
int64_t dim_eval(Dim a, const int64_t *symbols, const int64_t *variables);
// The same for a size, but it returns false instead of failing.
bool dim_try_eval(Dim a, const int64_t *symbols, int64_t *value);
// The value with each symbol at its typical value.
int64_t dim_typical(Dim a);
// For people: with the symbols' names.
void dim_print(Text *text, Dim a);
