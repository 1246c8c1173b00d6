// Runs a chain of layers on a few samples of the batch at a time, so that what lies between them stays in the cache.
//
// Each layer becomes a smaller group of the same kind, with the quickest ordinary tactic, and each thread takes its own
// slices through all of them.
#include "cpu/chain/group_slicing.h"
#include "cpu/fault.h"
#include "cpu/tactics.h"

enum {
    // Neither depends on the machine, so that the layers' tactics and results do not.
    SLICE_BYTES = 512 << 10,  // of the tensors that are alive at once
    SMALLEST_GAIN = 16 << 20, // bytes of tensors that a chain must keep out of memory
    FEWEST_SAMPLES = 32,
    INTERNAL = -1,
};

// Where one port of a layer is.
typedef struct {
    int port;       // of the chain, or INTERNAL
    int64_t offset; // if internal: bytes, in a thread's share
    int64_t sample_size;
} SlicedPort;

typedef struct {
    Kernel kernel;
    SlicedPort *places;
} SlicedLayer;

typedef struct {
    CpuDevice one_thread;
    Symbol samples; // in a slice; it comes after all of the chain's symbols
    SlicedLayer *layers;
    int most_ports;
    // A thread's share has the internal tensors, and then these.
    int64_t workspace_at, ports_at, symbols_at, share_size;
} SlicesState;

static Dim batch_of(const Group *chain) { return chain->parts[0]->domain.dims[0]; }

// The chain's port for that of a part, or INTERNAL.
static int outer_port(const Group *chain, const Port *port) {
    for (int i = 0; i < chain->n_ports; i++)
        if (chain->ports[i].buffer == port->buffer && chain->ports[i].source == port->source &&
            dim_same(chain->ports[i].offset, port->offset))
            return i;
    return INTERNAL;
}

// ---- The tensors between the layers ----

typedef struct {
    const Buffer *buffer;
    int first, last;      // the parts that use it
    int64_t size, offset; // for one sample
} SlicedTensor;

typedef struct {
    VEC(SlicedTensor) list;
    int64_t size, total; // for one sample: with memory reused, and without
} SlicedTensors;

static SlicedTensor *tensor_in(const SlicedTensors *tensors, const Buffer *buffer) {
    for (int i = 0; i < tensors->list.count; i++)
        if (tensors->list.items[i].buffer == buffer)
            return &tensors->list.items[i];
    return NULL;
}

// Puts a tensor at the lowest offset that is clear of the earlier ones that are still alive.
static void place_tensor(const SlicedTensors *tensors, SlicedTensor *tensor) {
    for (bool moved = true; moved;) {
        moved = false;
        for (const SlicedTensor *other = tensors->list.items; other < tensor; other++) {
            if (other->last >= tensor->first && other->offset < tensor->offset + tensor->size &&
                tensor->offset < other->offset + other->size) {
                tensor->offset = round_up(other->offset + other->size, CACHE_LINE);
                moved = true;
            }
        }
    }
}

// False if the parts do not meet only in whole tensors that are laid out by sample, or share a constant operand, which
// each might want packed in its own way.
static bool find_tensors(Arena *arena, const Group *chain, SlicedTensors *tensors) {
    const Dim batch = batch_of(chain);
    int *users = NEW_ARRAY(arena, int, chain->n_ports);
    bool *is_operand = NEW_ARRAY(arena, bool, chain->n_ports);
    for (int i = 0; i < chain->n_parts; i++) {
        const Group *part = chain->parts[i];
        const int weights = group_is_gemm(part) ? operand_view(part, 1).port : INTERNAL;
        for (const Port *port = part->ports; port < part->ports + part->n_ports; port++) {
            const int outer = outer_port(chain, port);
            if (outer != INTERNAL) {
                is_operand[outer] |= port->is_constant && port - part->ports == weights;
                if (++users[outer] > 1 && is_operand[outer])
                    return false;
                continue;
            }
            const int64_t size = port_sample_size(port, batch);
            const Node *whole = port->buffer->node;
            if (!size || port->offset.poly ||
                !dim_same(dim_times(batch, size), dim_times(shape_elements(&whole->shape), dtype_size(whole->dtype))))
                return false;
            SlicedTensor *tensor = tensor_in(tensors, port->buffer);
            if (tensor)
                tensor->last = i;
            else
                VEC_PUSH(arena, &tensors->list, (SlicedTensor){port->buffer, i, i, size});
        }
    }
    for (int i = 0; i < chain->n_ports; i++)
        if (tensor_in(tensors, chain->ports[i].buffer))
            return false;
    for (int i = 0; i < tensors->list.count; i++) {
        SlicedTensor *tensor = &tensors->list.items[i];
        place_tensor(tensors, tensor);
        tensors->size = max_i64(tensors->size, tensor->offset + tensor->size);
        tensors->total += tensor->size;
    }
    return true;
}

// ---- Finding chains ----

// Whether a few samples and the weights fit in the cache.
static bool suits_slices(const Group *group, Dim batch) {
    int64_t per_sample = 0;
    double shared = 0;
    for (const Port *port = group->ports; port < group->ports + group->n_ports; port++) {
        const int64_t size = port_sample_size(port, batch);
        per_sample += size;
        shared += size ? 0 : typical_elements(&port->node->shape) * dtype_size(port->node->dtype);
    }
    return per_sample <= SLICE_BYTES / 2 && shared <= SLICE_BYTES && group_is_by_sample(group, batch);
}

static bool accepts(const void *device, const Group *group, const ChainParts *parts) {
    (void)device;
    const Shape *domain = &(parts->count ? parts->groups[0] : group)->domain;
    return domain->rank && dim_typical(domain->dims[0]) >= FEWEST_SAMPLES && suits_slices(group, domain->dims[0]);
}

static bool saves_enough(const ChainParts *parts) {
    double bytes = 0;
    for (int i = 1; i < parts->count; i++)
        bytes += typical_elements(&parts->groups[i]->domain) * sizeof(float);
    return bytes >= SMALLEST_GAIN;
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    const ChainRule rule = {2, MAX_CHAIN_PARTS, .takes_neighbours = true, accepts, saves_enough};
    chains_search(schedule, &rule, device, chains);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    SlicedTensors tensors = {0};
    if (group->kind != GROUP_CHAIN || !find_tensors(proposals->arena, group, &tensors) || !tensors.size ||
        tensors.size > 2 * SLICE_BYTES)
        return;
    double parts_us = 0;
    for (int i = 0; i < group->n_parts; i++)
        parts_us += cpu_choose(proposals->arena, device, group->parts[i]).config.estimate_us;
    // The parts' estimates leave out their traffic with memory, which is what the chain saves.
    const double traffic_us = (double)tensors.total * (double)dim_typical(batch_of(group)) * MEMORY_NS / 1000;
    propose_time(proposals, 0)->estimate_us = parts_us * parts_us / (parts_us + traffic_us);
}

// ---- Running them ----

static void load_layer(Kernel *kernel, SlicesState *state, int number, const SlicedTensors *tensors, Dim samples) {
    const Group *chain = kernel->group;
    const Group *part = chain->parts[number];
    SlicedLayer *layer = &state->layers[number];
    layer->kernel = cpu_choose(kernel->arena, &state->one_thread.device,
                               group_slice(kernel->arena, part, batch_of(chain), samples));
    layer->kernel.tactic->load(&layer->kernel, (Bytes){0});
    layer->places = NEW_ARRAY(kernel->arena, SlicedPort, part->n_ports);
    for (int i = 0; i < part->n_ports; i++) {
        const Port *port = &part->ports[i];
        SlicedPort *place = &layer->places[i];
        *place = (SlicedPort){outer_port(chain, port), .sample_size = port_sample_size(port, batch_of(chain))};
        if (place->port == INTERNAL)
            place->offset = tensor_in(tensors, port->buffer)->offset * state->samples.max +
                            port->offset.constant * dtype_size(port->node->dtype);
        else if (i < part->n_inputs && layer->kernel.packings[i].size)
            kernel->packings[place->port] = layer->kernel.packings[i];
    }
    state->most_ports = (int)max_i64(state->most_ports, part->n_ports);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Group *chain = kernel->group;
    SlicedTensors tensors = {0};
    find_tensors(kernel->arena, chain, &tensors);
    SlicesState *state = NEW(kernel->arena, SlicesState);
    state->one_thread = *(const CpuDevice *)kernel->device;
    state->one_thread.device.threads = 1;
    const int64_t most = max_i64(1, SLICE_BYTES / tensors.size);
    state->samples = (Symbol){.name = "samples", .min = 1, .max = most, .typical = most};
    for (int i = 0; i < chain->n_symbols; i++)
        state->samples.id = (int)max_i64(state->samples.id, chain->symbols[i]->id + 1);
    const Dim samples = dim_symbol(dim_pool_create(kernel->arena), &state->samples);
    state->layers = NEW_ARRAY(kernel->arena, SlicedLayer, chain->n_parts);
    int64_t workspace = 0;
    for (int i = 0; i < chain->n_parts; i++) {
        load_layer(kernel, state, i, &tensors, samples);
        workspace = max_i64(workspace, dim_upper_bound(state->layers[i].kernel.workspace));
    }
    state->workspace_at = round_up(tensors.size * most, CACHE_LINE);
    state->ports_at = state->workspace_at + round_up(workspace, CACHE_LINE);
    state->symbols_at = state->ports_at + state->most_ports * (int64_t)sizeof(void *);
    state->share_size = state->symbols_at + (state->samples.id + 1) * (int64_t)sizeof(int64_t);
    kernel->state = state;
    kernel->workspace = workspace_of_shares(dim_of(kernel->device->threads), dim_of(state->share_size));
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const SlicesState *state = kernel->state;
    for (const SlicedLayer *layer = state->layers; layer < state->layers + kernel->group->n_parts; layer++)
        for (int i = 0; i < layer->kernel.group->n_inputs; i++)
            if (layer->places[i].port == port)
                layer->kernel.tactic->pack(&layer->kernel, i, dense, packed);
}

typedef struct {
    const Kernel *kernel;
    const KernelArgs *call;
    int64_t batch, slices;
} SlicesRun;

static void run_slice(void *argument, int64_t slice, int worker) {
    const SlicesRun *run = argument;
    const Group *chain = run->kernel->group;
    const SlicesState *state = run->kernel->state;
    const int64_t first = share_start(run->batch, run->slices, slice);
    char *memory = workspace_share(run->call, state->share_size, worker);
    void **ports = (void **)(memory + state->ports_at);
    int64_t *symbols = (int64_t *)(memory + state->symbols_at);
    for (int i = 0; i < chain->n_symbols; i++)
        symbols[chain->symbols[i]->id] = run->call->symbols[chain->symbols[i]->id];
    symbols[state->samples.id] = share_start(run->batch, run->slices, slice + 1) - first;
    for (int number = 0; number < chain->n_parts && !is_cancelled(run->call); number++) {
        const SlicedLayer *layer = &state->layers[number];
        const Group *part = chain->parts[number];
        for (int i = 0; i < part->n_ports; i++) {
            const SlicedPort *place = &layer->places[i];
            ports[i] = place->port == INTERNAL ? memory + place->offset
                                               : (char *)run->call->ports[place->port] + first * place->sample_size;
        }
        uint32_t flags[CALL_FLAGS] = {0};
        const KernelArgs call = {ports, symbols, memory + state->workspace_at, run->call->stream,
                                 flags, 1,       run->call->overflow_limit};
        layer->kernel.tactic->enqueue(&layer->kernel, &call);
        if (flags[FAULT_FLAG]) {
            const Node *node = group_copy_of(chain, part->sources[flags[FAULT_FLAG] - call.fault_base]);
            report_fault(run->call, node->id);
        }
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SlicesState *state = kernel->state;
    const int threads = kernel->device->threads;
    SlicesRun run = {kernel, call, evaluate(call, batch_of(kernel->group))};
    run.slices = min_i64(run.batch, round_up(divide_up(run.batch, state->samples.max), threads));
    parallel_for(threads, run.slices, run_slice, &run);
}

const Tactic cpu_batch_slices = {.name = "chain.batch_slices",
                                 .picks_for_parts = true,
                                 .propose = propose,
                                 .load = load,
                                 .pack = pack,
                                 .enqueue = enqueue,
                                 .find_chains = find_chains};
