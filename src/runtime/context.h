// A context: the shapes, buffers and memory of one run at a time.
//
// Work is redone only as far as something changed: new shapes choose a profile and evaluate offsets, new buffers patch
// the calls that touch them, and otherwise a run is one launch of the prepared list.
#pragma once

#include "runtime/engine.h"
#include "runtime/pool.h"
#include "runtime/watchdog.h"

// The values of CANCEL_FLAG.
enum { CANCELLED_BY_CALLER = 1, CANCELLED_BY_CLOCK = 2 };

// An input or output.
typedef struct {
    int64_t shape[KILN_MAX_RANK]; // -1 where it is not set, or waits for a run
    size_t size;                  // in bytes, once the whole shape is known
    bool is_late;                 // only a run finds its size

    bool is_bound;
    void *data; // the caller's
    size_t capacity;
    kiln_memory memory;
    Block *staging; // what kernels use instead, where they cannot use the caller's buffer

    const void *result; // of an output: where the last run left it
} Binding;

// Where one program's slots are, while it runs.
typedef struct {
    const Program *program;
    char **addresses;         // by slot
    Block **blocks;           // by slot, for those that come from the pool
    bool *is_lent;            // by slot: a body's output whose address its loop has set
    int64_t *sizes, *offsets; // by live range of the memory plan
    void **ports;             // by operand
    int64_t *port_offsets;
    int64_t *size_values;      // room for any measure's sizes and steps
    int64_t **symbols;         // by layer, for those that are renamed: the values under the ids that its kernel reads
    const uint32_t ***lengths; // by layer: for KernelArgs, once they are needed
} Frame;

typedef struct {
    Arena *arena; // NULL until it has memory
    char *data;
    size_t size;
} StateBuffer;

typedef struct {
    StateBuffer value, spare; // a run writes the second, unless it works in place
    bool is_fresh;            // it is zeros, of a shape that the next run will choose
    int64_t shape[KILN_MAX_RANK];
    // Before the last run.
    bool was_fresh;
    int64_t shape_before[KILN_MAX_RANK];
} HeldState;

typedef struct {
    HeldState *all;
    int64_t capacity;  // as the caller set it, or 0
    bool have_moved;   // the bindings do not show them yet
    int runs_in_doubt; // begun, and not yet known to have succeeded
    bool has_advanced; // by the last of those
    bool is_lost;
} States;

// By symbol.
typedef struct {
    bool are_on_device;
    int64_t *rounded, *sent;
    uint32_t *on_device;
} Lengths;

// The leading layers of the main program, ready to launch.
typedef struct {
    LaunchList list;
    const Kernel **kernels;
    KernelArgs *calls;
    bool *may_vary;
    int *portion_ends; // in the list; see pacing.c
    int n_portion_ends;
} Prepared;

// Kernels that follow a host layer, or are in a body, and have not been launched yet. The arrays have room for any.
typedef struct {
    int count;
    const Layer **layers;
    const Kernel **kernels;
    KernelArgs *calls;
    bool *may_vary;
} Stretch;

// The first layers that made a NaN and an infinity out of operands that had none.
typedef struct {
    const Layer *first_nan, *first_infinity;
} NonFiniteSources;

struct kiln_context {
    Arena *owner, *arena; // the second ends inside the device
    const kiln_engine *engine;
    Device *device;
    Stream *stream;
    uint32_t *flags;
    Pool *pool;
    Binding *bindings; // like the engine's tensors
    int64_t *symbols;
    int n_symbols;
    States states;
    Lengths lengths;
    Frame **frames; // by program, once they are needed

    // What is up to date. Each needs the one before it.
    enum { NOTHING_READY, SHAPES_READY, MEMORY_READY, BUFFERS_READY } readiness;
    const Variant *variant;
    Frame *main;
    Prepared prepared;
    Stretch stretch;
    struct Mirror *mirror; // once it is needed
    Block *activations;
    char *given_memory; // the caller's, instead
    size_t given_size;
    struct AddressSpan *spans; // for finding overlaps

    bool has_results;    // of a run with the present shapes
    bool has_new_inputs; // bound since that run
    int64_t n_runs;
    bool has_queued_runs;        // that nobody has waited for
    kiln_status earlier_failure; // of one of those, until a wait returns it
    bool is_paced;               // this run may wait for the device, and so can be cancelled part of the way
    double queued_us;            // since it last did
    double time_limit;
    Watchdog *watchdog;
    float overflow_limit;   // see KernelArgs
    const Node *overflowed; // in the last run that failed of an overflow
    bool is_checked;
    NonFiniteSources findings;
    double *layer_times; // in microseconds, while layers are being timed
};

// ---- context.c ----

// The context lives in `arena`, and context_destroy ends that.
kiln_context *context_create(Arena *arena, const kiln_engine *engine);
void context_destroy(kiln_context *context);
// Waits for the work in flight, and forgets what went wrong in it.
void context_wait_quietly(kiln_context *context);
// Sets one of the options of kiln_context_set.
void context_set(kiln_context *context, const char *name, const char *value);
void context_set_overflow_limit(kiln_context *context, float limit);
// Gives the caller's memory for the activations; NULL goes back to the context's own.
void context_set_memory(kiln_context *context, void *data, size_t size);
// Lowers the readiness, so that the next run redoes what comes after `at_most`.
static inline void context_invalidate(kiln_context *context, unsigned at_most) {
    if (context->readiness > at_most)
        context->readiness = at_most;
}

// ---- input_shapes.c ----

// Fails unless some profile takes the shape.
void context_check_shape(const kiln_engine *engine, int input, int rank, const int64_t *shape);
void context_set_shape(kiln_context *context, int input, int rank, const int64_t *shape);
// Chooses the profile, and finds the symbols and every size that follows from the inputs' shapes.
void context_resolve_shapes(kiln_context *context);
// Sets an output's shape and size. Sizes that depend on data are known only `after_run`.
void context_measure_output(kiln_context *context, int tensor, bool after_run);
// Fails with `code` at the first that does not hold.
void requirements_check(const Requirements *requirements, const int64_t *symbols, kiln_code code);
// Such as "[1, 3, 224, 224]".

// ---- buffers.c ----

void context_bind(kiln_context *context, int tensor, void *data, size_t size, kiln_memory memory);
// Fails unless the caller's buffer can be used, and holds the `needed` bytes of the tensor at this shape.
void context_check_buffer(const kiln_context *context, int tensor, const int64_t *shape, size_t needed,
                          const void *data, size_t size, kiln_memory memory);
void context_unbind(kiln_context *context, int tensor);
// Checks the bound buffers against the shapes, stages those that need it, and gives the main frame their addresses.
void context_place_buffers(kiln_context *context);
// Fails if the device can no longer use some bound buffer, as after it was freed.
void context_check_pointers(const kiln_context *context);
void context_copy_inputs(const kiln_context *context);
// Notes where the results are, and copies the staged ones to their buffers.
void context_collect_outputs(kiln_context *context);
void context_read(kiln_context *context, int tensor, void *data, size_t size, kiln_memory memory);

// ---- state.c ----

void states_create(kiln_context *context);
void states_reset(kiln_context *context);
void states_set_capacity(kiln_context *context, int64_t capacity);
void state_get_shape(const kiln_context *context, int state, int64_t *shape);
void state_read(kiln_context *context, int state, void *data, size_t size, kiln_memory memory);
void state_write(kiln_context *context, int state, int rank, const int64_t *shape, const void *data, size_t size,
                 kiln_memory memory);

// A run calls these in turn. The first waits for a new run or new inputs, so that the last results stay readable.
void states_show_shapes(kiln_context *context);
bool state_is_fresh(const kiln_context *context, int input);
// Gives the bindings of fresh state the shapes that suit the other inputs in this variant.
void states_assume_shapes(kiln_context *context, const Variant *variant);
// Fails if the run would pass a capacity, and sets the capacities' symbols.
void states_check_capacity(kiln_context *context);
void states_refuse_capture(const kiln_context *context);
void states_place(kiln_context *context);
void states_begin_run(kiln_context *context);
void states_advance(kiln_context *context);
// To be called when the outcome of the runs so far is known. A run that failed is undone, if it was the only one.
void states_settle(kiln_context *context, bool has_failed);

// ---- lengths.c ----

void lengths_round(kiln_context *context);
// Has a call of the main program read its lengths from the device. Returns false if it needs their values instead.
bool lengths_serve(kiln_context *context, const Layer *layer, const Kernel *kernel, KernelArgs *call);
void lengths_send(kiln_context *context);

// ---- run.c. These calls must be made inside the device. ----

// Returns at once, unless the run needs a value from the device, or is long and has a time limit.
void context_enqueue(kiln_context *context);
void context_run(kiln_context *context);
// The mean time of a run, in milliseconds. `before_run` may be NULL.
double context_time(kiln_context *context, int runs, kiln_status (*before_run)(void *user), void *user);
void context_time_layers(kiln_context *context, double *milliseconds, int count);

// ---- faults.c ----

// Fails if a kernel has reported a bad index or an overflow, or the run has been cancelled.
void context_poll(kiln_context *context);
// Clears the flags for a new run. What they say of queued runs is logged, and kept for context_synchronize.
void context_settle_earlier_runs(kiln_context *context, bool may_wait);
void context_forget_earlier_runs(kiln_context *context);
// Waits, and fails with the first thing that went wrong since the last wait.
void context_synchronize(kiln_context *context);

// ---- pacing.c ----

// Adds the layer's time to `queued_us`. If that makes a whole portion, starts the next, and returns true.
bool pacing_ends_portion(const kiln_context *context, const Layer *layer, const int64_t *symbols, double *queued_us);
// To be called after each portion of a paced run.
void pacing_wait(kiln_context *context);
// Launches the prepared list.
void pacing_launch(kiln_context *context);

// ---- frame.c ----

Frame *frame_of(kiln_context *context, const Program *program);
// Evaluates the planned offsets, and returns the size of the block that they need. Unless `larger` is NULL, there
// is room for those symbols too.
size_t frame_measure(Frame *frame, const int64_t *symbols, const int64_t *larger);
// The symbols as the layer's kernel numbers them.
const int64_t *frame_symbols(const Frame *frame, const Layer *layer, const int64_t *symbols);
// Gives the planned slots their addresses in `block`, at the offsets last measured.
void frame_place(Frame *frame, char *block);
// The layer's call with the present symbols and addresses.
KernelArgs frame_call(const kiln_context *context, Frame *frame, const Layer *layer);
// Runs the layers from `first` on. Outputs that have no address yet get blocks from the pool.
void frame_run(kiln_context *context, Frame *frame, int first);
// Gives the slot at `index` a block from the pool, unless it has its place already.
void frame_acquire(kiln_context *context, Frame *frame, int index);
// Makes the block the slot's own instead, if the slot would get one from the pool.
bool frame_adopt(const kiln_context *context, Frame *frame, int index, Block *block);
char *frame_port(const kiln_context *context, const Frame *frame, const Layer *layer, int port);
const char *slot_label(const Slot *slot);

// ---- stretch.c ----

void stretch_add(kiln_context *context, const Layer *layer, const Kernel *kernel, const KernelArgs *call);
// Must come before any other work on the stream, before a symbol changes, and before any memory is freed.
void stretch_launch(kiln_context *context);

// ---- mirror.c. What these return lasts until the next call. ----

// An element of one of a measure's ports, on the host; NULL if the port has no such element.
const void *mirror_read(kiln_context *context, const Frame *frame, const Layer *layer, int port, int64_t element);
// A scalar that nothing else will read.
const void *mirror_read_once(kiln_context *context, const Layer *layer, const void *data, size_t size);
// To be called before a program starts. A loop's next trip keeps what was read of its captures.
void mirror_forget(kiln_context *context, const Program *program, bool is_next_trip);

// ---- host_layers.c ----

void run_host_layer(kiln_context *context, Frame *frame, const Layer *layer);

// ---- checked.c ----

// Runs one layer, waits, and fails by its name if it faulted or wrote out of bounds.
void checked_call(kiln_context *context, const Frame *frame, const Layer *layer, const KernelArgs *call);
// Fails, naming where it came from, if an output has a NaN or an infinity.
void checked_finish(kiln_context *context);
