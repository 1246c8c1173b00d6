#include "program/memory_plan.h"

#include "backend/resources.h"

// Larger live ranges are planned as if they had this size, so that sums cannot overflow.
static const int64_t LARGEST_PLANNED = (int64_t)1 << 40;
// After this many tries at a gap a live range goes on top, which bounds the time for any graph.
enum { MOST_TRIES = 256 };
enum { TREE_DEPTH = 32, WORD_BITS = 64 };

// ---- Which offsets are taken when: a segment tree over the steps, of sets of merged ranges ----

typedef struct {
    int64_t start, end;
} ByteRange;

typedef VEC(ByteRange) ByteRanges; // in order, and not touching

typedef struct {
    ByteRanges throughout; // taken at every step of this part of the tree
    ByteRanges sometime;   // taken at any of them
} Period;

// The first range that ends after `offset`.
static int ranges_after(const ByteRanges *ranges, int64_t offset) {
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

static void ranges_add(Arena *arena, ByteRanges *ranges, ByteRange range) {
    int from = ranges_after(ranges, range.start - 1);
    int to = from;
    for (; to < ranges->count && ranges->items[to].start <= range.end; to++) {
        range.start = min_i64(range.start, ranges->items[to].start);
        range.end = max_i64(range.end, ranges->items[to].end);
    }
    int tail = ranges->count - to;
    if (to == from)
        VEC_PUSH(arena, ranges, range);
    memmove(ranges->items + from + 1, ranges->items + to, (size_t)tail * sizeof(ByteRange));
    ranges->items[from] = range;
    ranges->count = from + 1 + tail;
}

// The parts of the tree that a lifetime meets.
typedef struct {
    Period *periods[4 * TREE_DEPTH];
    bool covered[4 * TREE_DEPTH];
    int count;
} Overlap;

static void meet(Period *tree, int node, int low, int high, const LiveRange *live_range, Overlap *meeting) {
    if (live_range->last < low || live_range->first > high)
        return;
    bool covered = live_range->first <= low && high <= live_range->last;
    meeting->periods[meeting->count] = &tree[node];
    meeting->covered[meeting->count++] = covered;
    if (!covered) {
        int middle = (low + high) / 2;
        meet(tree, 2 * node, low, middle, live_range, meeting);
        meet(tree, 2 * node + 1, middle + 1, high, live_range, meeting);
    }
}

static int64_t lowest_gap(const Overlap *meeting, int64_t size) {
    int64_t offset = 0;
    bool moved = true;
    for (int tries = 0; moved; tries++) {
        moved = false;
        for (int i = 0; i < meeting->count; i++) {
            const Period *period = meeting->periods[i];
            const ByteRanges *taken = meeting->covered[i] ? &period->sometime : &period->throughout;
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
    int live_range;
} Ranked;

static int compare_ranked(const void *left, const void *right) {
    const Ranked *a = left;
    const Ranked *b = right;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : a->live_range - b->live_range;
}

typedef enum { LARGEST_FIRST, BULKIEST_FIRST, EARLIEST_FIRST, LATEST_FIRST, STRATEGIES } Strategy;

static double strategy_key(Strategy strategy, const LiveRange *live_range) {
    switch (strategy) {
    case LARGEST_FIRST: return -(double)live_range->size;
    case BULKIEST_FIRST: return -(double)live_range->size * (live_range->last - live_range->first + 1);
    case EARLIEST_FIRST: return live_range->first;
    default: return -live_range->last;
    }
}

// Puts each live range in turn into the lowest gap that holds it. Returns the height, and the offsets as keys.
static int64_t place(Strategy strategy, const LiveRange *live_ranges, int count, int n_steps, Ranked *placed) {
    Arena *scratch = arena_scratch();
    Period *tree = NEW_ARRAY(scratch, Period, 4 * (size_t)n_steps);
    for (int i = 0; i < count; i++)
        placed[i] = (Ranked){strategy_key(strategy, &live_ranges[i]), i};
    qsort(placed, (size_t)count, sizeof *placed, compare_ranked);

    int64_t height = 0;
    for (int i = 0; i < count; i++) {
        const LiveRange *live_range = &live_ranges[placed[i].live_range];
        Overlap meeting;
        meeting.count = 0;
        meet(tree, 1, 0, n_steps - 1, live_range, &meeting);
        int64_t offset = lowest_gap(&meeting, live_range->size);
        ByteRange range = {offset, offset + live_range->size};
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

// The topmost live range at each step, as stretches of steps.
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

// A live range need only sit above those that it covers on the skyline, since they sit above the rest. It removes each
// stretch that it covers and adds at most two, so the pairs are linear in the live ranges.
static void stack(Arena *arena, MemoryPlan *memory_plan, const LiveRange *live_ranges, const Ranked *lowest_first,
                  int n_steps) {
    Arena *scratch = arena_scratch();
    Skyline skyline = {NEW_ARRAY(scratch, uint64_t, n_steps / WORD_BITS + 1), NEW_ARRAY(scratch, int, n_steps + 1)};
    skyline.starts[0] = step_bit(0);
    skyline.top[0] = -1;
    memory_plan->order = NEW_ARRAY(arena, int, memory_plan->count);
    memory_plan->below_start = NEW_ARRAY(arena, int, memory_plan->count + 1);
    VEC(int) below = {0};
    for (int i = 0; i < memory_plan->count; i++) {
        int index = lowest_first[i].live_range;
        const LiveRange *live_range = &live_ranges[index];
        skyline_split(&skyline, live_range->first);
        skyline_split(&skyline, live_range->last + 1);
        for (int step = live_range->first; step <= live_range->last; step = skyline_join(&skyline, step))
            if (skyline.top[step] >= 0)
                VEC_PUSH(arena, &below, skyline.top[step]);
        skyline.starts[live_range->first / WORD_BITS] |= step_bit(live_range->first);
        skyline.top[live_range->first] = index;
        memory_plan->order[i] = index;
        memory_plan->below_start[i + 1] = below.count;
    }
    memory_plan->below = below.items;
    arena_destroy(scratch);
}

static int64_t live_peak(Arena *scratch, const LiveRange *live_ranges, int count, int n_steps) {
    int64_t *change = NEW_ARRAY(scratch, int64_t, n_steps + 1);
    for (int i = 0; i < count; i++) {
        change[live_ranges[i].first] += live_ranges[i].size;
        change[live_ranges[i].last + 1] -= live_ranges[i].size;
    }
    int64_t peak = 0;
    int64_t live = 0;
    for (int step = 0; step < n_steps; step++) {
        live += change[step];
        peak = max_i64(peak, live);
    }
    return peak;
}

MemoryPlan memory_plan_create(Arena *arena, const LiveRange *live_ranges, int count, int n_steps) {
    MemoryPlan memory_plan = {.count = count};
    if (!count)
        return memory_plan;
    Arena *scratch = arena_scratch();
    LiveRange *rounded = arena_copy(scratch, live_ranges, (size_t)count * sizeof *live_ranges);
    // One that is empty at this shape still needs its place in the order.
    for (int i = 0; i < count; i++)
        rounded[i].size = round_up(min_i64(max_i64(rounded[i].size, 1), LARGEST_PLANNED), DEVICE_ALIGNMENT);
    memory_plan.live_peak = live_peak(scratch, rounded, count, n_steps);

    Ranked *best = NEW_ARRAY(scratch, Ranked, count);
    Ranked *tried = NEW_ARRAY(scratch, Ranked, count);
    int64_t lowest = INT64_MAX;
    for (Strategy strategy = 0; strategy < STRATEGIES && lowest > memory_plan.live_peak; strategy++) {
        int64_t height = place(strategy, rounded, count, n_steps, tried);
        if (height < lowest) {
            lowest = height;
            memcpy(best, tried, (size_t)count * sizeof *best);
        }
    }
    qsort(best, (size_t)count, sizeof *best, compare_ranked);
    stack(arena, &memory_plan, rounded, best, n_steps);
    arena_destroy(scratch);
    return memory_plan;
}

int64_t memory_plan_offsets(const MemoryPlan *memory_plan, const int64_t *sizes, int64_t *offsets) {
    int64_t height = 0;
    for (int i = 0; i < memory_plan->count; i++) {
        int64_t offset = 0;
        for (int j = memory_plan->below_start[i]; j < memory_plan->below_start[i + 1]; j++)
            offset = max_i64(offset, offsets[memory_plan->below[j]] + sizes[memory_plan->below[j]]);
        int live_range = memory_plan->order[i];
        offsets[live_range] = round_up(offset, DEVICE_ALIGNMENT);
        if (sizes[live_range] > INT64_MAX - 2 * (int64_t)DEVICE_ALIGNMENT - offsets[live_range])
            fail(KILN_UNSUPPORTED, "the activations for these shapes need more than 2^63 bytes");
        height = max_i64(height, offsets[live_range] + sizes[live_range]);
    }
    return round_up(height, DEVICE_ALIGNMENT);
}
