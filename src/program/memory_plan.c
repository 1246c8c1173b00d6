#include "program/memory_plan.h"

#include "backend/resources.h"

#include <stdlib.h>
#include <string.h>

// Larger tenants are planned as if they had this size, so that sums cannot overflow.
static const int64_t LARGEST_PLANNED = (int64_t)1 << 40;
// After this many tries at a gap a tenant goes on top, which bounds the time for any graph.
enum { MOST_TRIES = 256 };
enum { TREE_DEPTH = 32, WORD_BITS = 64 };

// ---- Which offsets are taken when: a segment tree over the steps, of sets of merged ranges ----

typedef struct {
    int64_t start, end;
} Range;

typedef VEC(Range) Ranges; // in order, and not touching

typedef struct {
    Ranges throughout; // taken at every step of this part of the tree
    Ranges sometime;   // taken at any of them
} Period;

// The first range that ends after `offset`.
static int ranges_after(const Ranges *ranges, int64_t offset) {
    int low = 0;
    int high = ranges->count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (ranges->items[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void ranges_add(Arena *arena, Ranges *ranges, Range range) {
    int from = ranges_after(ranges, range.start - 1);
    int to = from;
    for (; to < ranges->count && ranges->items[to].start <= range.end; to++) {
        range.start = min_i64(range.start, ranges->items[to].start);
        range.end = max_i64(range.end, ranges->items[to].end);
    }
    int tail = ranges->count - to;
    if (to == from)
        VEC_PUSH(arena, ranges, range);
    memmove(ranges->items + from + 1, ranges->items + to, (size_t)tail * sizeof(Range));
    ranges->items[from] = range;
    ranges->count = from + 1 + tail;
}

// The parts of the tree that a lifetime meets.
typedef struct {
    Period *periods[4 * TREE_DEPTH];
    bool covered[4 * TREE_DEPTH];
    int count;
} Meeting;

static void meet(Period *tree, int node, int low, int high, const Tenant *tenant, Meeting *meeting) {
    if (tenant->last < low || tenant->first > high)
        return;
    bool covered = tenant->first <= low && high <= tenant->last;
    meeting->periods[meeting->count] = &tree[node];
    meeting->covered[meeting->count++] = covered;
    if (!covered) {
        int middle = (low + high) / 2;
        meet(tree, 2 * node, low, middle, tenant, meeting);
        meet(tree, 2 * node + 1, middle + 1, high, tenant, meeting);
    }
}

static int64_t lowest_gap(const Meeting *meeting, int64_t size) {
    int64_t offset = 0;
    bool moved = true;
    for (int tries = 0; moved; tries++) {
        moved = false;
        for (int i = 0; i < meeting->count; i++) {
            const Period *period = meeting->periods[i];
            const Ranges *taken = meeting->covered[i] ? &period->sometime : &period->throughout;
            int next = ranges_after(taken, offset);
            if (next < taken->count && taken->items[next].start < offset + size) {
                offset = taken->items[tries < MOST_TRIES ? next : taken->count - 1].end;
                moved = true;
            }
        }
    }
    return offset;
}

// ---- Searching for offsets ----

typedef struct {
    double key; // the lowest goes first
    int tenant;
} Ranked;

static int compare_ranked(const void *left, const void *right) {
    const Ranked *a = left;
    const Ranked *b = right;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : a->tenant - b->tenant;
}

typedef enum { LARGEST_FIRST, BULKIEST_FIRST, EARLIEST_FIRST, LATEST_FIRST, STRATEGIES } Strategy;

static double strategy_key(Strategy strategy, const Tenant *tenant) {
    switch (strategy) {
    case LARGEST_FIRST: return -(double)tenant->size;
    case BULKIEST_FIRST: return -(double)tenant->size * (tenant->last - tenant->first + 1);
    case EARLIEST_FIRST: return tenant->first;
    default: return -tenant->last;
    }
}

// Puts each tenant in turn into the lowest gap that holds it. Returns the height, and the offsets as keys.
static int64_t place(Strategy strategy, const Tenant *tenants, int count, int n_steps, Ranked *placed) {
    Arena *scratch = arena_scratch();
    Period *tree = NEW_ARRAY(scratch, Period, 4 * (size_t)n_steps);
    for (int i = 0; i < count; i++)
        placed[i] = (Ranked){strategy_key(strategy, &tenants[i]), i};
    qsort(placed, (size_t)count, sizeof *placed, compare_ranked);

    int64_t height = 0;
    for (int i = 0; i < count; i++) {
        const Tenant *tenant = &tenants[placed[i].tenant];
        Meeting meeting;
        meeting.count = 0;
        meet(tree, 1, 0, n_steps - 1, tenant, &meeting);
        int64_t offset = lowest_gap(&meeting, tenant->size);
        Range range = {offset, offset + tenant->size};
        for (int j = 0; j < meeting.count; j++) {
            ranges_add(scratch, &meeting.periods[j]->sometime, range);
            if (meeting.covered[j])
                ranges_add(scratch, &meeting.periods[j]->throughout, range);
        }
        placed[i].key = (double)offset;
        height = max_i64(height, range.end);
    }
    arena_destroy(scratch);
    return height;
}

// ---- Keeping the order ----

// The topmost tenant at each step, as stretches of steps.
typedef struct {
    uint64_t *starts; // a bit for each step that starts a stretch
    int *top;         // at those steps; -1 for none
} Skyline;

static uint64_t step_bit(int step) { return (uint64_t)1 << (step % WORD_BITS); }

static void skyline_split(Skyline *skyline, int step) {
    int word = step / WORD_BITS;
    uint64_t bits = skyline->starts[word] & (step_bit(step) | (step_bit(step) - 1));
    while (!bits)
        bits = skyline->starts[--word];
    skyline->top[step] = skyline->top[word * WORD_BITS + WORD_BITS - 1 - __builtin_clzll(bits)];
    skyline->starts[step / WORD_BITS] |= step_bit(step);
}

// Removes the start of a stretch, and returns the next one.
static int skyline_join(Skyline *skyline, int step) {
    int word = step / WORD_BITS;
    skyline->starts[word] &= ~step_bit(step);
    uint64_t bits = skyline->starts[word] & ~(step_bit(step) - 1);
    while (!bits)
        bits = skyline->starts[++word];
    return word * WORD_BITS + __builtin_ctzll(bits);
}

// A tenant need only sit above those that it covers on the skyline, since they sit above the rest. It removes each
// stretch that it covers and adds at most two, so the pairs are linear in the tenants.
static void stack(Arena *arena, Layout *layout, const Tenant *tenants, const Ranked *lowest_first, int n_steps) {
    Arena *scratch = arena_scratch();
    Skyline skyline = {NEW_ARRAY(scratch, uint64_t, n_steps / WORD_BITS + 1), NEW_ARRAY(scratch, int, n_steps + 1)};
    skyline.starts[0] = step_bit(0);
    skyline.top[0] = -1;
    layout->order = NEW_ARRAY(arena, int, layout->count);
    layout->below_start = NEW_ARRAY(arena, int, layout->count + 1);
    VEC(int) below = {0};
    for (int i = 0; i < layout->count; i++) {
        int index = lowest_first[i].tenant;
        const Tenant *tenant = &tenants[index];
        skyline_split(&skyline, tenant->first);
        skyline_split(&skyline, tenant->last + 1);
        for (int step = tenant->first; step <= tenant->last; step = skyline_join(&skyline, step))
            if (skyline.top[step] >= 0)
                VEC_PUSH(arena, &below, skyline.top[step]);
        skyline.starts[tenant->first / WORD_BITS] |= step_bit(tenant->first);
        skyline.top[tenant->first] = index;
        layout->order[i] = index;
        layout->below_start[i + 1] = below.count;
    }
    layout->below = below.items;
    arena_destroy(scratch);
}

static int64_t live_peak(Arena *scratch, const Tenant *tenants, int count, int n_steps) {
    int64_t *change = NEW_ARRAY(scratch, int64_t, n_steps + 1);
    for (int i = 0; i < count; i++) {
        change[tenants[i].first] += tenants[i].size;
        change[tenants[i].last + 1] -= tenants[i].size;
    }
    int64_t peak = 0;
    int64_t live = 0;
    for (int step = 0; step < n_steps; step++) {
        live += change[step];
        peak = max_i64(peak, live);
    }
    return peak;
}

Layout layout_plan(Arena *arena, const Tenant *tenants, int count, int n_steps) {
    Layout layout = {.count = count};
    if (!count)
        return layout;
    Arena *scratch = arena_scratch();
    Tenant *rounded = arena_copy(scratch, tenants, (size_t)count * sizeof *tenants);
    // One that is empty at this shape still needs its place in the order.
    for (int i = 0; i < count; i++)
        rounded[i].size = round_up(min_i64(max_i64(rounded[i].size, 1), LARGEST_PLANNED), DEVICE_ALIGNMENT);
    layout.live_peak = live_peak(scratch, rounded, count, n_steps);

    Ranked *best = NEW_ARRAY(scratch, Ranked, count);
    Ranked *tried = NEW_ARRAY(scratch, Ranked, count);
    int64_t lowest = INT64_MAX;
    for (Strategy strategy = 0; strategy < STRATEGIES && lowest > layout.live_peak; strategy++) {
        int64_t height = place(strategy, rounded, count, n_steps, tried);
        if (height < lowest) {
            lowest = height;
            memcpy(best, tried, (size_t)count * sizeof *best);
        }
    }
    qsort(best, (size_t)count, sizeof *best, compare_ranked);
    stack(arena, &layout, rounded, best, n_steps);
    arena_destroy(scratch);
    return layout;
}

int64_t layout_offsets(const Layout *layout, const int64_t *sizes, int64_t *offsets) {
    int64_t height = 0;
    for (int i = 0; i < layout->count; i++) {
        int64_t offset = 0;
        for (int j = layout->below_start[i]; j < layout->below_start[i + 1]; j++)
            offset = max_i64(offset, offsets[layout->below[j]] + sizes[layout->below[j]]);
        int tenant = layout->order[i];
        offsets[tenant] = round_up(offset, DEVICE_ALIGNMENT);
        if (sizes[tenant] > INT64_MAX - 2 * (int64_t)DEVICE_ALIGNMENT - offsets[tenant])
            fail(KILN_UNSUPPORTED, "the activations for these shapes need more than 2^63 bytes");
        height = max_i64(height, offsets[tenant] + sizes[tenant]);
    }
    return round_up(height, DEVICE_ALIGNMENT);
}
