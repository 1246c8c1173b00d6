#include "cuda/conv/pixel_tiles.h"

#include "fuse/views.h"

enum { MAX_TAPS = 125, MAX_OUTPUTS = 32, MAX_PRODUCTS = 1500, MAX_EARLY_WEIGHTS = 110, BLOCK = 256 };

static int64_t channels_of(const Shape *image) { return image->dims[image->rank - 1].constant; }

static int64_t taps_of(const Node *conv) {
    return conv ? shape_product(&conv->in[1]->shape, 1, conv->shape.rank - 1).constant : 1;
}

bool group_is_depthwise(const Group *group) {
    if (group->kind != GROUP_CONV)
        return false;
    const Node *conv = group->anchor;
    const int last = conv->shape.rank - 1;
    return !conv->attrs.gemm.transposed && dim_is(conv->shape.dims[last], conv->attrs.gemm.groups) &&
           dim_is(conv->in[1]->shape.dims[last], 1) && dtype_accumulator(conv->in[0]->dtype) == KILN_FLOAT32 &&
           taps_of(conv) <= MAX_TAPS;
}

// A tile's extent along an axis of the image: it covers the last two spatial axes.
static int tile_extent(const Shape *image, const PixelTiling *config, int axis) {
    return axis == image->rank - 2 ? config->columns : axis == image->rank - 3 ? config->rows : 1;
}

static Shape tile_grid(const Shape *image, const PixelTiling *config) {
    Shape grid = {0};
    for (int axis = 1; axis < image->rank - 1; axis++)
        shape_append(&grid, dim_div_up(image->dims[axis], dim_of(tile_extent(image, config, axis))));
    return grid;
}

static int64_t channel_blocks(const Shape *image, const PixelTiling *config) {
    return channels_of(image) / config->width / config->channel_threads;
}

Dim pixel_tiles_parts(const Shape *image, const PixelTiling *config) {
    const Shape grid = tile_grid(image, config);
    return dim_div_up(shape_elements(&grid), dim_of(config->pixel_threads));
}

Dim pixel_tiles_blocks(const Shape *image, const PixelTiling *config) {
    return dim_times(dim_mul(image->dims[0], pixel_tiles_parts(image, config)), channel_blocks(image, config));
}

// ---- The formula ----

// Neighbouring pixels ask for the same inputs and weights, which are loaded once since equal steps are shared.
static Value convolve(Formula *formula, const Node *conv, const Dim *coordinates) {
    const Window *window = conv->attrs.gemm.window;
    const Value zero = formula_literal(formula, KILN_FLOAT32, (Scalar){0});
    const Dim channel = coordinates[window->rank + 1];
    Value sum = zero;
    for (int64_t tap = 0; tap < taps_of(conv); tap++) {
        Dim in_x[MAX_RANK] = {coordinates[0]}, in_w[MAX_RANK] = {channel};
        index_split(window->rank, conv->in[1]->shape.dims + 1, dim_of(tap), in_w + 1);
        for (int axis = 0; axis < window->rank; axis++)
            in_x[1 + axis] = window_position(window, axis, coordinates[1 + axis], in_w[1 + axis]);
        in_x[window->rank + 1] = channel;
        const Value factors[] = {formula_padded_value(formula, conv->in[0], in_x, window_axes(window), zero),
                                 formula_value(formula, conv->in[1], in_w)};
        const Value product = formula_map(formula, MAP_MUL, KILN_FLOAT32, factors);
        sum = tap ? formula_map(formula, MAP_ADD, KILN_FLOAT32, (Value[]){sum, product}) : product;
    }
    return sum;
}

// Returns what the element adds to its channel's sum. A pixel past the edge is finished as the last one, and not
// stored.
static Value make_element(Formula *formula, const PixelWork *work, const Dim *coordinates, Dim is_real) {
    const Shape *image = work->image;
    if (work->conv)
        formula_provide(formula, work->conv, convolve(formula, work->conv, coordinates));
    Dim clamped[MAX_RANK];
    memcpy(clamped, coordinates, sizeof clamped);
    for (int axis = 1; axis < image->rank - 1; axis++) {
        is_real = dim_mul(is_real, dim_less(coordinates[axis], image->dims[axis]));
        clamped[axis] = dim_min(coordinates[axis], dim_plus(image->dims[axis], -1));
    }
    formula->store_guard = is_real;
    const Value value = work->finish(work, formula, clamped),
                zero = formula_literal(formula, KILN_FLOAT32, (Scalar){0});
    if (!work->sums_pixels)
        return zero;
    return formula_map(formula, MAP_SELECT, KILN_FLOAT32,
                       (Value[]){formula_from_index(formula, KILN_BOOL, is_real), value, zero});
}

static Formula *tile_formula(Arena *arena, const PixelWork *work, const PixelTiling *config) {
    const Shape *image = work->image, grid = tile_grid(image, config);
    const int width = config->width, last = image->rank - 1;
    Formula *formula = formula_create(arena, work->group);
    Dim corner[MAX_RANK] = {formula_variable(formula, "sample", image->dims[0])};
    index_split(grid.rank, grid.dims, formula_variable(formula, "tile", shape_elements(&grid)), corner + 1);
    for (int axis = 1; axis < last; axis++)
        corner[axis] = dim_times(corner[axis], tile_extent(image, config, axis));
    corner[last] = dim_times(formula_variable(formula, "vector", dim_of(channels_of(image) / width)), width);
    const Dim is_real = formula_variable(formula, "is_real", dim_of(2));

    Value *sums = NEW_ARRAY(arena, Value, width);
    for (int pixel = 0; pixel < config->rows * config->columns; pixel++) {
        for (int lane = 0; lane < width; lane++) {
            Dim coordinates[MAX_RANK];
            memcpy(coordinates, corner, sizeof corner);
            coordinates[last - 2].constant += pixel / config->columns;
            coordinates[last - 1].constant += pixel % config->columns;
            coordinates[last].constant += lane;
            const Value value = make_element(formula, work, coordinates, is_real);
            sums[lane] = pixel ? formula_map(formula, MAP_ADD, KILN_FLOAT32, (Value[]){sums[lane], value}) : value;
        }
    }
    for (int lane = 0; work->sums_pixels && lane < width; lane++)
        formula_yield(formula, arena_format(arena, "sums[%d]", lane), sums[lane]);
    return formula;
}

void pixel_tiles_write(Prelude *prelude, const PixelWork *work, const PixelTiling *config) {
    const Shape grid = tile_grid(work->image, config);
    prelude_int(prelude, "WIDTH", config->width);
    prelude_int(prelude, "CHANNEL_THREADS", config->channel_threads);
    prelude_int(prelude, "PIXEL_THREADS", config->pixel_threads);
    prelude_int(prelude, "EARLY_CONSTANTS", config->early_constants);
    prelude_int(prelude, "CHANNEL_BLOCKS", channel_blocks(work->image, config));
    prelude_int(prelude, "SUMS_PIXELS", work->sums_pixels);
    prelude_dim(prelude, "TILES", shape_elements(&grid));
    prelude_dim(prelude, "PARTS", pixel_tiles_parts(work->image, config));
    prelude_formula_staged(prelude, "make_tile", "Index sample, Index tile, int vector, bool is_real", "float *sums",
                           tile_formula(prelude->arena, work, config));
}

// ---- Proposals ----

static int64_t inputs_of_tile(const PixelWork *work, const PixelTiling *config) {
    int64_t inputs = 1;
    for (int axis = 1; axis < work->image->rank - 1; axis++) {
        const Window *window = work->conv ? work->conv->attrs.gemm.window : NULL;
        const int64_t extent = tile_extent(work->image, config, axis), size = window ? window->size[axis - 1] : 1;
        inputs *= window ? min_i64(extent * size, (extent - 1) * window->stride[axis - 1] +
                                                      (size - 1) * window->dilation[axis - 1] + 1)
                         : extent;
    }
    return inputs;
}

// Splits a block so that its threads cover whole sectors of channels, and few of them are left without a tile.
static void shape_block(const Device *device, const Shape *image, PixelTiling *config) {
    const Shape grid = tile_grid(image, config);
    const int64_t vectors = channels_of(image) / config->width, tiles = max_i64(dim_typical(shape_elements(&grid)), 1);
    const bool is_scarce =
        vectors * tiles * dim_typical(image->dims[0]) < (int64_t)BLOCK * gpu_target(device)->multiprocessors;
    const int block = is_scarce ? BLOCK / 2 : BLOCK;
    double best = 0;
    for (int across = 1; across <= min_i64(vectors, block); across++) {
        if (vectors % across)
            continue;
        const int64_t parts = divide_up(tiles, block / across), down = divide_up(tiles, parts);
        const int64_t span = (int64_t)across * config->width;
        const double busy = (double)(tiles * across) / (double)(parts * round_up(across * down, WARP));
        const double coalesced = across == vectors ? 1 : (double)span / (double)(span + (span % 16 ? 16 : 2));
        // A block's pixels share their inputs through L1, and each part is more for a gate to add up.
        const double shared = 1 / (1 + 1 / (double)down + 0.002 * (double)min_i64(parts, 64));
        const double score = busy * coalesced * shared * fmin(1, (double)(across * down + WARP) / block);
        if (score > best) {
            best = score;
            config->channel_threads = across;
            config->pixel_threads = (int)down;
        }
    }
}

static double estimate_us(const Device *device, const PixelWork *work, const PixelTiling *config) {
    const double width = config->width, taps = (double)taps_of(work->conv);
    const double outputs = width * config->rows * config->columns;
    const double loads = (double)inputs_of_tile(work, config) + taps;
    const double instructions = 60 + outputs * (taps + 8) + loads * (1.5 * width + 2);
    const double warps = (double)dim_typical(pixel_tiles_blocks(work->image, config)) *
                         (double)divide_up(pixel_tiles_threads(config), WARP) / gpu_target(device)->multiprocessors;
    // Four schedulers issue for a multiprocessor, and a warp by itself gets an instruction every other cycle.
    const double busy_us = instructions * fmax(warps / 4, 2) / gpu_target(device)->cycles_per_us,
                 memory_us = group_memory_us(device, work->group);
    return fmax(busy_us, memory_us) + fmin(busy_us, memory_us) / 2;
}

void pixel_tiles_propose(const Device *device, const PixelWork *work, Proposals *proposals, int count) {
    static const int tiles[][2] = {{1, 1}, {1, 2}, {2, 2}, {1, 4}, {2, 4}, {1, 7}, {2, 7}, {4, 4}};
    const Shape *image = work->image;
    const int widest = dividing_width(image->dims[image->rank - 1], (int)min_i64(group_vector_width(work->group), 8));
    for (int width = widest; width >= max_i64(widest / 4, 1); width /= 2) {
        for (int i = 0; i < COUNT(tiles); i++) {
            const int outputs = width * tiles[i][0] * tiles[i][1];
            if ((tiles[i][0] > 1 && image->rank < 4) || outputs > MAX_OUTPUTS ||
                (i && outputs * taps_of(work->conv) > MAX_PRODUCTS))
                continue;
            PixelTiling config = {width, tiles[i][0], tiles[i][1]};
            shape_block(device, image, &config);
            config.early_constants =
                width * taps_of(work->conv) <= MAX_EARLY_WEIGHTS &&
                dim_typical(pixel_tiles_blocks(image, &config)) <= 2LL * gpu_target(device)->multiprocessors;
            PROPOSE(proposals, config, estimate_us(device, work, &config));
        }
    }
    proposals_keep_best(proposals, 0, count, NULL);
}

void pixel_tiles_describe(const Config *opaque, Text *text) {
    const PixelTiling *config = &CONFIG_READ(PixelTiling, opaque);
    text_format(text, "%dx%dx%d a thread, %dx%d threads", config->rows, config->columns, config->width,
                config->pixel_threads, config->channel_threads);
}
