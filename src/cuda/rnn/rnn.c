#include "cuda/rnn/rnn.h"

#include <float.h>

enum { START_THREADS = 256 };

RnnLayer rnn_layer_of(const Group *group) {
    static const int gates[] = {[CELL_RNN] = 1, [CELL_GRU] = 3, [CELL_LSTM] = 4};
    const Recurrence *attributes = group->anchor->attrs.recurrence;
    const Node *inputs = group->anchor->in[RECURRENCE_GATES];
    return (RnnLayer){.group = group,
                      .attributes = attributes,
                      .steps = inputs->shape.dims[0],
                      .sequences = inputs->shape.dims[1],
                      .hidden = group->anchor->in[RECURRENCE_WEIGHTS]->shape.dims[2],
                      .directions = attributes->directions,
                      .gates = gates[attributes->cell],
                      .turns = attributes->cell == CELL_GRU && !attributes->linear_before_reset ? 2 : 1,
                      .compute = dtype_compute(inputs->dtype)};
}

static const Node *optional_input(const RnnLayer *layer, RecurrenceInput input) {
    const Node *anchor = layer->group->anchor;
    return (int)input < anchor->n_in ? anchor->in[input] : NULL;
}

// What is absent is read and written by functions that do nothing.
static void define_tensors(Prelude *prelude, const RnnLayer *layer) {
    static const char *const readers[RECURRENCE_INPUTS] = {"read_gate",       "read_weight", "read_initial_h",
                                                           "read_initial_c",  "read_length", "read_peephole",
                                                           "read_hidden_bias"};
    static const char *const writers[] = {"write_y", "write_last_h", "write_last_c"};
    static const char *const nothing = "template <typename T> DEVICE void %s(const Args &, Index, const T &) {}\n";
    for (RecurrenceInput input = 0; input < RECURRENCE_INPUTS; input++) {
        if (optional_input(layer, input))
            prelude_reader(prelude, readers[input], optional_input(layer, input));
        else
            text_format(&prelude->text, nothing, readers[input]);
    }
    for (int i = 0; i < COUNT(writers); i++) {
        if (layer->group->n_inputs + i < layer->group->n_ports)
            prelude_writer(prelude, writers[i], layer->group->n_inputs + i);
        else
            text_format(&prelude->text, nothing, writers[i]);
    }
}

// As a literal that is exact, and finite.
static const char *float_literal(Arena *arena, float value) {
    return arena_format(arena, "%af", (double)fmaxf(fminf(value, FLT_MAX), -FLT_MAX));
}

static void define_functions(Prelude *prelude, const RnnLayer *layer) {
    Text *text = &prelude->text;
    text_format(text, "struct GateFunction { int kind; float alpha, beta; };\n#define GATE_FUNCTIONS {");
    for (int direction = 0; direction < 2; direction++) {
        text_format(text, "{");
        for (int i = 0; i < 3; i++) {
            const GateFunction *function = &layer->attributes->functions[direction % layer->directions][i];
            text_format(text, "{%d, %s, %s},", (int)function->kind, float_literal(prelude->arena, function->alpha),
                        float_literal(prelude->arena, function->beta));
        }
        text_format(text, "},");
    }
    text_format(text, "}\n#define CLIP %s\n", float_literal(prelude->arena, layer->attributes->clip));
}

Prelude rnn_prelude(Arena *arena, const RnnLayer *layer, const Exchange *exchange) {
    const Group *group = layer->group;
    const Recurrence *attributes = layer->attributes;
    Prelude prelude = prelude_create(arena, group);
    define_tensors(&prelude, layer);
    define_functions(&prelude, layer);
    prelude_type(&prelude, "Value", layer->compute);
    prelude_type(&prelude, "Operand", exchange->operand);
    prelude_dim(&prelude, "STEPS", layer->steps);
    prelude_dim(&prelude, "SEQUENCES", layer->sequences);
    prelude_dim(&prelude, "HIDDEN", layer->hidden);
    prelude_dim(&prelude, "PITCH", exchange->pitch);
    prelude_int(&prelude, "CHUNK", exchange->chunk);
    prelude_int(&prelude, "KEEPS_CELLS_IN_MEMORY", exchange->in_memory);
    prelude_int(&prelude, "START_THREADS", START_THREADS);
    prelude_int(&prelude, "CELL", attributes->cell);
    prelude_int(&prelude, "TURNS", layer->turns);
    prelude_int(&prelude, "DIRECTIONS", layer->directions);
    prelude_int(&prelude, "REVERSED", attributes->reverse[0] | attributes->reverse[layer->directions - 1] << 1);
    prelude_int(&prelude, "INPUT_FORGET", attributes->input_forget);
    prelude_int(&prelude, "HAS_INITIAL_H", optional_input(layer, RECURRENCE_H) != NULL);
    if (group->anchor->overflow_check && exchange->operand == KILN_FLOAT16 && optional_input(layer, RECURRENCE_H))
        prelude_int(&prelude, "NARROWED_NODE", group->anchor->id);
    prelude_int(&prelude, "HAS_LENGTHS", optional_input(layer, RECURRENCE_LENGTHS) != NULL);
    prelude_int(&prelude, "HAS_PEEPHOLES", optional_input(layer, RECURRENCE_PEEPHOLES) != NULL);
    prelude_int(&prelude, "HAS_NARROW_RESULTS", dtype_size(group->ports[group->n_inputs].node->dtype) <= 2);
    prelude_int(&prelude, "IS_DOUBLE", layer->compute == KILN_FLOAT64);
    return prelude;
}

CellMemory cell_memory_load(Kernel *kernel, GpuModule *module, const Exchange *exchange, uint32_t counters) {
    const RnnLayer layer = rnn_layer_of(kernel->group);
    const Dim rows = dim_times(dim_div_up(layer.sequences, dim_of(exchange->chunk)), exchange->chunk);
    const Dim cells = dim_times(dim_mul(layer.sequences, layer.hidden), layer.directions);
    CellMemory memory = {.published_elements = dim_mul(rows, exchange->pitch),
                         .counters = counters,
                         .start_cells = gpu_function(module, "start_cells", 0)};
    const int64_t both_turns_bytes = (int64_t)2 * layer.directions * dtype_size(exchange->operand);
    memory.published_at = workspace_take(&kernel->workspace, dim_times(memory.published_elements, both_turns_bytes));
    memory.cells_at = workspace_take(&kernel->workspace, dim_times(cells, (int64_t)2 * dtype_size(layer.compute)));
    memory.arrivals_at = workspace_take(&kernel->workspace, dim_of(counters * (int64_t)sizeof(uint32_t)));
    return memory;
}

Memory cell_memory_start(const CellMemory *memory, const Kernel *kernel, const KernelArgs *call) {
    Memory started = {workspace_at(call, memory->cells_at), workspace_at(call, memory->published_at),
                      workspace_at(call, memory->arrivals_at), memory->counters};
    const GpuGrid grid = {.blocks = {divide_up(size_in(call, memory->published_elements), START_THREADS),
                                     kernel->group->anchor->attrs.recurrence->directions},
                          .threads = START_THREADS};
    LAUNCH_WITH(kernel, call, memory->start_cells, grid, &started);
    return started;
}
