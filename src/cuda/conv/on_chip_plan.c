// Lays out convolutions on chip: each layer's work among a team's warps, and the tensors in the team's memory.
#include "cuda/conv/on_chip.h"
#include "fuse/views.h"

// A layer's steps are all unrolled, and a thread has room for this many tiles of sums.
enum { MAX_STEPS = 112, MAX_SUM_TILES = 16, MAX_ROW_TILES = 8, MAX_COLUMN_TILES = 8, MAX_STRIDE = 4, ROW_BYTES = 16 };

static int64_t last_size(const Node *node) { return node->shape.dims[node->shape.rank - 1].constant; }

static int64_t window_width(const Node *conv) { return conv->in[1]->shape.dims[conv->shape.rank - 2].constant; }

static int64_t window_rows(const Node *conv) {
    return shape_product(&conv->in[1]->shape, 1, conv->shape.rank - 2).constant;
}

static int64_t steps_of(const Node *conv) {
    return window_rows(conv) * divide_up(window_width(conv) * divide_up(last_size(conv->in[1]), CHUNK), 2);
}

// The window's rows vary fastest. A warp's pixels are rows of the image, so successive steps then read mostly the same
// rows, and the assembler keeps those in registers. In any other order it tries that too, and runs out of them.
bool step_half(const OnChipLayer *layer, int64_t step, int half, int64_t *tap, int64_t *chunk) {
    const int64_t rows = window_rows(layer->conv), width = window_width(layer->conv),
                  along_row = step / rows * 2 + half;
    *tap = step % rows * width + along_row / layer->chunks;
    *chunk = along_row % layer->chunks;
    return along_row < width * layer->chunks;
}

bool conv_fits_on_chip(const Device *device, const Group *group) {
    if (group->kind != GROUP_CONV)
        return false;
    const Node *conv = group->anchor, *x = conv->in[0], *w = conv->in[1];
    const Window *window = conv->attrs.gemm.window;
    for (int axis = 0; axis < window->rank; axis++)
        if (window->stride[axis] > MAX_STRIDE || window->dilation[axis] > INT16_MAX)
            return false;
    return x->dtype == w->dtype && dtype_size(x->dtype) == OPERAND_BYTES &&
           target_multiplies(gpu_target(device), x->dtype) && conv->attrs.gemm.groups == 1 &&
           !conv->attrs.gemm.transposed && window->rank <= MAX_SPATIAL_RANK && w->op == OP_INPUT && w->is_constant &&
           w->n_uses == 1 && dim_is_constant(x->shape.dims[x->shape.rank - 1]) && steps_of(conv) > 0 &&
           steps_of(conv) <= MAX_STEPS;
}

// ---- Work ----

// For one step of one task. The tensor cores and the reads of shared memory only partly overlap.
static double step_cycles(int row_tiles, int column_tiles) {
    const double products = 1.6 * row_tiles * column_tiles, reads = 4.0 * row_tiles + 2.0 * column_tiles;
    return fmax(products, reads) + 0.25 * fmin(products, reads);
}

static void divide_work(OnChipLayer *layer, const OnChipConfig *config) {
    const int64_t rows = divide_up(shape_elements(&layer->pixels).constant, MMA_ROWS);
    const int64_t columns = divide_up(last_size(layer->conv), (int64_t)MMA_COLUMNS * config->column_blocks);
    double best = INFINITY;
    for (int across = 1; across <= MAX_COLUMN_TILES; across *= 2) {
        for (int down = 1; down <= MAX_ROW_TILES && down * across <= MAX_SUM_TILES; down++) {
            const int64_t row_tasks = divide_up(rows, down), column_tasks = divide_up(columns, across);
            const double cycles =
                (double)divide_up(row_tasks * column_tasks, config->team_warps) * step_cycles(down, across);
            if (cycles < best) {
                best = cycles;
                layer->row_tiles = down;
                layer->column_tiles = across;
                layer->row_tasks = (int)row_tasks;
                layer->column_tasks = (int)column_tasks;
            }
        }
    }
}

Dim task_column(const OnChipLayer *layer, Dim quad, int sum) {
    const int run = (int)min_i64(2LL * layer->column_tiles, CHUNK);
    return dim_plus(dim_times(quad, run), sum / run * run * QUAD + sum % run);
}

double on_chip_cycles(const OnChipPlan *plan) {
    const double cycles_per_sum_tile = 4, cycles_per_filled_byte = 1.0 / 48;
    double cycles = 0;
    for (const OnChipLayer *layer = plan->layers.items; layer < plan->layers.items + plan->layers.count; layer++) {
        const int64_t tasks = round_up((int64_t)layer->row_tasks * layer->column_tasks, plan->config->team_warps);
        cycles += (double)tasks * (layer->steps * step_cycles(layer->row_tiles, layer->column_tiles) +
                                   cycles_per_sum_tile * layer->row_tiles * layer->column_tiles);
        if (layer->fill)
            cycles += cycles_per_filled_byte *
                      (double)(shape_elements(&layer->fill->pixels).constant * layer->chunks * ROW_BYTES);
    }
    return cycles;
}

// ---- Memory ----

static Shape pixels_of(const Node *node) {
    Shape pixels = {0};
    for (int axis = 1; axis < node->shape.rank - 1; axis++)
        shape_append(&pixels, node->shape.dims[axis]);
    return pixels;
}

static ResidentTensor *add_resident(OnChipPlan *plan, const Node *node, const Shape *pixels, int layer) {
    if (node->shape.rank < 2 || !shape_is_static(pixels) || !dim_is_constant(node->shape.dims[node->shape.rank - 1]))
        fail(KILN_UNSUPPORTED, "a tensor on chip needs a static size");
    ResidentTensor *resident = NEW(plan->arena, ResidentTensor);
    const int64_t pitch = (divide_up(last_size(node) * dtype_size(node->dtype), ROW_BYTES) | 1) * ROW_BYTES;
    *resident = (ResidentTensor){node, *pixels, pitch, .first_layer = layer, .last_layer = -1};
    VEC_PUSH(plan->arena, &plan->residents, resident);
    return resident;
}

ResidentTensor *on_chip_resident(const OnChipPlan *plan, const Node *node) {
    for (int i = 0; i < plan->residents.count; i++) {
        ResidentTensor *resident = plan->residents.items[i];
        if (resident->node == node && resident != plan->layers.items[resident->first_layer].fill)
            return resident;
    }
    return NULL;
}

static bool gather_address(const OnChipPlan *plan, Formula *formula, const Node *node, const Dim *coordinates,
                           Dim *address) {
    const Node *data = node->in[0];
    Dim in_data[MAX_RANK];
    for (int axis = 0; axis < data->shape.rank; axis++)
        in_data[axis] = formula_index(formula, node, node->in[1 + axis], coordinates, data->shape.dims[axis]);
    for (int i = 0; i < formula->steps.count; i++)
        if (formula->steps.items[i].kind == STEP_BIND)
            return false;
    return on_chip_address(plan, formula, data, in_data, address);
}

static bool concat_address(const OnChipPlan *plan, Formula *formula, const Node *node, const Dim *coordinates,
                           Dim *address) {
    Dim in_piece[MAX_RANK];
    for (int axis = 0; axis < node->shape.rank; axis++)
        in_piece[axis] = coordinates[axis];
    Dim *along = &in_piece[node->attrs.axis];
    for (int i = 0; i < node->n_in; i++) {
        const Dim size = node->in[i]->shape.dims[node->attrs.axis], inside = dim_less(*along, size);
        if (!dim_is(inside, 0))
            return dim_is(inside, 1) && on_chip_address(plan, formula, node->in[i], in_piece, address);
        *along = dim_sub(*along, size);
    }
    return false;
}

bool on_chip_address(const OnChipPlan *plan, Formula *formula, const Node *node, const Dim *coordinates, Dim *address) {
    const ResidentTensor *resident = on_chip_resident(plan, node);
    if (resident) {
        const Dim pixel = index_flatten(resident->pixels.rank, resident->pixels.dims, coordinates + 1);
        const Dim channel = dim_times(coordinates[node->shape.rank - 1], dtype_size(node->dtype));
        *address = dim_plus(dim_add(dim_times(pixel, resident->pitch), channel), resident->at);
        // The sample is the first variable of every formula here.
        const Atom *sample = dim_as_atom(coordinates[0]);
        return sample ? sample->kind == ATOM_VARIABLE && sample->variable == 0
                      : dim_is(coordinates[0], 0) && dim_is(plan->items.dims[0], 1);
    }
    if (node->op == OP_GATHER)
        return gather_address(plan, formula, node, coordinates, address);
    if (node->op == OP_CONCAT)
        return concat_address(plan, formula, node, coordinates, address);
    if (!op_has(node->op, IS_STRIDED))
        return false;
    Dim in_source[MAX_RANK];
    view_source_coordinates(node, coordinates, in_source);
    return on_chip_address(plan, formula, node->in[0], in_source, address);
}

// Whether ldmatrix can read every chunk of channels straight from earlier layers' outputs, as with an upsampled skip
// connection.
static bool is_readable_in_place(const OnChipPlan *plan, const Node *x) {
    Arena *scratch = arena_scratch();
    Formula *formula = formula_create(scratch, plan->group);
    const int last = x->shape.rank - 1;
    Dim coordinates[MAX_RANK], first = {0}, address;
    for (int axis = 0; axis < last; axis++)
        coordinates[axis] = formula_variable(formula, "axis", x->shape.dims[axis]);
    bool is_readable = last_size(x) % CHUNK == 0;
    for (int channel = 0; is_readable && channel < last_size(x); channel++) {
        coordinates[last] = dim_of(channel);
        is_readable = on_chip_address(plan, formula, x, coordinates, &address);
        first = is_readable && channel % CHUNK == 0 ? address : first;
        is_readable = is_readable && dim_divisor(first) % ROW_BYTES == 0 &&
                      dim_same(address, dim_plus(first, channel % CHUNK * OPERAND_BYTES));
    }
    arena_destroy(scratch);
    return is_readable;
}

static void keep_alive(const OnChipPlan *plan, const Node *node, bool *is_seen, int layer) {
    if (is_seen[node->id])
        return;
    is_seen[node->id] = true;
    ResidentTensor *resident = on_chip_resident(plan, node);
    if (resident)
        resident->last_layer = layer;
    for (int i = 0; !resident && i < node->n_in; i++)
        keep_alive(plan, node->in[i], is_seen, layer);
}

static int64_t resident_bytes(const ResidentTensor *resident) {
    return shape_elements(&resident->pixels).constant * resident->pitch;
}

// The lowest place that overlaps no earlier resident that is alive at the same time.
static void place_resident(OnChipPlan *plan, int number) {
    ResidentTensor *resident = plan->residents.items[number];
    resident->at = plan->zero_bytes;
    for (int i = 0; i < number; i++) {
        const ResidentTensor *other = plan->residents.items[i];
        if (other->last_layer >= resident->first_layer && other->at < resident->at + resident_bytes(resident) &&
            resident->at < other->at + resident_bytes(other)) {
            resident->at = other->at + resident_bytes(other);
            i = -1;
        }
    }
    plan->team_bytes = max_i64(plan->team_bytes, resident->at + resident_bytes(resident));
}

// ---- The plan ----

static const Node *own_node(const Group *group, const Group *part, const Node *node) {
    return part == group ? node : chain_node(group, part, node);
}

// Sets a tile's pixels and the grid of tiles, and returns the pixels of the input that one tile reads.
static Shape cut_tiles(OnChipPlan *plan, OnChipLayer *layer) {
    const Window *window = layer->conv->attrs.gemm.window;
    Shape reach = layer->pixels;
    for (int axis = 0; axis < window->rank; axis++) {
        const int64_t size = plan->config->tile[axis];
        shape_append(&plan->items, dim_div_up(layer->pixels.dims[axis], dim_of(size)));
        layer->pixels.dims[axis] = dim_of(size);
        reach.dims[axis] =
            dim_of((size - 1) * window->stride[axis] + (window->size[axis] - 1) * window->dilation[axis] + 1);
    }
    return reach;
}

static void add_layer(OnChipPlan *plan, const Group *part) {
    const int number = plan->layers.count;
    const Node *conv = own_node(plan->group, part, part->anchor), *x = conv->in[0];
    VEC_PUSH(plan->arena, &plan->layers,
             (OnChipLayer){part, conv, conv->in[1]->attrs.index, pixels_of(conv),
                           .chunks = divide_up(last_size(x), CHUNK), .steps = (int)steps_of(conv)});
    OnChipLayer *layer = &plan->layers.items[number];
    if (!number)
        plan->items = SHAPE(conv->shape.dims[0]);
    const Shape input = plan->is_tiled ? cut_tiles(plan, layer) : pixels_of(x);
    if (conv->in[1]->n_uses != 1 || !dim_same(conv->shape.dims[0], plan->items.dims[0]) ||
        !shape_is_static(&layer->pixels))
        fail(KILN_UNSUPPORTED, "layers on chip need their own weights, one batch and a static size");
    divide_work(layer, plan->config);
    layer->weights_at = plan->teams_at;
    plan->teams_at += (int64_t)layer->column_tasks * layer->steps * layer->column_tiles * WEIGHT_TILE_BYTES;
    plan->zero_bytes = max_i64(plan->zero_bytes, layer->chunks * ROW_BYTES);

    if (plan->is_tiled || !is_readable_in_place(plan, x)) {
        layer->fill = add_resident(plan, x, &input, number);
        layer->fill->last_layer = number;
    }
    bool *is_seen = NEW_ARRAY(plan->arena, bool, plan->group->n_nodes);
    for (int port = part->n_inputs; port < part->n_ports; port++)
        keep_alive(plan, own_node(plan->group, part, part->ports[port].node), is_seen, number);
    for (int port = part->n_inputs; !plan->is_tiled && port < part->n_ports; port++) {
        const Node *output = own_node(plan->group, part, part->ports[port].node);
        const Shape pixels = pixels_of(output);
        add_resident(plan, output, &pixels, number);
    }
}

OnChipPlan on_chip_plan(Arena *arena, const Group *group, const OnChipConfig *config) {
    OnChipPlan plan = {arena, group, config, config->tile[0] > 0};
    if (group->kind == GROUP_CONV)
        add_layer(&plan, group);
    for (int i = 0; i < group->n_parts; i++)
        if (group->parts[i]->kind == GROUP_CONV)
            add_layer(&plan, group->parts[i]);

    int kept = 0;
    for (int i = 0; i < plan.residents.count; i++)
        if (plan.residents.items[i]->last_layer >= 0)
            plan.residents.items[kept++] = plan.residents.items[i];
    plan.residents.count = kept;
    for (int i = 0; i < kept; i++)
        place_resident(&plan, i);
    plan.shared_bytes = plan.teams_at + config->teams * plan.team_bytes;
    return plan;
}
