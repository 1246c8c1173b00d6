// Raises GELU, however its products and sums are arranged, by expanding them as polynomials.
#include "passes/pass.h"

enum { X_TERMS = 4, GATE_TERMS = 2, MAX_DEPTH = 5, MAX_CONSTANT = 256 };

// The coefficient of x^i * gate^j, where the gate is the erf or the tanh.
typedef struct {
    double of[X_TERMS][GATE_TERMS];
} Polynomial;

static bool is_arithmetic(const Node *node) {
    return node_is_map(node, MAP_ADD) || node_is_map(node, MAP_MUL) || node_is_map(node, MAP_DIV);
}

static bool multiply(const Polynomial *a, const Polynomial *b, Polynomial *product) {
    for (int i = 0; i < X_TERMS * GATE_TERMS; i++)
        for (int j = 0; j < X_TERMS * GATE_TERMS; j++) {
            double term = a->of[i / GATE_TERMS][i % GATE_TERMS] * b->of[j / GATE_TERMS][j % GATE_TERMS];
            int x_power = i / GATE_TERMS + j / GATE_TERMS, gate_power = i % GATE_TERMS + j % GATE_TERMS;
            if (term == 0)
                continue;
            if (x_power >= X_TERMS || gate_power >= GATE_TERMS)
                return false;
            product->of[x_power][gate_power] += term;
        }
    return true;
}

static bool expand(const Node *node, const Node *x, const Node *gate, int depth, Polynomial *result) {
    *result = (Polynomial){0};
    if (node == x || node == gate) {
        result->of[node == x][node == gate] = 1;
        return true;
    }
    // Terms that vanish, cancel or pass through extremes on the way would not do so in the raised function.
    if (uniform_float(node, &result->of[0][0]))
        return fabs(result->of[0][0]) >= 1.0 / MAX_CONSTANT && fabs(result->of[0][0]) <= MAX_CONSTANT;
    Polynomial a, b;
    if (!depth || !is_arithmetic(node) || !expand(node->in[0], x, gate, depth - 1, &a) ||
        !expand(node->in[1], x, gate, depth - 1, &b))
        return false;
    if (node->attrs.map == MAP_ADD) {
        for (int i = 0; i < X_TERMS; i++)
            for (int j = 0; j < GATE_TERMS; j++) {
                if (a.of[i][j] * b.of[i][j] < 0)
                    return false;
                result->of[i][j] = a.of[i][j] + b.of[i][j];
            }
        return true;
    }
    if (node->attrs.map == MAP_DIV) {
        double divisor;
        if (!uniform_float(node->in[1], &divisor))
            return false;
        b.of[0][0] = 1 / divisor;
    }
    return multiply(&a, &b, result);
}

// The constants are written with five digits or more, and then rounded to the model's type.
static double tolerance_of(DType dtype) {
    return dtype == KILN_FLOAT64 ? 1e-15 : dtype == KILN_FLOAT32 ? 1e-5 : dtype == KILN_FLOAT16 ? 1e-3 : 4e-3;
}

static bool matches(const Polynomial *found, const Polynomial *wanted, double tolerance) {
    for (int i = 0; i < X_TERMS; i++)
        for (int j = 0; j < GATE_TERMS; j++)
            if (!(fabs(found->of[i][j] - wanted->of[i][j]) <= tolerance * fabs(wanted->of[i][j])))
                return false;
    return true;
}

static Node *find_gate(Node *node, int depth) {
    if (node_is_map(node, MAP_ERF) || node_is_map(node, MAP_TANH))
        return node;
    Node *gate = NULL;
    // An earlier activation may lie under the first operand, which is x; so the search starts from the second.
    for (int i = 2; i-- > 0 && !gate && depth && is_arithmetic(node);)
        gate = find_gate(node->in[i], depth - 1);
    return gate;
}

// Tries `x`, and the nodes under it, as the argument.
static Node *raise_with(Graph *g, Node *node, const Node *gate, Node *x, int depth) {
    static const double sqrt_half = 0.70710678118654752, tanh_linear = 0.79788456080286536, tanh_cubic = 0.044715;
    bool is_erf = gate->attrs.map == MAP_ERF;
    Polynomial argument = {{{0}, {is_erf ? sqrt_half : tanh_linear}, {0}, {is_erf ? 0 : tanh_linear * tanh_cubic}}},
               found;
    if (expand(gate->in[0], x, NULL, MAX_DEPTH, &found) && matches(&found, &argument, tolerance_of(x->dtype)) &&
        expand(node, x, gate, MAX_DEPTH, &found)) {
        double half = found.of[1][0];
        // These two terms cancel for a negative x, so the least difference between them would grow with x.
        if (matches(&found, &(Polynomial){{{0}, {half, half}}}, 0)) {
            Node *gelu = build_map(g, is_erf ? MAP_GELU : MAP_GELU_TANH, node->dtype, &x);
            return build_binary_with(g, MAP_MUL, gelu, 2 * half);
        }
    }
    Node *raised = NULL;
    for (int i = 0; i < 2 && !raised && depth && is_arithmetic(x); i++)
        raised = raise_with(g, node, gate, x->in[i], depth - 1);
    return raised;
}

// Exporters write x * (1 + erf) * 0.5, whose first product is raised to twice a GELU. Halving that again differs from
// the GELU only where the product overflows float32.
static Node *halved_again(const Node *node) {
    for (int i = 0; i < 2 && node_is_map(node, MAP_MUL); i++) {
        const Node *twice = node->in[i];
        if (constant_is(node->in[1 - i], 0.5) && node_is_map(twice, MAP_MUL) && constant_is(twice->in[1], 2) &&
            (node_is_map(twice->in[0], MAP_GELU) || node_is_map(twice->in[0], MAP_GELU_TANH)))
            return twice->in[0];
    }
    return NULL;
}

static Node *raise_gelu(Graph *g, Node *node, void *argument) {
    enum { GATE_DEPTH = 3, ARGUMENT_DEPTH = 3 };
    const PassContext *context = argument;
    if (context->options.precision != PRECISION_FP32 && halved_again(node))
        return halved_again(node);
    const Node *gate = is_arithmetic(node) ? find_gate(node, GATE_DEPTH) : NULL;
    return gate ? raise_with(g, node, gate, gate->in[0], ARGUMENT_DEPTH) : node;
}

void pass_raise_gelu(Graph *g, const PassContext *context) { graph_rewrite(g, raise_gelu, (void *)context); }
