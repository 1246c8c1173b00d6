// Runs a launch, with a fiber for each thread.
#include "fibers.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    STACK_BYTES = 256 * 1024,
    SAVED_REGISTERS = 6,
    MAX_IDLE_ROUNDS = 5000,
    EARLY_ROUNDS = 2, // idle ones, before the previous kernel ends
    SHARED_ALIGNMENT = 1024,
    SHARED_PAGES_BYTES = 256 * 1024,
    PEER_SHIFT = 24, // a peer's address holds its rank plus 1 from this bit on
};

typedef struct Link {
    struct Link *next;
} Link;

// There is one launch at a time.
static struct {
    const KernelLaunch *launch;
    void *const *parameters;
    StaticShared static_shared;
    unsigned static_address, dynamic_address;
    Block *resident; // whose static shared memory is in place
    void *scheduler_stack_pointer;
    CUresult fault;
    bool made_progress;
    bool is_early; // the previous kernel counts as still running, so results are out of reach
    Link *allocations;
} run;

// Mapping is slow, so these are kept for later launches.
static Link *spare_stacks, *spare_shared_pages;

const EmulatedThread *emulated;

// ---- Switching ----

// Saves this stack's pointer in *from, and goes on where the stack `to` left off.
__attribute__((visibility("hidden"))) void switch_stack(void **from, void *to);
__asm__(".text\n"
        ".globl switch_stack\n"
        ".hidden switch_stack\n"
        "switch_stack:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n");

static void back_to_scheduler(void) { switch_stack(&running_fiber()->stack_pointer, run.scheduler_stack_pointer); }

// The link lies at the end, which is the part that gets used anyway.
static char *take_pages(Link **spares, size_t size) {
    Link *spare = *spares;
    if (spare)
        *spares = spare->next;
    char *pages = spare ? (char *)(spare + 1) - size : map_guarded(size);
    if (!pages)
        abort();
    return pages;
}

static void return_pages(Link **spares, char *pages, size_t size) {
    Link *link = (Link *)(pages + size) - 1;
    link->next = *spares;
    *spares = link;
}

static void fiber_main(void) {
    run.launch->function->kernel->call(run.parameters);
    Fiber *fiber = running_fiber();
    fiber->has_ended = run.made_progress = true;
    meetings_after_end(fiber);
    if (fiber->block->n_live == 0 && run.launch->dependent && !fiber->block->waited_for_inputs)
        emulator_fail("the block ended without calling pdl_wait()");
    back_to_scheduler();
}

static void start_fiber(Fiber *fiber) {
    fiber->stack = take_pages(&spare_stacks, STACK_BYTES);
    memset(fiber->state, 0, sizeof fiber->state);
    // Stacks start at different offsets in their pages, or they would all compete for the same sets of the cache.
    const size_t stagger = fiber->thread.thread.x % 64 * 64;
    void (**top)(void) = (void (**)(void))(fiber->stack + STACK_BYTES - stagger);
    top[-1] = NULL; // the place of fiber_main's return address
    top[-2] = fiber_main;
    fiber->stack_pointer = (void *)(top - 2 - SAVED_REGISTERS);
}

static void release_stack(Fiber *fiber) {
    if (fiber->stack)
        return_pages(&spare_stacks, fiber->stack, STACK_BYTES);
    fiber->stack = NULL;
}

void fiber_block(const char *waiting_for) {
    running_fiber()->waiting_for = waiting_for;
    back_to_scheduler();
}

void emulator_yield(const char *waiting_for) { fiber_block(waiting_for); }
void emulator_progress(void) { run.made_progress = true; }

void emulator_pdl_wait(void) {
    running_fiber()->block->waited_for_inputs = true;
    while (run.is_early)
        fiber_block("the previous kernel");
}

static void set_early(bool is_early) {
    if (is_early != run.is_early)
        memory_hide_results(is_early);
    run.is_early = is_early;
}

void *emulator_allocate(unsigned long bytes) {
    enum { HEADER = 64 };
    Link *link = allocate_zeroed(HEADER + bytes);
    link->next = run.allocations;
    run.allocations = link;
    return (char *)link + HEADER;
}

// ---- Faults ----

_Noreturn static void fault(CUresult result, const char *message) {
    run.fault = refuse(result, "kernel %s, block (%u, %u, %u), thread %u: %s", run.launch->function->name,
                       emulated->block.x, emulated->block.y, emulated->block.z, emulated->thread.x, message);
    back_to_scheduler();
    abort();
}

void emulator_fail(const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fault(CUDA_ERROR_LAUNCH_FAILED, message);
}

void emulator_misaligned(const char *file, unsigned line, const void *address, unsigned alignment) {
    char message[512];
    const char *last_slash = strrchr(file, '/');
    (void)snprintf(message, sizeof message, "%s:%u: %p is not aligned to %u bytes", last_slash ? last_slash + 1 : file,
                   line, address, alignment);
    fault(CUDA_ERROR_MISALIGNED_ADDRESS, message);
}

static struct sigaction earlier_handler;
static _Thread_local bool is_emulating;

static void on_bad_address(int number, siginfo_t *info, void *context) {
    (void)context;
    if (!is_emulating) { // another thread's own crash, which happens again on return
        sigaction(number, &earlier_handler, NULL);
        return;
    }
    char message[128];
    (void)snprintf(message, sizeof message, "an illegal access at %p%s", info->si_addr,
                   run.is_early ? ", before pdl_wait()" : "");
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, message);
}

static void report_deadlock(const Block *blocks, int n_blocks) {
    enum { MAX_LINES = 24 };
    run.fault = refuse(CUDA_ERROR_LAUNCH_TIMEOUT, "kernel %s is deadlocked:", run.launch->function->name);
    int n_lines = 0;
    for (const Block *block = blocks; block < blocks + n_blocks; block++)
        for (int first = 0, end; first < block->n_threads; first = end) {
            const Fiber *fiber = &block->fibers[first];
            for (end = first; end < block->n_threads && block->fibers[end].has_ended == fiber->has_ended &&
                              block->fibers[end].waiting_for == fiber->waiting_for;)
                end++;
            if (!fiber->has_ended && n_lines++ < MAX_LINES)
                refuse(run.fault, "  block %u, threads %d to %d wait for %s", fiber->thread.block.x, first, end - 1,
                       fiber->waiting_for);
        }
}

// ---- Shared memory ----

unsigned emulator_shared_address(const void *pointer) {
    const size_t into_static = (size_t)((const char *)pointer - run.static_shared.data);
    const size_t into_dynamic = (size_t)((const char *)pointer - emulated->dynamic_shared);
    if (into_static <= run.static_shared.size)
        return run.static_address + (unsigned)into_static;
    if (into_dynamic > emulated->dynamic_shared_bytes)
        emulator_fail("%p is not in the block's shared memory", pointer);
    return run.dynamic_address + (unsigned)into_dynamic;
}

static unsigned local_address(unsigned address) { return address & ((1U << PEER_SHIFT) - 1); }

unsigned emulator_peer_address(unsigned address, unsigned rank) {
    if (rank >= emulated->cluster_size)
        emulator_fail("a cluster of %u blocks has no rank %u", emulated->cluster_size, rank);
    return (rank + 1) << PEER_SHIFT | local_address(address);
}

void *emulator_shared_pointer(unsigned address, unsigned bytes) {
    Block *block = running_fiber()->block;
    const unsigned peer = address >> PEER_SHIFT, local = local_address(address);
    if (peer > emulated->cluster_size)
        emulator_fail("%#x is not an address in shared memory", address);
    if (peer)
        block = &block->cluster->blocks[peer - 1];
    if (block->n_live == 0)
        emulator_fail("an access to the shared memory of rank %u, which has ended", peer - 1);
    if (local >= run.dynamic_address && local - run.dynamic_address + bytes <= emulated->dynamic_shared_bytes)
        return block->dynamic_shared + (local - run.dynamic_address);
    if (local < run.static_address || local - run.static_address + bytes > run.static_shared.size)
        emulator_fail("%u bytes at %#x are outside shared memory, whose dynamic part has %u bytes at %#x", bytes, local,
                      emulated->dynamic_shared_bytes, run.dynamic_address);
    return (block == run.resident ? run.static_shared.data : block->static_shared) + (local - run.static_address);
}

static void make_resident(Block *block) {
    if (run.resident == block)
        return;
    if (run.resident)
        memcpy(run.resident->static_shared, run.static_shared.data, run.static_shared.size);
    memcpy(run.static_shared.data, block->static_shared, run.static_shared.size);
    run.resident = block;
}

static size_t dynamic_shared_room(void) { return (size_t)round_up(run.launch->shared_bytes, SHARED_ALIGNMENT); }

static void check_shared_end(const Block *block) {
    for (size_t i = run.launch->shared_bytes; i < dynamic_shared_room() && !run.fault; i++)
        if ((uint8_t)block->dynamic_shared[i] != POISON)
            run.fault = refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "kernel %s wrote byte %zu of %u of dynamic shared memory",
                               run.launch->function->name, i, run.launch->shared_bytes);
}

// ---- Scheduling ----

static void begin_block(Block *block, int64_t index, Cluster *cluster) {
    const KernelLaunch *launch = run.launch;
    const int n_threads = (int)launch->block.x;
    *block = (Block){.fibers = block->fibers,
                     .n_threads = n_threads,
                     .n_live = n_threads,
                     .cluster = cluster,
                     .shared_pages = block->shared_pages,
                     .dynamic_shared = block->shared_pages + SHARED_PAGES_BYTES - dynamic_shared_room(),
                     .static_shared = block->static_shared};
    memset(block->dynamic_shared, POISON, dynamic_shared_room());
    memset(block->static_shared, POISON, run.static_shared.size);
    const EmulatedIndex place = {index % launch->grid.x, index / launch->grid.x % launch->grid.y,
                                 index / launch->grid.x / launch->grid.y};
    for (int i = 0; i < n_threads; i++) {
        Fiber *fiber = &block->fibers[i];
        memset(fiber, 0, offsetof(Fiber, state));
        fiber->block = block;
        fiber->thread = (EmulatedThread){.thread = {i, 0, 0},
                                         .block = place,
                                         .block_size = launch->block,
                                         .grid_size = launch->grid,
                                         .cluster_rank = place.x % launch->cluster,
                                         .cluster_size = launch->cluster,
                                         .dynamic_shared = block->dynamic_shared,
                                         .dynamic_shared_bytes = launch->shared_bytes,
                                         .thread_state = fiber->state,
                                         .block_state = block->state};
        block->live_lanes[i / EMULATED_WARP] |= 1U << i % EMULATED_WARP;
    }
}

// Odd blocks run their threads backwards, so that a missing barrier shows whichever way the data flows.
static void give_each_thread_a_turn(Block *block) {
    make_resident(block);
    const bool backwards = block->fibers->thread.block.x % 2;
    for (int i = 0; i < block->n_threads && !run.fault; i++) {
        Fiber *fiber = &block->fibers[backwards ? block->n_threads - 1 - i : i];
        if (fiber->has_ended || fiber->is_blocked)
            continue;
        if (!fiber->stack_pointer)
            start_fiber(fiber);
        emulated = &fiber->thread;
        switch_stack(&run.scheduler_stack_pointer, fiber->stack_pointer);
        if (fiber->has_ended)
            release_stack(fiber);
    }
}

static void run_to_end(Block *blocks, int n_blocks) {
    for (int n_live = n_blocks, idle_rounds = 0; n_live > 0 && !run.fault;) {
        n_live = 0;
        for (Block *block = blocks; block < blocks + n_blocks; block++) {
            // A block goes on as long as it can, so it gets as far ahead of the others as their barriers allow.
            for (run.made_progress = true; run.made_progress && block->n_live > 0 && !run.fault;) {
                run.made_progress = false;
                give_each_thread_a_turn(block);
                idle_rounds = run.made_progress ? 0 : idle_rounds;
            }
            n_live += block->n_live > 0;
        }
        if (idle_rounds == EARLY_ROUNDS)
            set_early(false);
        if (idle_rounds++ == MAX_IDLE_ROUNDS)
            report_deadlock(blocks, n_blocks);
    }
}

static void run_together(Block *blocks, Cluster *clusters, int n_blocks, int64_t first_index) {
    const int cluster_size = (int)run.launch->cluster;
    for (int i = 0; i < n_blocks; i++) {
        if (i % cluster_size == 0)
            clusters[i / cluster_size] = (Cluster){&blocks[i], cluster_size * (int)run.launch->block.x};
        begin_block(&blocks[i], first_index + i, &clusters[i / cluster_size]);
    }
    run.resident = NULL;
    set_early(run.launch->dependent && first_index == 0);
    run_to_end(blocks, n_blocks);
    set_early(false);
    for (Block *block = blocks; block < blocks + n_blocks; block++) {
        check_shared_end(block);
        for (int i = 0; i < block->n_threads && block->n_live > 0; i++)
            release_stack(&block->fibers[i]);
    }
    for (Link *next; run.allocations; run.allocations = next) {
        next = run.allocations->next;
        free(run.allocations);
    }
}

static void run_grid(void) {
    const KernelLaunch *launch = run.launch;
    const int64_t n_blocks = (int64_t)launch->grid.x * launch->grid.y * launch->grid.z;
    const int together = launch->cooperative ? (int)n_blocks : (int)launch->cluster;
    Block *blocks = allocate_zeroed(together * sizeof *blocks);
    Cluster *clusters = allocate_zeroed(together * sizeof *clusters);
    for (Block *block = blocks; block < blocks + together; block++) {
        block->fibers = allocate_zeroed(launch->block.x * sizeof *block->fibers);
        block->static_shared = allocate_zeroed(run.static_shared.size);
        block->shared_pages = take_pages(&spare_shared_pages, SHARED_PAGES_BYTES);
    }
    for (int64_t first = 0; first < n_blocks && !run.fault; first += together)
        run_together(blocks, clusters, together, first);
    for (Block *block = blocks; block < blocks + together; block++) {
        free(block->fibers);
        free(block->static_shared);
        return_pages(&spare_shared_pages, block->shared_pages, SHARED_PAGES_BYTES);
    }
    free(clusters);
    free(blocks);
}

CUresult emulator_run(const KernelLaunch *launch, void *const *parameters, StaticShared static_shared) {
    run.launch = launch;
    run.parameters = parameters;
    run.static_shared = static_shared;
    run.static_address = SHARED_ALIGNMENT + (uintptr_t)static_shared.data % SHARED_ALIGNMENT;
    run.dynamic_address = (unsigned)round_up(run.static_address + (int64_t)static_shared.size, SHARED_ALIGNMENT);
    run.fault = CUDA_SUCCESS;

    // The handler never returns, so the signal must not stay blocked.
    const struct sigaction handler = {.sa_sigaction = on_bad_address, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(SIGSEGV, &handler, &earlier_handler);
    is_emulating = true;
    run_grid();
    is_emulating = false;
    sigaction(SIGSEGV, &earlier_handler, NULL);
    return run.fault;
}
