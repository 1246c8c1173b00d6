// Prints Dims as CUDA.
#pragma once

#include "cuda/codegen/prelude.h"

typedef struct {
    Prelude *prelude;
    // With this, each subexpression is declared once, as a local variable in the prelude's text. Without, it is spelled
    // out.
    Table *declared;
    int n_declared;
} IndexPrinter;

// An expression of type Index, or of i64 if the value may not fit.
const char *index_text(IndexPrinter *printer, Dim dim);
// An expression of type bool, for a Dim that is 0 or 1.
const char *condition_text(IndexPrinter *printer, Dim condition);
