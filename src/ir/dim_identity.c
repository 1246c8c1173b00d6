// Telling expressions apart. Their hashes only order them, and give a quick "no".
#include "base/hash.h"
#include "ir/dim_internal.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

uint64_t dim_hash(Dim a) { return hash_word(a.poly ? a.poly->hash : 0, (uint64_t)a.constant); }

// 0 for an atom with operands.
static int leaf_number(const Atom *atom) { return atom->kind == ATOM_SYMBOL ? atom->symbol->id : atom->variable; }

static bool has_operands(const Atom *atom) { return atom->kind != ATOM_SYMBOL && atom->kind != ATOM_VARIABLE; }

// ---- A total order ----

int atom_compare(const Atom *a, const Atom *b) {
    if (a == b)
        return 0;
    if (a->hash != b->hash)
        return ORDER(a->hash, b->hash);
    if (a->kind != b->kind)
        return ORDER(a->kind, b->kind);
    if (!has_operands(a))
        return ORDER(leaf_number(a), leaf_number(b));
    int order = dim_compare(a->a, b->a);
    return order ? order : dim_compare(a->b, b->b);
}

int monomial_compare(const Term *a, const Term *b) {
    int order = b->n_factors - a->n_factors;
    for (int i = 0; i < a->n_factors && !order; i++)
        order = atom_compare(a->factors[i], b->factors[i]);
    return order;
}

static int poly_compare(const Poly *a, const Poly *b) {
    if (a == b)
        return 0;
    if (!a || !b)
        return a ? 1 : -1;
    int order = a->hash != b->hash ? ORDER(a->hash, b->hash) : a->n_terms - b->n_terms;
    for (int i = 0; i < a->n_terms && !order; i++) {
        const Term *x = &a->terms[i], *y = &b->terms[i];
        order = x->coefficient != y->coefficient ? ORDER(x->coefficient, y->coefficient) : monomial_compare(x, y);
    }
    return order;
}

int dim_compare(Dim a, Dim b) {
    return a.constant != b.constant ? ORDER(a.constant, b.constant) : poly_compare(a.poly, b.poly);
}

bool dim_same(Dim a, Dim b) { return dim_compare(a, b) == 0; }

// ---- Keys ----

static Digest compute_digest(const Poly *poly) {
    Key key = {0};
    for (const Term *term = poly->terms; term < poly->terms + poly->n_terms; term++) {
        key_put(&key, (uint64_t)term->coefficient);
        key_put(&key, (uint64_t)term->n_factors);
        for (int i = 0; i < term->n_factors; i++) {
            const Atom *atom = term->factors[i];
            key_put(&key, (uint64_t)leaf_number(atom) << 32 | atom->kind);
            if (has_operands(atom)) {
                key_put_dim(&key, atom->a);
                key_put_dim(&key, atom->b);
            }
        }
    }
    return key_digest(&key);
}

// Most polynomials are never asked for theirs, so it is computed on first use. Threads that race store the same words.
static Digest poly_digest(const Poly *poly) {
    Poly *memo = (Poly *)poly;
    if (!atomic_load_explicit(&memo->has_digest, memory_order_acquire)) {
        Digest digest = compute_digest(poly);
        for (int i = 0; i < COUNT(digest.words); i++)
            atomic_store_explicit(&memo->digest[i], digest.words[i], memory_order_relaxed);
        atomic_store_explicit(&memo->has_digest, true, memory_order_release);
    }
    return (Digest){{memo->digest[0], memo->digest[1]}};
}

DimKey dim_key(Dim a) { return (DimKey){a.constant, a.poly ? poly_digest(a.poly) : (Digest){{0, 0}}}; }

void key_put_dim(Key *key, Dim a) {
    // Nearly all Dims are constants, which take one word. The rest start with a value that is kept for that.
    const int64_t escape = INT64_MIN;
    if (a.poly || a.constant == escape) {
        key_put(key, (uint64_t)escape);
        key_put_digest(key, dim_key(a).poly);
    }
    key_put(key, (uint64_t)a.constant);
}
