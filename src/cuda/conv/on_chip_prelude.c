// Generates the three functions of each layer of cuda/conv/on_chip.cu.
#include "cuda/conv/on_chip.h"
#include "fuse/views.h"

// A thread has this many vectors of a plain copy in flight at once, and fewer of an input that takes more loads.
enum { FILL_BATCH = 12, FILL_STEPS = 512 };

typedef struct {
    const OnChipPlan *plan;
    const OnChipLayer *layer;
    Formula *formula;
    Dim origin[MAX_RANK]; // the item's first output pixel: its sample, then its position
} LayerWriter;

static Dim resident_index(const LayerWriter *writer, const Node *node, const Dim *coordinates) {
    Dim address;
    if (!on_chip_address(writer->plan, writer->formula, node, coordinates, &address))
        fail(KILN_UNSUPPORTED, "a layer on chip uses another sample");
    return dim_div(address, dim_of(dtype_size(node->dtype)));
}

static Value read_resident(void *writer, Formula *formula, const Node *node, const Dim *coordinates) {
    return formula_load_local(formula, node->dtype, resident_index(writer, node, coordinates));
}

static LayerWriter *begin(Arena *arena, const OnChipPlan *plan, int number) {
    LayerWriter *writer = NEW(arena, LayerWriter);
    *writer = (LayerWriter){plan, &plan->layers.items[number], formula_create(arena, plan->group)};
    index_split(plan->items.rank, plan->items.dims,
                formula_variable(writer->formula, "item", shape_elements(&plan->items)), writer->origin);
    for (int axis = 1; axis < plan->items.rank; axis++)
        writer->origin[axis] = dim_mul(writer->origin[axis], writer->layer->pixels.dims[axis - 1]);
    for (int i = 0; i < plan->residents.count; i++) {
        const ResidentTensor *resident = plan->residents.items[i];
        if (resident->first_layer < number && on_chip_resident(plan, resident->node) == resident)
            formula_intercept(writer->formula, resident->node, read_resident, writer);
    }
    return writer;
}

static const char *named(Prelude *prelude, const char *name, int number) {
    return arena_format(prelude->arena, "%s_%d", name, number);
}

// ---- Filling ----

static void fill_vector(const LayerWriter *writer, Dim vector) {
    const OnChipLayer *layer = writer->layer;
    const ResidentTensor *fill = layer->fill;
    const Window *window = layer->conv->attrs.gemm.window;
    Formula *formula = writer->formula;
    const Dim pixel = dim_div(vector, dim_of(layer->chunks)),
              first = dim_times(dim_mod(vector, dim_of(layer->chunks)), CHUNK);
    formula->guard = dim_less(vector, dim_times(shape_elements(&fill->pixels), layer->chunks));

    Dim coordinates[MAX_RANK] = {writer->origin[0]};
    index_split(window->rank, fill->pixels.dims, pixel, coordinates + 1);
    for (int axis = 0; writer->plan->is_tiled && axis < window->rank; axis++)
        coordinates[1 + axis] =
            dim_add(coordinates[1 + axis], window_position(window, axis, writer->origin[1 + axis], dim_of(0)));
    const Axes padded = (writer->plan->is_tiled ? window_axes(window) : 0) | 1U << (window->rank + 1);
    const Dim row = dim_plus(dim_times(pixel, fill->pitch / OPERAND_BYTES), fill->at / OPERAND_BYTES);
    for (int lane = 0; lane < CHUNK; lane++) {
        const Dim channel = coordinates[window->rank + 1] = dim_plus(first, lane);
        const Value zero = formula_literal(formula, KILN_FLOAT32, (Scalar){0});
        formula_store_local(formula, fill->node, dim_add(row, channel),
                            formula_padded_value(formula, fill->node, coordinates, padded, zero));
    }
}

// Returns how many rounds a team needs.
static int write_fill(Prelude *prelude, const OnChipPlan *plan, int number) {
    const LayerWriter *writer = begin(prelude->arena, plan, number);
    const int64_t threads = (int64_t)plan->config->team_warps * WARP;
    int64_t rounds = 0;
    if (writer->layer->fill) {
        const LayerWriter *sample = begin(prelude->arena, plan, number);
        fill_vector(sample, formula_variable(sample->formula, "vector", dim_of(threads)));
        const int64_t each =
            divide_up(shape_elements(&writer->layer->fill->pixels).constant * writer->layer->chunks, threads);
        rounds = divide_up(each, min_i64(max_i64(FILL_STEPS / sample->formula->steps.count, 1), FILL_BATCH));
        const int64_t batch = divide_up(each, rounds);
        const Dim round = formula_variable(writer->formula, "round", dim_of(rounds));
        const Dim thread = formula_variable(writer->formula, "thread", dim_of(threads));
        for (int64_t i = 0; i < batch; i++)
            fill_vector(writer, dim_add(dim_times(dim_plus(dim_times(round, batch), i), threads), thread));
    }
    prelude_formula(prelude, named(prelude, "fill", number), "Index item, int round, int thread, char *local",
                    writer->formula);
    return (int)rounds;
}

// ---- The rows of the products ----

// Row `row` of a task's tile `tile`, as a pixel within the item. Rows past the end repeat the last pixel.
static Dim locate_row(const OnChipLayer *layer, Dim task, int tile, Dim row, Dim *within) {
    const Dim pixel = dim_add(dim_times(dim_plus(dim_times(task, layer->row_tiles), tile), MMA_ROWS), row);
    const Dim pixels = shape_elements(&layer->pixels);
    index_split(layer->pixels.rank, layer->pixels.dims, dim_min(pixel, dim_plus(pixels, -1)), within);
    return dim_less(pixel, pixels);
}

// The address of one chunk of the depth for an output pixel. Padding reads the zeros at the start of the team's memory.
static Dim chunk_address(const LayerWriter *writer, const Dim *within, int step, int half) {
    const OnChipLayer *layer = writer->layer;
    const Node *x = layer->conv->in[0];
    const Window *window = layer->conv->attrs.gemm.window;
    const Dim *window_sizes = layer->conv->in[1]->shape.dims + 1;
    int64_t flat_tap, chunk;
    if (!step_half(layer, step, half, &flat_tap, &chunk))
        return dim_of(0);
    Dim tap[MAX_RANK], coordinates[MAX_RANK] = {writer->origin[0]}, inside = dim_of(1), address = {0};
    index_split(window->rank, window_sizes, dim_of(flat_tap), tap);
    for (int axis = 0; axis < window->rank; axis++) {
        Dim *position = &coordinates[1 + axis];
        *position = window_position(window, axis, within[axis], tap[axis]);
        if (writer->plan->is_tiled)
            *position = dim_add(*position, window->before[axis]); // the tile has its border
        else
            inside = dim_mul(
                inside, dim_mul(dim_less_equal(dim_of(0), *position), dim_less(*position, x->shape.dims[1 + axis])));
    }
    const int64_t channel = chunk * CHUNK, channel_bytes = channel * OPERAND_BYTES;
    coordinates[window->rank + 1] = dim_of(channel);
    if (layer->fill) {
        const Dim pixel = index_flatten(window->rank, layer->fill->pixels.dims, coordinates + 1);
        address = dim_plus(dim_times(pixel, layer->fill->pitch), layer->fill->at + channel_bytes);
    } else if (!dim_is(inside, 0) && !on_chip_address(writer->plan, writer->formula, x, coordinates, &address)) {
        fail(KILN_UNSUPPORTED, "a layer's input cannot be read in place");
    }
    // Keeping the channel outside the choice leaves one address for each tap, which all its chunks add constants to.
    return dim_select(inside, address, dim_of(channel_bytes));
}

static void write_rows(Prelude *prelude, const OnChipPlan *plan, int number) {
    const LayerWriter *writer = begin(prelude->arena, plan, number);
    const OnChipLayer *layer = writer->layer;
    Formula *formula = writer->formula;
    const Dim task = formula_variable(formula, "task", dim_of(layer->row_tasks));
    const Dim row = formula_variable(formula, "row", dim_of(MMA_ROWS)),
              half = formula_variable(formula, "half", dim_of(2));
    for (int tile = 0; tile < layer->row_tiles; tile++) {
        Dim within[MAX_RANK];
        locate_row(layer, task, tile, row, within);
        for (int step = 0; step < layer->steps; step++) {
            const Dim address =
                dim_select(half, chunk_address(writer, within, step, 1), chunk_address(writer, within, step, 0));
            formula_yield(formula, arena_format(prelude->arena, "rows[%d][%d]", step, tile),
                          formula_from_index(formula, KILN_INT32, address));
        }
    }
    prelude_formula(
        prelude, named(prelude, "rows", number),
        arena_format(prelude->arena, "Index item, int task, int row, int half, int (*rows)[%d]", layer->row_tiles),
        formula);
}

// ---- The epilogue ----

static void store_outputs(const LayerWriter *writer, const Dim *in_domain) {
    const Group *group = writer->plan->group, *part = writer->layer->part;
    for (int output = part->n_inputs; output < part->n_ports; output++) {
        const Node *node = part == group ? NULL : chain_node(group, part, part->ports[output].node);
        if (node && on_chip_resident(writer->plan, node)) {
            Dim coordinates[MAX_RANK];
            formula_output_coordinates(&(Formula){.group = part}, output, in_domain, coordinates);
            formula_store_local(writer->formula, node, resident_index(writer, node, coordinates),
                                formula_value(writer->formula, node, coordinates));
        }
        formula_store_part_output(writer->formula, part, output, in_domain);
    }
}

static void write_finish(Prelude *prelude, const OnChipPlan *plan, int number) {
    enum { HALF_ROWS = MMA_ROWS / 2 };
    const LayerWriter *writer = begin(prelude->arena, plan, number);
    const OnChipLayer *layer = writer->layer;
    const Shape *shape = &layer->conv->shape;
    const int last = shape->rank - 1;
    Formula *formula = writer->formula;
    const Dim row_task = formula_variable(formula, "row_task", dim_of(layer->row_tasks));
    const Dim column_task =
        formula_variable(formula, "column_task", dim_of((int64_t)layer->column_tasks * plan->config->column_blocks));
    const Dim row = formula_variable(formula, "row", dim_of(HALF_ROWS)),
              quad = formula_variable(formula, "quad", dim_of(QUAD));

    for (int half_tile = 0; half_tile < 2 * layer->row_tiles; half_tile++) {
        Dim coordinates[MAX_RANK] = {writer->origin[0]};
        formula->store_guard = locate_row(layer, row_task, half_tile / 2,
                                          dim_plus(row, (int64_t)(half_tile % 2) * HALF_ROWS), coordinates + 1);
        for (int axis = 1; plan->is_tiled && axis < last; axis++) {
            const Dim position = dim_add(coordinates[axis], writer->origin[axis]);
            const bool divides =
                dim_same(dim_mul(plan->items.dims[axis], layer->pixels.dims[axis - 1]), shape->dims[axis]);
            formula->store_guard =
                dim_mul(formula->store_guard, divides ? dim_of(1) : dim_less(position, shape->dims[axis]));
            coordinates[axis] = divides ? position : dim_min(position, dim_plus(shape->dims[axis], -1));
        }
        for (int sum = 0; sum < 2 * layer->column_tiles; sum++) {
            coordinates[last] = dim_add(dim_times(column_task, (int64_t)layer->column_tiles * MMA_COLUMNS),
                                        task_column(layer, quad, sum));
            formula->guard = dim_less(coordinates[last], shape->dims[last]);
            const char *name =
                arena_format(prelude->arena, "sums[%d][%d][%d]", half_tile / 2, sum / 2, half_tile % 2 * 2 + sum % 2);
            formula_provide(formula, layer->conv, formula_given(formula, KILN_FLOAT32, name));
            store_outputs(writer, coordinates);
        }
    }
    prelude_formula_staged(
        prelude, named(prelude, "finish", number), "Index item, int row_task, int column_task, int row, int quad",
        arena_format(prelude->arena, "const float (*sums)[%d][4], char *local", layer->column_tiles), formula);
}

void on_chip_write(Prelude *prelude, const OnChipPlan *plan) {
    Text list = text_create(prelude->arena);
    for (int i = 0; i < plan->layers.count; i++) {
        const OnChipLayer *layer = &plan->layers.items[i];
        const int rounds = write_fill(prelude, plan, i);
        write_rows(prelude, plan, i);
        write_finish(prelude, plan, i);
        text_format(&list, " X(%d, %d, %d, %d, %d, %d, %d, %d, %d)", i, layer->port, (int)layer->weights_at, rounds,
                    layer->steps, layer->row_tiles, layer->column_tiles, layer->row_tasks, layer->column_tasks);
    }
    text_format(&prelude->text, "#define EACH_LAYER(X)%s\n", list.data);
    prelude_type(prelude, "Operand", plan->layers.items[0].conv->in[0]->dtype);
    prelude_dim(prelude, "ITEMS", shape_elements(&plan->items));
    prelude_int(prelude, "TEAM_WARPS", plan->config->team_warps);
    prelude_int(prelude, "TEAMS", plan->config->teams);
    prelude_int(prelude, "COLUMN_BLOCKS", plan->config->column_blocks);
    prelude_int(prelude, "TEAMS_AT", plan->teams_at);
    prelude_int(prelude, "TEAM_BYTES", plan->team_bytes);
    prelude_int(prelude, "ZERO_BYTES", plan->zero_bytes);
}
