// The memory planner.
#include "base/hash.h"
#include "check.h"
#include "program/memory_plan.h"

static uint64_t state;

static int64_t random_below(int64_t limit) { return (int64_t)(hash_word(0, ++state) % (uint64_t)limit); }

// Tensors of a network: most die at once, and some are kept for a skip connection.
static LiveRange *network(Arena *arena, int count, int longest_life) {
    LiveRange *live_ranges = NEW_ARRAY(arena, LiveRange, count);
    for (int i = 0; i < count; i++) {
        int64_t life = random_below(4) ? 1 : 1 + random_below(longest_life);
        live_ranges[i] = (LiveRange){(int64_t)4096 << random_below(6), i, (int)min_i64(i + life, count - 1)};
    }
    return live_ranges;
}

static int64_t height_at_planned_sizes(Arena *arena, const MemoryPlan *memory_plan, const LiveRange *live_ranges) {
    int64_t *sizes = NEW_ARRAY(arena, int64_t, memory_plan->count);
    for (int i = 0; i < memory_plan->count; i++)
        sizes[i] = live_ranges[i].size;
    return memory_plan_offsets(memory_plan, sizes, NEW_ARRAY(arena, int64_t, memory_plan->count));
}

static void live_ranges_never_overlap_at_any_sizes(void) {
    enum { LIVE_RANGES = 150 };
    for (int round = 0; round < 200; round++) {
        Arena *arena = arena_scratch();
        const LiveRange *live_ranges = network(arena, LIVE_RANGES, 1 + round);
        MemoryPlan memory_plan = memory_plan_create(arena, live_ranges, LIVE_RANGES, LIVE_RANGES);
        int64_t sizes[LIVE_RANGES];
        int64_t offsets[LIVE_RANGES];
        for (int i = 0; i < LIVE_RANGES; i++)
            sizes[i] = random_below(3) ? random_below(100000) : 0;
        int64_t height = memory_plan_offsets(&memory_plan, sizes, offsets);
        for (int i = 0; i < LIVE_RANGES; i++) {
            CHECK(offsets[i] + sizes[i] <= height);
            for (int later = i + 1; later <= live_ranges[i].last; later++)
                CHECK(offsets[i] + sizes[i] <= offsets[later] || offsets[later] + sizes[later] <= offsets[i]);
        }
        arena_destroy(arena);
    }
}

static void the_block_is_near_the_live_peak(void) {
    enum { LIVE_RANGES = 300 };
    for (int round = 0; round < 100; round++) {
        Arena *arena = arena_scratch();
        const LiveRange *live_ranges = network(arena, LIVE_RANGES, 1 + round);
        MemoryPlan memory_plan = memory_plan_create(arena, live_ranges, LIVE_RANGES, LIVE_RANGES);
        int64_t height = height_at_planned_sizes(arena, &memory_plan, live_ranges);
        CHECK(height >= memory_plan.live_peak && height * 10 <= memory_plan.live_peak * 12);
        arena_destroy(arena);
    }
}

static void the_order_is_linear_when_much_is_alive(void) {
    enum { LIVE_RANGES = 20000 };
    Arena *arena = arena_scratch();
    const LiveRange *live_ranges = network(arena, LIVE_RANGES, LIVE_RANGES);
    MemoryPlan memory_plan = memory_plan_create(arena, live_ranges, LIVE_RANGES, LIVE_RANGES);
    CHECK(memory_plan.below_start[LIVE_RANGES] <= 3 * LIVE_RANGES);
    CHECK(height_at_planned_sizes(arena, &memory_plan, live_ranges) * 10 <= memory_plan.live_peak * 12);
}

static void sizes_that_overflow_are_refused(void) {
    const LiveRange live_ranges[] = {{1, 0, 0}, {1, 0, 0}};
    MemoryPlan memory_plan = memory_plan_create(arena_scratch(), live_ranges, COUNT(live_ranges), 1);
    const int64_t sizes[] = {INT64_MAX / 2, INT64_MAX / 2};
    int64_t offsets[COUNT(live_ranges)];
    CHECK_FAILS(memory_plan_offsets(&memory_plan, sizes, offsets), KILN_UNSUPPORTED, "2^63");
}

int main(void) {
    RUN(live_ranges_never_overlap_at_any_sizes);
    RUN(the_block_is_near_the_live_peak);
    RUN(the_order_is_linear_when_much_is_alive);
    RUN(sizes_that_overflow_are_refused);
    return 0;
}
