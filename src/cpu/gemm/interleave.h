// The one arrangement of a matrix of narrow weights, for any number of rows and for a gather that is tied to it.
//
// The rows of [N, K] are taken Routines.panel_width at a time. A panel has one unit of each of them, then the next unit
// of each, and so on. A unit is an element, or a word of codes. Zeros fill the last panel, and the codes' last step.
#pragma once

#include "cpu/tactics.h"
#include "fuse/formula.h"

// Whether a product with these weights, which are [N, K] and constant or an OP_DEQUANTIZE, can read them interleaved.
bool can_interleave(const Node *weights);
// Asks for them to be stored interleaved. `weights` is one of the group's nodes.
void interleave_weights(Kernel *kernel, const Node *weights);
// The `pack` of each tactic that does so. Being the same function, it lets them share one copy.
void interleave_pack(const Kernel *kernel, int port, const void *dense, void *packed);

// All but the address.
Interleaved interleaved_input(const Kernel *kernel, const Node *input);
// Makes the formula read one of the kernel's inputs as interleave_pack stores it.
void interleave_intercept(Formula *formula, const Kernel *kernel, int port);
