#include "weights/weight_store.h"

#include "backend/resources.h"
#include "base/snapshot.h"

// Smaller weights are gathered on the host, and cross to the device in batches.
enum { SMALL_WEIGHT = 256 << 10, BATCH_SIZE = 4 << 20 };

struct WeightStore {
    Arena *arena;
    Device *device;
    const EngineSource *source;
    Evaluator evaluate;
    Table *values;    // by node: the digest of its value
    Table *requested; // by the digest of value and packing
    VEC(Weight *) pending;
    int64_t size;
};

typedef VEC(const Node *) Nodes;

WeightStore *weight_store_create(Arena *arena, Device *device, const EngineSource *source, Evaluator evaluate) {
    WeightStore *weights = NEW(arena, WeightStore);
    *weights = (WeightStore){arena, device, source, evaluate, table_create(arena), table_create(arena)};
    return weights;
}

int64_t weight_store_size(const WeightStore *weights) { return weights->size; }

static size_t dense_size(const Node *node) { return (size_t)tensor_bytes(node).constant; }

// The nodes that a constant is computed from, itself first. `places` gives each one's number among them.
static Nodes ancestry(Arena *arena, const Node *node, Table **places) {
    Nodes nodes = {0};
    *places = table_create(arena);
    VEC_PUSH(arena, &nodes, node);
    for (int next = 0; next < nodes.count; next++) {
        const Node *user = nodes.items[next];
        for (int i = 0; i < user->n_in; i++) {
            const Node *input = user->in[i];
            if (!input || table_get(*places, (const void *)&input, sizeof(Node *)))
                continue;
            table_put(*places, (const void *)&input, sizeof(Node *), arena_copy(arena, &nodes.count, sizeof(int)));
            VEC_PUSH(arena, &nodes, input);
        }
    }
    return nodes;
}

// Data in the model's files is known by its address, which saves reading it and is the same for every profile.
static void put_source(Key *key, const WeightStore *weights, const Node *node) {
    const bool is_in_file = node->op == OP_CONSTANT && engine_source_holds(weights->source, node->attrs.data);
    KEY_PUT(key, node->n_in, is_in_file ? (intptr_t)node->attrs.data : 0);
    (is_in_file ? key_put_operation : key_put_node)(key, node);
}

static Digest value_digest(WeightStore *weights, const Node *node) {
    const Digest *known = table_get(weights->values, (const void *)&node, sizeof(Node *));
    if (known)
        return *known;
    Arena *scratch = arena_scratch();
    Table *places;
    Nodes nodes = ancestry(scratch, node, &places);
    Key key = {0};
    for (int next = 0; next < nodes.count; next++) {
        const Node *user = nodes.items[next];
        put_source(&key, weights, user);
        for (int i = 0; i < user->n_in; i++) {
            const int *place = table_get(places, (const void *)&user->in[i], sizeof(Node *));
            KEY_PUT(&key, place ? *place : 0);
        }
    }
    const Digest digest = key_digest(&key);
    arena_destroy(scratch);
    table_put(weights->values, (const void *)&node, sizeof(Node *), arena_copy(weights->arena, &digest, sizeof digest));
    return digest;
}

static void put_packing(Key *key, const Weight *weight, const Port *port) {
    KEY_PUT(key, (intptr_t)weight->packer->tactic->pack, weight->offset, (int64_t)weight->size);
    key_put_digest(key, weight->packer->packings[weight->port].format);
    for (int axis = 0; axis < port->node->shape.rank; axis++) {
        key_put_dim(key, port->node->shape.dims[axis]);
        key_put_dim(key, port->strides[axis]);
    }
}

const Weight *weight_store_for_port(WeightStore *weights, const Group *group, int port, const Kernel *kernel) {
    const Port *source = &group->ports[port];
    Weight wanted = {.node = source->buffer->node, .size = dense_size(source->buffer->node)};
    Key facts = {0};
    key_put_digest(&facts, value_digest(weights, wanted.node));
    if (kernel && kernel->packings[port].size) {
        if (!dim_is_constant(source->offset))
            fail(KILN_INTERNAL, "%s packs a part of \"%s\" that moves with the shapes", kernel->tactic->name,
                 tensor_label(wanted.node));
        wanted.size = kernel->packings[port].size;
        wanted.packer = kernel;
        wanted.port = port;
        wanted.offset = source->offset.constant * dtype_size(wanted.node->dtype);
        put_packing(&facts, &wanted, source);
    }
    const Digest key = key_digest(&facts);
    Weight *weight = table_get(weights->requested, &key, sizeof key);
    if (!weight) {
        weight = arena_copy(weights->arena, &wanted, sizeof wanted);
        VEC_PUSH(weights->arena, &weights->pending, weight);
        table_put(weights->requested, &key, sizeof key, weight);
    }
    return weight;
}

// ---- Uploading ----

// Host memory that one weight after another passes through, so that its pages are touched for the first time once.
typedef struct {
    Arena *parent, *arena;
    void *data;
    size_t capacity;
} StagingBuffer;

static void *staging_buffer_for(StagingBuffer *staging, size_t size) {
    if (!staging->arena || size > staging->capacity) {
        arena_destroy(staging->arena);
        staging->arena = arena_create(staging->parent);
        staging->data = arena_alloc_raw(staging->arena, size ? size : 1);
        staging->capacity = size;
    }
    return staging->data;
}

typedef struct {
    const WeightStore *weights;
    Stream *stream;
    StagingBuffer dense, finished;
    char *batch;         // small weights that have not crossed yet
    char *batch_address; // where they go
    size_t batch_size;
} Upload;

// The constant's bytes, if they need no computing.
static const void *stored_data(const Node *node) {
    while (node->op == OP_RESHAPE)
        node = node->in[0];
    return node->op == OP_CONSTANT ? node->attrs.data : NULL;
}

static bool is_aligned(const void *data) { return (uintptr_t)data % BUFFER_ALIGNMENT == 0; }

static void compute(const WeightStore *weights, const Node *node, void *out) {
    const void *stored = stored_data(node);
    if (stored)
        memcpy(out, stored, dense_size(node));
    else
        weights->evaluate(node, out, weights->device->threads, weights->device->log);
}

static void produce(Upload *upload, const Weight *weight, void *out) {
    if (!weight->packer) {
        compute(upload->weights, weight->node, out);
        return;
    }
    const char *dense = stored_data(weight->node);
    if (!dense || !is_aligned(dense)) {
        char *computed = staging_buffer_for(&upload->dense, dense_size(weight->node));
        compute(upload->weights, weight->node, computed);
        dense = computed;
    }
    weight->packer->tactic->pack(weight->packer, weight->port, dense + weight->offset, out);
}

static void cross(const Upload *upload, void *address, const void *data, size_t size) {
    const DeviceOps *ops = upload->weights->device->ops;
    ops->copy(upload->stream, address, data, size);
    ops->synchronize(upload->stream);
}

static void flush_batch(Upload *upload) {
    if (upload->batch_size)
        cross(upload, upload->batch_address, upload->batch, upload->batch_size);
    upload->batch_size = 0;
}

static size_t room_for(const Weight *weight) { return (size_t)round_up((int64_t)weight->size, DEVICE_ALIGNMENT); }

static void upload_one(Upload *upload, const Weight *weight) {
    if (upload->weights->device->is_host) {
        produce(upload, weight, weight->address);
    } else if (weight->size < SMALL_WEIGHT) {
        if (upload->batch_size + room_for(weight) > BATCH_SIZE)
            flush_batch(upload);
        if (!upload->batch_size)
            upload->batch_address = weight->address;
        produce(upload, weight, memset(upload->batch + upload->batch_size, 0, room_for(weight)));
        upload->batch_size += room_for(weight);
    } else if (!weight->packer && stored_data(weight->node)) {
        cross(upload, weight->address, stored_data(weight->node), weight->size);
    } else {
        void *finished = staging_buffer_for(&upload->finished, weight->size);
        produce(upload, weight, finished);
        cross(upload, weight->address, finished, weight->size);
    }
}

static void release_sources(const Node *node) {
    Arena *scratch = arena_scratch();
    Table *places;
    Nodes nodes = ancestry(scratch, node, &places);
    for (int i = 0; i < nodes.count; i++)
        if (nodes.items[i]->op == OP_CONSTANT)
            snapshot_release_pages((Bytes){nodes.items[i]->attrs.data, dense_size(nodes.items[i])});
    arena_destroy(scratch);
}

static bool serves_in_place(const WeightStore *weights, const Weight *weight) {
    const void *stored = stored_data(weight->node);
    return weights->device->is_host && !weight->packer && stored && is_aligned(stored);
}

// Gives each pending weight its address, with the small ones side by side, and returns those that need filling.
static int allocate_pending(WeightStore *weights, Weight **unfilled) {
    int count = 0;
    size_t total = 0;
    LargestUsers largest = {0};
    for (int small = 1; small >= 0; small--) {
        for (int i = 0; i < weights->pending.count; i++) {
            Weight *weight = weights->pending.items[i];
            if ((weight->size < SMALL_WEIGHT) != small)
                continue;
            if (serves_in_place(weights, weight)) {
                weight->address = (void *)stored_data(weight->node);
                weights->size += (int64_t)weight->size;
                continue;
            }
            unfilled[count++] = weight;
            if (__builtin_add_overflow(total, room_for(weight), &total))
                total = SIZE_MAX;
            largest_users_add(&largest, tensor_label(weight->node), (int64_t)weight->size);
        }
    }
    weights->pending.count = 0;
    if (!count)
        return 0;
    char *next = total <= INT64_MAX / 2 ? device_try_allocate(weights->device, total) : NULL;
    if (!next)
        device_fail_memory(weights->device, total, "the weights", largest_users_text(arena_scratch(), &largest));
    device_own(weights->arena, weights->device, next);
    weights->size += (int64_t)total;
    for (int i = 0; i < count; i++) {
        unfilled[i]->address = next;
        next += room_for(unfilled[i]);
    }
    return count;
}

void weight_store_upload(WeightStore *weights, Stream *stream, const Log *progress) {
    if (!weights->pending.count)
        return;
    Arena *scratch = arena_scratch();
    Weight **unfilled = NEW_ARRAY(scratch, Weight *, weights->pending.count);
    int count = allocate_pending(weights, unfilled);
    Upload upload = {weights, stream, .dense.parent = scratch, .finished.parent = scratch};
    if (!weights->device->is_host)
        upload.batch = arena_alloc_raw(scratch, BATCH_SIZE);
    for (int i = 0; i < count; i++) {
        log_progress(progress, "loading weights", i, count);
        if (unfilled[i]->size) {
            upload_one(&upload, unfilled[i]);
            release_sources(unfilled[i]->node);
        }
    }
    flush_batch(&upload);
    arena_destroy(scratch);
}
