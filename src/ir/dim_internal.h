// What the files that implement ir/dim.h share.
#pragma once

#include "ir/dim.h"

// An expression with more terms than this is refused. Real models stay below a few dozen.
enum { MAX_TERMS = 256 };

_Noreturn void dim_overflow(void);
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);
// The value of an atom that has operands.
int64_t atom_apply(AtomKind kind, int64_t a, int64_t b);

// Arithmetic on bounds, where INT64_MIN and INT64_MAX stand for no limit.
int64_t bound_add(int64_t a, int64_t b, int64_t unlimited);
int64_t bound_mul(int64_t a, int64_t b);

// Total orders, with results as strcmp's. Atoms go by hash; monomials by degree, highest first, which suits long
// division, and then by their atoms.
int atom_compare(const Atom *a, const Atom *b);
int monomial_compare(const Term *a, const Term *b);
int dim_compare(Dim a, Dim b);

static inline int dim_terms(Dim a) { return a.poly ? a.poly->n_terms : 0; }
// Term number `index` alone.
Dim dim_term(Dim a, int index);
Dim dim_of_atom(const Atom *atom);
// Makes an atom as it is given. At least one operand is not constant.
Dim dim_make_atom(AtomKind kind, Dim a, Dim b, int64_t min, int64_t max);
// Splits a = *quotient * b + *remainder, moving into the quotient each term that b's leading term divides.
void dim_long_division(Dim a, Dim b, Dim *quotient, Dim *remainder);
