// Where threads wait for each other: barriers, and the collectives of warps and warpgroups.
#include "fibers.h"

enum { WARPS_PER_GROUP = EMULATED_WARPGROUP / EMULATED_WARP };

// ---- Collectives ----

// Completes the meeting that `member` is at, if all are there.
static void try_collective(const Fiber *member) {
    Block *block = member->block;
    const bool is_warpgroup = member->mask == 0;
    const unsigned mask = is_warpgroup ? ~0U : member->mask;
    const int n_warps = is_warpgroup ? WARPS_PER_GROUP : 1;
    const int first_warp = (int)member->thread.thread.x / EMULATED_WARP / n_warps * n_warps;
    for (int warp = first_warp; warp < first_warp + n_warps; warp++)
        if (mask & block->live_lanes[warp] & ~block->meeting_lanes[warp])
            return;

    Fiber *fibers = &block->fibers[first_warp * EMULATED_WARP];
    const EmulatedCombine combine = member->combine;
    void *records[EMULATED_WARPGROUP];
    for (int i = 0; i < n_warps * EMULATED_WARP; i++) {
        const bool takes_part = (mask & block->live_lanes[first_warp + i / EMULATED_WARP]) >> i % EMULATED_WARP & 1;
        if (takes_part && fibers[i].mask != member->mask)
            return; // it has another meeting to finish first
        if (takes_part && fibers[i].combine != combine)
            emulator_fail("threads that must do one collective operation together are at different ones");
        records[i] = takes_part ? fibers[i].record : NULL;
    }
    combine(records);
    for (int i = 0; i < n_warps * EMULATED_WARP; i++)
        if (records[i]) {
            fibers[i].record = NULL;
            fibers[i].is_blocked = false;
        }
    for (int warp = first_warp; warp < first_warp + n_warps; warp++)
        block->meeting_lanes[warp] &= ~mask;
    emulator_progress();
}

static void meet(unsigned mask, void *record, EmulatedCombine combine, const char *waiting_for) {
    Fiber *fiber = running_fiber();
    const unsigned index = fiber->thread.thread.x;
    fiber->record = record;
    fiber->combine = combine;
    fiber->mask = mask;
    fiber->is_blocked = true;
    fiber->block->meeting_lanes[index / EMULATED_WARP] |= 1U << index % EMULATED_WARP;
    try_collective(fiber);
    fiber_block(waiting_for);
}

void emulator_warp_collective(unsigned mask, void *record, EmulatedCombine combine) {
    if (!(mask >> emulated->thread.x % EMULATED_WARP & 1))
        emulator_fail("the thread is not in its own mask %#x", mask);
    meet(mask, record, combine, "its warp");
}

void emulator_warpgroup_collective(void *record, EmulatedCombine combine) { meet(0, record, combine, "its warpgroup"); }

// ---- A block's barriers ----

static void try_barrier(Block *block, int number) {
    Barrier *barrier = &block->barriers[number];
    if (barrier->arrived == 0 || barrier->arrived < (barrier->expected ? barrier->expected : block->n_live))
        return;
    for (Fiber *fiber = block->fibers; fiber < block->fibers + block->n_threads; fiber++)
        if (fiber->barrier == number + 1) {
            fiber->barrier = 0;
            fiber->votes = barrier->votes;
            fiber->is_blocked = false;
        }
    *barrier = (Barrier){0};
    emulator_progress();
}

static void arrive(int number, int threads, int vote) {
    if (number < 0 || number >= BARRIERS || threads % EMULATED_WARP)
        emulator_fail("there is no barrier %d for %d threads", number, threads);
    Block *block = running_fiber()->block;
    Barrier *barrier = &block->barriers[number];
    if (barrier->arrived && barrier->expected != threads)
        emulator_fail("barrier %d is used for both %d and %d threads", number, barrier->expected, threads);
    *barrier = (Barrier){barrier->arrived + 1, threads, barrier->votes + (vote != 0)};
    try_barrier(block, number);
}

int emulator_barrier_sync(int barrier, int threads, int vote) {
    Fiber *fiber = running_fiber();
    fiber->barrier = barrier + 1;
    fiber->is_blocked = true;
    arrive(barrier, threads, vote);
    fiber_block(barrier ? "a named barrier" : "__syncthreads");
    return fiber->votes;
}

// ---- A cluster's barrier ----

static void try_cluster_barrier(Cluster *cluster) {
    if (cluster->arrived == 0 || cluster->arrived < cluster->n_live)
        return;
    cluster->arrived = 0;
    cluster->phase++;
}

void emulator_cluster_arrive(void) {
    Fiber *fiber = running_fiber();
    if (fiber->owes_cluster_wait)
        emulator_fail("a second arrival at the cluster's barrier, with no wait between");
    Cluster *cluster = fiber->block->cluster;
    fiber->owes_cluster_wait = true;
    fiber->cluster_phase = cluster->phase + 1;
    cluster->arrived++;
    try_cluster_barrier(cluster);
}

void emulator_cluster_wait(void) {
    Fiber *fiber = running_fiber();
    if (!fiber->owes_cluster_wait)
        emulator_fail("a wait at the cluster's barrier, with no arrival before");
    while (fiber->block->cluster->phase < fiber->cluster_phase)
        emulator_yield("the cluster's barrier");
    fiber->owes_cluster_wait = false;
    emulator_progress();
}

void meetings_after_end(const Fiber *fiber) {
    Block *block = fiber->block;
    const int index = (int)fiber->thread.thread.x;
    block->live_lanes[index / EMULATED_WARP] &= ~(1U << index % EMULATED_WARP);
    block->n_live--;
    block->cluster->n_live--;
    block->cluster->arrived -= fiber->cluster_phase > block->cluster->phase;
    try_cluster_barrier(block->cluster);
    for (int number = 0; number < BARRIERS; number++)
        try_barrier(block, number);
    const int first_warp = index / EMULATED_WARPGROUP * WARPS_PER_GROUP;
    for (int warp = first_warp; warp < first_warp + WARPS_PER_GROUP; warp++)
        for (int lane = 0; lane < EMULATED_WARP && block->meeting_lanes[warp]; lane++)
            if (block->meeting_lanes[warp] >> lane & 1)
                try_collective(&block->fibers[warp * EMULATED_WARP + lane]);
}
