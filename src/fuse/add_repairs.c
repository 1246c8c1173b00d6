// Follows each convolution whose weights have gaps with the group that repairs its results.
#include "fuse/schedule.h"

static Group *repair_of(Arena *arena, const Group *group) {
    Group *repair = arena_copy(arena, group, sizeof *group);
    repair->kind = GROUP_REPAIR;
    repair->digest = digest_facts("repair", &group->digest, sizeof group->digest);
    return repair;
}

bool group_has_gaps(const Group *group) {
    return group->anchor && group->anchor->op == OP_CONV && group->anchor->attrs.gemm.has_gaps;
}

void schedule_add_repairs(Schedule *schedule) {
    Arena *arena = schedule->graph->model->arena;
    const Schedule before = *schedule;
    schedule->groups.items = NULL;
    schedule->groups.count = schedule->groups.capacity = 0;
    for (int i = 0; i < before.groups.count; i++) {
        Group *group = before.groups.items[i];
        VEC_PUSH(arena, &schedule->groups, group);
        if (group_has_gaps(group))
            VEC_PUSH(arena, &schedule->groups, repair_of(arena, group));
    }
}
