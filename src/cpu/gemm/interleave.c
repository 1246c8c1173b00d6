#include "cpu/gemm/interleave.h"

#include <limits.h>

// Sizes are in bytes.
typedef struct {
    int64_t rows, row_size;
    int64_t width, unit, units; // a panel's rows, and the units of each
} Arrangement;

bool can_interleave(const Node *weights) {
    static_assert(BLOCK_UNIT == STEP_DEPTH / 2, "a block is whole steps");
    if (weights->op == OP_DEQUANTIZE)
        return true;
    return weights->is_constant && weights->shape.rank == 2 && weights->op != OP_BROADCAST &&
           dtype_compute(weights->dtype) == KILN_FLOAT32 && dtype_size(weights->dtype) > 1;
}

// The bits of each code, or 0 if the input does not hold codes.
static int code_bits(const Group *group, const Node *input) {
    for (int i = 0; i < group->n_nodes; i++)
        if (group->nodes[i]->op == OP_DEQUANTIZE && group->nodes[i]->in[DEQUANTIZE_CODES] == input)
            return group->nodes[i]->attrs.format.bits;
    return 0;
}

static Arrangement arrangement_of(const Kernel *kernel, const Node *input) {
    const int bits = code_bits(kernel->group, input), size = dtype_size(input->dtype);
    const int64_t row_size = input->shape.dims[1].constant * size, unit = bits ? WORD : size;
    return (Arrangement){input->shape.dims[0].constant, row_size, routines_of(kernel->device)->panel_width, unit,
                         round_up(row_size, bits ? STEP_DEPTH * bits / CHAR_BIT : unit) / unit};
}

static int64_t panel_size(const Arrangement *arrangement) {
    return arrangement->width * arrangement->units * arrangement->unit;
}

Interleaved interleaved_input(const Kernel *kernel, const Node *input) {
    const Arrangement arrangement = arrangement_of(kernel, input);
    return (Interleaved){.dtype = input->dtype, .unit = arrangement.unit, .panel_size = panel_size(&arrangement)};
}

void interleave_weights(Kernel *kernel, const Node *weights) {
    if (weights->op == OP_DEQUANTIZE) {
        for (int i = 0; i < weights->n_in; i++)
            interleave_weights(kernel, weights->in[i]);
        return;
    }
    const Arrangement arrangement = arrangement_of(kernel, weights);
    Key key = {0};
    KEY_PUT(&key, arrangement.width, arrangement.unit, arrangement.units);
    kernel->packings[weights->attrs.index] = (Packing){
        (size_t)(divide_up(arrangement.rows, arrangement.width) * panel_size(&arrangement)), key_digest(&key)};
}

// ---- Packing ----

typedef struct {
    Arrangement arrangement;
    const char *from;
    char *to;
} Interleaver;

static inline void spread_row(char *to, const char *from, const Arrangement *arrangement, size_t unit) {
    const size_t size = (size_t)arrangement->row_size, whole = size / unit * unit, width = (size_t)arrangement->width;
    for (size_t at = 0; at < whole; at += unit)
        memcpy(to + at * width, from + at, unit);
    if (whole < size)
        memcpy(to + whole * width, from + whole, size - whole);
}

static void interleave_panel(void *argument, int64_t panel, int worker) {
    (void)worker;
    const Interleaver *interleaver = argument;
    const Arrangement arrangement = interleaver->arrangement;
    const int64_t first = panel * arrangement.width;
    char *to = memset(interleaver->to + panel * panel_size(&arrangement), 0, (size_t)panel_size(&arrangement));
    for (int64_t row = first; row < min_i64(first + arrangement.width, arrangement.rows); row++) {
        const char *from = interleaver->from + row * arrangement.row_size;
        // With a constant size, each copy is one move.
        if (arrangement.unit == WORD)
            spread_row(to, from, &arrangement, WORD);
        else if (arrangement.unit == 2)
            spread_row(to, from, &arrangement, 2);
        else
            spread_row(to, from, &arrangement, 1);
        to += arrangement.unit;
    }
}

void interleave_pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    Interleaver interleaver = {arrangement_of(kernel, kernel->group->ports[port].node), dense, packed};
    parallel_for(threads_for(kernel->device, (double)kernel->packings[port].size * MEMORY_NS),
                 divide_up(interleaver.arrangement.rows, interleaver.arrangement.width), interleave_panel,
                 &interleaver);
}

// ---- Formulas ----

static Value read_element(void *argument, Formula *formula, const Node *input, const Dim *at) {
    const Arrangement *arrangement = argument;
    const Dim width = dim_of(arrangement->width), per_unit = dim_of(arrangement->unit / dtype_size(input->dtype));
    const Dim sizes[] = {dim_div_up(dim_of(arrangement->rows), width), dim_of(arrangement->units), width, per_unit};
    const Dim place[] = {dim_div(at[0], width), dim_div(at[1], per_unit), dim_mod(at[0], width),
                         dim_mod(at[1], per_unit)};
    return formula_load(formula, input->attrs.index, index_flatten(COUNT(sizes), sizes, place));
}

void interleave_intercept(Formula *formula, const Kernel *kernel, int port) {
    const Node *input = kernel->group->ports[port].node;
    const Arrangement arrangement = arrangement_of(kernel, input);
    formula_intercept(formula, input, read_element, arena_copy(formula->arena, &arrangement, sizeof arrangement));
}
