// Recurrent layers in float32. Each step is a product with packed weights, and then vector loops for the cell.
//
// Threads take directions and blocks of sequences, and never meet. Where there are too few of those, they share the
// columns of each step's product instead.
#include "base/scalar.h"
#include "cpu/gemm/panels.h"
#include "cpu/interpreter/elementwise.h"
#include "cpu/rnn/rnn.h"

enum { MAX_BLOCK_SEQUENCES = 96 };

// What is held for each sequence, in units of the hidden size. The recalled gates come last.
enum { STATE_H, STATE_C, STATE_SCALED_H, STATE_GATES };
// What a thread holds besides, in the same units. The input's gates come last.
enum { SPARE_PEEPHOLES, SPARE_HIDDEN_BIAS = LSTM_CELL, SPARE_TERM, SPARE_GATES };

// Each direction's weights are packed as one matrix, or as two for a GRU, whose last gate may need the others first.
typedef struct {
    Dim matrix_sizes[2];
    Dim packed_size; // of all directions
    Dim row_size;    // of a sequence's state
    Dim share_size;
    int weights_port;
    bool is_packed_ahead;
} RnnGemmState;

typedef struct {
    RnnSizes layer;
    const RnnGemmState *loaded;
    const Routines *routines;
    const char *packed;
    char *shares;
    int64_t matrix_sizes[2], row_size, share_size;
    int64_t block_sequences, blocks;
    int step_threads;
} RnnGemmRun;

// One direction of some sequences.
typedef struct {
    const RnnGemmRun *run;
    int64_t direction, first, count, hidden;
    float *spare;
    Rows states;
} Team;

static int first_matrix_gates(Cell cell) { return cell == CELL_GRU ? GRU_HIDDEN : cell_gates(cell); }

// ---- Vector steps of a cell ----

static void apply(const Team *team, RoutineName name, float *to, const float *a, const float *b, int64_t count) {
    team->run->routines->block[name](
        (StridedBlock[]){{(char *)to, 0, WORD}, {(char *)a, 0, WORD}, {(char *)b, 0, WORD}}, 1, count);
}

static void apply_number(const Team *team, RoutineName name, float *to, float a, const float *b, int64_t count) {
    team->run->routines->block[name]((StridedBlock[]){{(char *)to, 0, WORD}, {(char *)&a}, {(char *)b, 0, WORD}}, 1,
                                     count);
}

static void activate(const Team *team, int function, float *to, const float *x, int64_t count) {
    const GateFunction *f = &team->run->layer.attrs->functions[team->direction][function];
    if (f->kind == GATE_SIGMOID || f->kind == GATE_TANH) {
        apply(team, f->kind == GATE_TANH ? ROUTINE_TANH : ROUTINE_SIGMOID, to, x, NULL, count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        to[i] = gate_activate(f->kind, f->alpha, f->beta, x[i]);
}

static void open_gates(const Team *team, int function, float *gates, int64_t count) {
    const float clip = team->run->layer.attrs->clip;
    if (clip > 0) {
        apply_number(team, ROUTINE_MAX, gates, -clip, gates, count);
        apply_number(team, ROUTINE_MIN, gates, clip, gates, count);
    }
    activate(team, function, gates, gates, count);
}

static void open_with_peephole(const Team *team, float *gates, int gate, const float *c) {
    const int64_t hidden = team->hidden;
    float *term = team->spare + SPARE_TERM * hidden;
    apply(team, ROUTINE_MUL, term, team->spare + (SPARE_PEEPHOLES + gate) * hidden, c, hidden);
    apply(team, ROUTINE_ADD, gates + gate * hidden, gates + gate * hidden, term, hidden);
    open_gates(team, 0, gates + gate * hidden, hidden);
}

static void step_lstm(const Team *team, float *state, const float *inputs) {
    const int64_t hidden = team->hidden;
    const RnnSizes *layer = &team->run->layer;
    const bool has_peepholes = layer->group->anchor->in[RECURRENCE_PEEPHOLES];
    float *c = state + STATE_C * hidden;
    float *gates = state + STATE_GATES * hidden;
    float *admit = gates + LSTM_INPUT * hidden;
    float *keep = gates + LSTM_FORGET * hidden;
    float *candidate = gates + LSTM_CELL * hidden;
    apply(team, ROUTINE_ADD, gates, gates, inputs, layer->gates * hidden);
    if (has_peepholes) {
        open_with_peephole(team, gates, LSTM_INPUT, c);
        open_with_peephole(team, gates, LSTM_FORGET, c);
    } else {
        open_gates(team, 0, gates, LSTM_CELL * hidden);
    }
    if (layer->attrs->input_forget)
        apply_number(team, ROUTINE_SUB, keep, 1, admit, hidden);
    open_gates(team, 1, candidate, hidden);
    apply(team, ROUTINE_MUL, c, c, keep, hidden);
    apply(team, ROUTINE_MUL, candidate, candidate, admit, hidden);
    apply(team, ROUTINE_ADD, c, c, candidate, hidden);
    if (has_peepholes)
        open_with_peephole(team, gates, LSTM_OUTPUT, c);
    activate(team, 2, candidate, c, hidden);
    apply(team, ROUTINE_MUL, state + STATE_H * hidden, candidate, gates + LSTM_OUTPUT * hidden, hidden);
}

static void reset_gru(const Team *team, float *state, const float *inputs) {
    const int64_t hidden = team->hidden;
    float *gates = state + STATE_GATES * hidden;
    apply(team, ROUTINE_ADD, gates, gates, inputs, GRU_HIDDEN * hidden);
    open_gates(team, 0, gates, GRU_HIDDEN * hidden);
    apply(team, ROUTINE_MUL, state + STATE_SCALED_H * hidden, state + STATE_H * hidden, gates + GRU_RESET * hidden,
          hidden);
}

static void step_gru(const Team *team, float *state, const float *inputs) {
    const int64_t hidden = team->hidden;
    float *h = state + STATE_H * hidden;
    float *gates = state + STATE_GATES * hidden;
    float *candidate = gates + GRU_HIDDEN * hidden;
    apply(team, ROUTINE_ADD, candidate, candidate, team->spare + SPARE_HIDDEN_BIAS * hidden, hidden);
    if (team->run->layer.attrs->linear_before_reset)
        apply(team, ROUTINE_MUL, candidate, candidate, gates + GRU_RESET * hidden, hidden);
    apply(team, ROUTINE_ADD, candidate, candidate, inputs + GRU_HIDDEN * hidden, hidden);
    open_gates(team, 1, candidate, hidden);
    apply(team, ROUTINE_SUB, h, h, candidate, hidden);
    apply(team, ROUTINE_MUL, h, h, gates + GRU_UPDATE * hidden, hidden);
    apply(team, ROUTINE_ADD, h, h, candidate, hidden);
}

static void step_rnn(const Team *team, float *state, const float *inputs) {
    apply(team, ROUTINE_ADD, state + STATE_H * team->hidden, state + STATE_GATES * team->hidden, inputs, team->hidden);
    open_gates(team, 0, state + STATE_H * team->hidden, team->hidden);
}

// ---- Steps of a layer ----

// Row `row` of an input whose rows have `count` elements; zeros if it is absent.
static void read_row(const Team *team, RecurrenceInput which, int64_t row, int64_t count, float *to) {
    const RnnSizes *layer = &team->run->layer;
    const char *data = operand_data(layer->group, layer->call, which);
    if (!data) {
        memset(to, 0, (size_t)count * sizeof(float));
        return;
    }
    const DType dtype = layer->group->anchor->in[which]->dtype;
    convert_elements(team->run->routines, to, KILN_FLOAT32, data + row * count * dtype_size(dtype), dtype, count);
}

// Zeros if `from` is NULL.
static void write_row(const Team *team, RecurrenceResult which, int64_t row, const float *from) {
    const RnnSizes *layer = &team->run->layer;
    const DType dtype = output_type(layer->group, which);
    const size_t size = (size_t)(team->hidden * dtype_size(dtype));
    char *to = (char *)output_data(layer->group, layer->call, which) + (size_t)row * size;
    if (!from) {
        memset(to, 0, size);
        return;
    }
    check_narrowing(team->run->routines, layer->call, layer->group->anchor->results[which], from, team->hidden);
    convert_elements(team->run->routines, to, dtype, from, KILN_FLOAT32, team->hidden);
}

static float *state_of(const Team *team, int64_t sequence, int part) {
    return (float *)rows_at(team->states, sequence, part * team->hidden).data;
}

typedef struct {
    const Routines *routines;
    FloatGemm gemm;
    int64_t panels, tasks;
} Recall;

static void recall_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const Recall *recall = argument;
    const int width = recall->routines->panel_width;
    multiply_packed(recall->routines, &recall->gemm, share_start(recall->panels, recall->tasks, task) * width,
                    min_i64(recall->gemm.columns, share_start(recall->panels, recall->tasks, task + 1) * width));
}

// Multiplies a part of the states by one of the direction's matrices.
static void recall(const Team *team, int matrix, int part) {
    const RnnGemmRun *run = team->run;
    const int first_gates = first_matrix_gates(run->layer.attrs->cell);
    const int64_t columns = (matrix ? 1 : first_gates) * team->hidden;
    const char *packed =
        run->packed + team->direction * (run->matrix_sizes[0] + run->matrix_sizes[1]) + matrix * run->matrix_sizes[0];
    Recall work = {run->routines,
                   {rows_at(team->states, 0, part * team->hidden),
                    packed,
                    team->count,
                    columns,
                    team->hidden,
                    {.out = rows_at(team->states, 0, (STATE_GATES + matrix * first_gates) * team->hidden)}},
                   divide_up(columns, run->routines->panel_width)};
    work.tasks = min_i64(work.panels, run->step_threads);
    parallel_for(run->step_threads, work.tasks, recall_task, &work);
}

static void for_each_sequence(const Team *team, int64_t step, void (*advance)(const Team *, float *, const float *)) {
    const RnnSizes *layer = &team->run->layer;
    const int64_t width = layer->gates * team->hidden;
    const float *all_inputs = operand_data(layer->group, layer->call, RECURRENCE_GATES);
    const bool converts = layer->group->anchor->in[RECURRENCE_GATES]->dtype != KILN_FLOAT32;
    float *converted = team->spare + SPARE_GATES * team->hidden;
    for (int64_t i = 0; i < team->count; i++) {
        const int64_t length = rnn_length(layer, team->first + i);
        const int64_t row = rnn_row(layer, team->direction, team->first + i, step, length);
        if (step < length && converts)
            read_row(team, RECURRENCE_GATES, row, width, converted);
        if (step < length)
            advance(team, state_of(team, i, 0), converts ? converted : all_inputs + row * width);
        if (advance != reset_gru)
            write_row(team, RESULT_Y, row, step < length ? state_of(team, i, STATE_H) : NULL);
    }
}

static void run_block(void *argument, int64_t task, int worker) {
    const RnnGemmRun *run = argument;
    const RnnSizes *layer = &run->layer;
    const Cell cell = layer->attrs->cell;
    const int64_t hidden = layer->hidden;
    char *memory = run->shares + worker * run->share_size;
    Team team = {run, task / run->blocks, task % run->blocks * run->block_sequences, .hidden = hidden};
    team.count = min_i64(run->block_sequences, layer->batch - team.first);
    team.states = (Rows){memory, run->row_size};
    team.spare = (float *)(memory + team.count * run->row_size);
    const int64_t first_state = team.direction * layer->batch + team.first;
    read_row(&team, RECURRENCE_PEEPHOLES, team.direction, LSTM_CELL * hidden, team.spare + SPARE_PEEPHOLES * hidden);
    read_row(&team, RECURRENCE_HIDDEN_BIAS, team.direction, hidden, team.spare + SPARE_HIDDEN_BIAS * hidden);
    for (int64_t i = 0; i < team.count; i++) {
        read_row(&team, RECURRENCE_H, first_state + i, hidden, state_of(&team, i, STATE_H));
        read_row(&team, RECURRENCE_C, first_state + i, hidden, state_of(&team, i, STATE_C));
        memset(state_of(&team, i, STATE_SCALED_H), 0, (size_t)hidden * sizeof(float));
    }
    for (int64_t step = 0; step < layer->steps && !is_cancelled(layer->call); step++) {
        recall(&team, 0, STATE_H);
        if (cell == CELL_GRU) {
            for_each_sequence(&team, step, reset_gru);
            recall(&team, 1, layer->attrs->linear_before_reset ? STATE_H : STATE_SCALED_H);
        }
        for_each_sequence(&team, step, cell == CELL_LSTM ? step_lstm : cell == CELL_GRU ? step_gru : step_rnn);
    }
    for (int64_t i = 0; i < team.count; i++) {
        write_row(&team, RESULT_H, first_state + i, state_of(&team, i, STATE_H));
        if (cell == CELL_LSTM)
            write_row(&team, RESULT_C, first_state + i, state_of(&team, i, STATE_C));
    }
}

static void pack_weights(const Kernel *kernel, const KernelArgs *call, const char *dense, char *packed) {
    const RnnGemmState *loaded = kernel->state;
    const Node *node = kernel->group->anchor;
    const Recurrence *attrs = node->attrs.recurrence;
    const DType dtype = node->in[RECURRENCE_WEIGHTS]->dtype;
    const int64_t hidden = evaluate(call, hidden_size(node));
    const int first_gates = first_matrix_gates(attrs->cell);
    StridedBlock from = {(char *)dense, hidden * dtype_size(dtype), dtype_size(dtype)};
    for (int matrix = 0; matrix < 2 * attrs->directions; matrix++) {
        const int64_t columns = (matrix % 2 ? cell_gates(attrs->cell) - first_gates : first_gates) * hidden;
        pack_floats(routines_of(kernel->device), packed, from, dtype, columns, hidden);
        from.data += columns * from.row_step;
        packed += evaluate(call, loaded->matrix_sizes[matrix % 2]);
    }
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    (void)port;
    pack_weights(kernel, NULL, dense, packed);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const RnnGemmState *loaded = kernel->state;
    RnnGemmRun run = {rnn_sizes_of(kernel->group, call),
                      loaded,
                      routines_of(kernel->device),
                      call->ports[loaded->weights_port],
                      workspace_share(call, 0, 0),
                      {evaluate(call, loaded->matrix_sizes[0]), evaluate(call, loaded->matrix_sizes[1])},
                      evaluate(call, loaded->row_size),
                      evaluate(call, loaded->share_size)};
    const RnnSizes *layer = &run.layer;
    if (!loaded->is_packed_ahead) {
        pack_weights(kernel, call, run.packed, run.shares);
        run.packed = run.shares;
        run.shares += round_up(evaluate(call, loaded->packed_size), CACHE_LINE);
    }
    const double row_ns = (double)run.matrix_sizes[0] / (run.routines->lanes * WORD) * VECTOR_NS;
    const int threads = threads_for(
        kernel->device, row_ns * (double)((layer->batch + WIDE_TILE_ROWS) * layer->steps * layer->directions));
    const int64_t blocks = max_i64(divide_up(layer->batch, MAX_BLOCK_SEQUENCES), divide_up(threads, layer->directions));
    run.block_sequences = max_i64(divide_up(layer->batch, blocks), min_i64(layer->batch, WIDE_TILE_ROWS - 2));
    run.blocks = divide_up(layer->batch, run.block_sequences);
    const int64_t tasks = run.blocks * layer->directions;
    run.step_threads = (int)min_i64(max_i64(1, threads / tasks),
                                    threads_for(kernel->device, row_ns * (double)(run.block_sequences + 2)));
    parallel_for(threads, tasks, run_block, &run);
}

static Dim whole_vectors(Dim floats, int lanes) { return dim_times(dim_div_up(floats, dim_of(lanes)), lanes * WORD); }

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Node *node = kernel->group->anchor;
    const Node *weights = node->in[RECURRENCE_WEIGHTS];
    const Recurrence *attrs = node->attrs.recurrence;
    const Dim hidden = hidden_size(node);
    const int gates = cell_gates(attrs->cell);
    const int first_gates = first_matrix_gates(attrs->cell);
    const int lanes = routines_of(kernel->device)->lanes;
    RnnGemmState *loaded = NEW(kernel->arena, RnnGemmState);
    loaded->matrix_sizes[0] = dim_mul(hidden, whole_vectors(dim_times(hidden, first_gates), lanes));
    loaded->matrix_sizes[1] = dim_mul(hidden, whole_vectors(dim_times(hidden, gates - first_gates), lanes));
    loaded->packed_size = dim_times(dim_add(loaded->matrix_sizes[0], loaded->matrix_sizes[1]), attrs->directions);
    // The extra line keeps the sequences' states out of each other's cache sets.
    loaded->row_size = dim_plus(whole_vectors(dim_times(hidden, STATE_GATES + gates), CACHE_LINE / WORD), CACHE_LINE);
    const Dim sequences = dim_min(node->in[RECURRENCE_GATES]->shape.dims[1], dim_of(MAX_BLOCK_SEQUENCES));
    loaded->share_size = dim_add(dim_mul(sequences, loaded->row_size),
                                 whole_vectors(dim_times(hidden, SPARE_GATES + gates), CACHE_LINE / WORD));
    loaded->weights_port = weights->attrs.index;
    loaded->is_packed_ahead =
        kernel->group->ports[loaded->weights_port].is_constant && loaded->packed_size.constant && !hidden.poly;
    kernel->state = loaded;
    kernel->workspace = workspace_of_shares(dim_of(kernel->device->threads), loaded->share_size);
    if (loaded->is_packed_ahead)
        kernel->packings[loaded->weights_port] = (Packing){
            (size_t)loaded->packed_size.constant, DIGEST_OF(kernel->tactic->name, attrs->cell, hidden.constant)};
    else
        kernel->workspace = dim_add(kernel->workspace, dim_plus(loaded->packed_size, CACHE_LINE));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind == GROUP_RECURRENCE && dtype_compute(group->anchor->in[RECURRENCE_GATES]->dtype) == KILN_FLOAT32)
        propose_time(proposals, recurrence_work(group->anchor) / routines_of(device)->lanes * VECTOR_NS);
}

const Tactic cpu_rnn_gemm = {.name = "rnn.gemm", .propose = propose, .load = load, .pack = pack, .enqueue = enqueue};
