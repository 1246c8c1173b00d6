// The memory planner.
#include "base/hash.h"
#include "check.h"
#include "program/memory_plan.h"

static uint64_t state;

static int64_t random_below(int64_t limit) { return (int64_t)(hash_word(0, ++state) % (uint64_t)limit); }

// Tensors of a network: most die at once, and some are kept for a skip connection.
static Tenant *network(Arena *arena, int count, int longest_life) {
    Tenant *tenants = NEW_ARRAY(arena, Tenant, count);
    for (int i = 0; i < count; i++) {
        int64_t life = random_below(4) ? 1 : 1 + random_below(longest_life);
        tenants[i] = (Tenant){(int64_t)4096 << random_below(6), i, (int)min_i64(i + life, count - 1)};
    }
    return tenants;
}

static int64_t height_at_planned_sizes(Arena *arena, const Layout *layout, const Tenant *tenants) {
    int64_t *sizes = NEW_ARRAY(arena, int64_t, layout->count);
    for (int i = 0; i < layout->count; i++)
        sizes[i] = tenants[i].size;
    return layout_offsets(layout, sizes, NEW_ARRAY(arena, int64_t, layout->count));
}

static void tenants_never_overlap_at_any_sizes(void) {
    enum { TENANTS = 150 };
    for (int round = 0; round < 200; round++) {
        Arena *arena = arena_scratch();
        const Tenant *tenants = network(arena, TENANTS, 1 + round);
        Layout layout = layout_plan(arena, tenants, TENANTS, TENANTS);
        int64_t sizes[TENANTS];
        int64_t offsets[TENANTS];
        for (int i = 0; i < TENANTS; i++)
            sizes[i] = random_below(3) ? random_below(100000) : 0;
        int64_t height = layout_offsets(&layout, sizes, offsets);
        for (int i = 0; i < TENANTS; i++) {
            CHECK(offsets[i] + sizes[i] <= height);
            for (int later = i + 1; later <= tenants[i].last; later++)
                CHECK(offsets[i] + sizes[i] <= offsets[later] || offsets[later] + sizes[later] <= offsets[i]);
        }
        arena_destroy(arena);
    }
}

static void the_block_is_near_the_live_peak(void) {
    enum { TENANTS = 300 };
    for (int round = 0; round < 100; round++) {
        Arena *arena = arena_scratch();
        const Tenant *tenants = network(arena, TENANTS, 1 + round);
        Layout layout = layout_plan(arena, tenants, TENANTS, TENANTS);
        int64_t height = height_at_planned_sizes(arena, &layout, tenants);
        CHECK(height >= layout.live_peak && height * 10 <= layout.live_peak * 12);
        arena_destroy(arena);
    }
}

static void the_order_is_linear_when_much_is_alive(void) {
    enum { TENANTS = 20000 };
    Arena *arena = arena_scratch();
    const Tenant *tenants = network(arena, TENANTS, TENANTS);
    Layout layout = layout_plan(arena, tenants, TENANTS, TENANTS);
    CHECK(layout.below_start[TENANTS] <= 3 * TENANTS);
    CHECK(height_at_planned_sizes(arena, &layout, tenants) * 10 <= layout.live_peak * 12);
}

static void sizes_that_overflow_are_refused(void) {
    const Tenant tenants[] = {{1, 0, 0}, {1, 0, 0}};
    Layout layout = layout_plan(arena_scratch(), tenants, COUNT(tenants), 1);
    const int64_t sizes[] = {INT64_MAX / 2, INT64_MAX / 2};
    int64_t offsets[COUNT(tenants)];
    CHECK_FAILS(layout_offsets(&layout, sizes, offsets), KILN_UNSUPPORTED, "2^63");
}

int main(void) {
    RUN(tenants_never_overlap_at_any_sizes);
    RUN(the_block_is_near_the_live_peak);
    RUN(the_order_is_linear_when_much_is_alive);
    RUN(sizes_that_overflow_are_refused);
    return 0;
}
