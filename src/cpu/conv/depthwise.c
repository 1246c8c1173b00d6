// Convolution whose groups would leave a product's vectors partly empty: depthwise, with one filter or several for each
// channel, and in groups of 2, 4 or 8 channels.
#include "cpu/conv/sliding.h"

// Up to this many products of bytes add up exactly in a float.
enum { MAX_INTEGER_DEPTH = (1 << 24) / (UINT8_MAX * UINT8_MAX) };

static bool spec_of(const Device *device, const Group *group, SlidingSpec *spec) {
    const Routines *routines = routines_of(device);
    Arithmetic arithmetic;
    if (group->kind != GROUP_CONV || group->anchor->attrs.gemm.transposed || !can_pack_ahead(group, 1) ||
        !arithmetic_for(routines, group->anchor->in[0]->dtype, group->anchor->in[1]->dtype, &arithmetic))
        return false;
    const Geometry geometry = geometry_of(group);
    if (geometry.channels.poly || geometry.columns.poly)
        return false;
    const int64_t size = geometry.channels.constant, columns = geometry.columns.constant;
    *spec = (SlidingSpec){
        .geometry = geometry_as_one_group(geometry),
        .longest_run = size == 1 ? MAX_RUN_TAPS : SHORT_RUN_TAPS,
        .group = (int)size,
        .multiplier = size == 1 ? columns : 1,
        .weights_port = operand_view(group, 1).port,
        .weights_step = round_up(geometry.groups * columns, routines->lanes) * WORD,
    };
    for (int bits = 0; bits <= MAX_GROUP_BITS; bits++)
        if (size == 1 << bits && columns == size)
            spec->routine = routines->convolve_groups[bits];
    if (size == 1 && columns > 1 && columns <= MAX_LANES && geometry.groups > 1)
        spec->routine = routines->convolve_repeated;
    return spec->routine && (dtype_is_float(geometry.dtype) || geometry.taps * size <= MAX_INTEGER_DEPTH);
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const SlidingSpec *spec = kernel->state;
    const DType dtype = kernel->group->ports[port].node->dtype;
    const int64_t depth = spec->geometry.taps * spec->group, columns = spec->geometry.columns.constant;
    const Arithmetic floats = float_arithmetic(routines_of(kernel->device));
    const Rows panel = {packed, spec->weights_step};
    pack_panel(&floats, panel, (StridedBlock){(char *)dense, depth * dtype_size(dtype), dtype_size(dtype)}, dtype,
               columns, depth);
    // A tap's row r has the weights for input r of each group, which belong in the row for the partner c ^ r.
    for (int64_t row = 0; spec->group > 1 && row < depth; row++) {
        for (int64_t column = 0; column < columns; column++) {
            float *own = (float *)rows_at(panel, row, column).data;
            float *other = (float *)rows_at(panel, row ^ (column % spec->group), column).data;
            const float weight = *own;
            if (own < other) {
                *own = *other;
                *other = weight;
            }
        }
    }
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    SlidingSpec spec = {0};
    spec_of(kernel->device, kernel->group, &spec);
    sliding_load(kernel, &spec);
    kernel->packings[spec.weights_port] = (Packing){(size_t)(spec.weights_step * spec.geometry.taps * spec.group),
                                                    DIGEST_OF(kernel->tactic->name, spec.geometry.taps, spec.group)};
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    SlidingSpec spec;
    if (spec_of(device, group, &spec))
        propose_time(proposals, sliding_ns(routines_of(device), &spec));
}

const Tactic cpu_depthwise = {
    .name = "depthwise", .propose = propose, .load = load, .pack = pack, .enqueue = sliding_enqueue};
