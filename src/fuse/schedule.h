// Fusion: divides a graph into groups, and says which buffer each of their tensors lives in.
#pragma once

#include "fuse/group.h"

typedef struct {
    Graph *graph;
    VEC(Group *) groups; // in an order that they can run in
    // The graph's inputs first, then one for each of its outputs, in order. No two outputs share a buffer,
    // and a group writes each of them: an output that is an input or a constant is copied.
    VEC(Buffer *) buffers;
    struct Placement *placements; // by node id; private to fusion
} Schedule;

typedef enum {
    FUSE_VIEWS,       // only views are merged into their users
    FUSE_FOR_THREADS, // each element is computed alone, and a layer is dear
    FUSE_FOR_TILES,   // each step runs over a whole tile, even one that few of its elements need, and a layer is cheap
} FusionStyle;

// Bodies are not entered: each gets its own schedule. It removes dead nodes first. Everything lives in the model's
// arena.
Schedule *schedule_create(Graph *graph, FusionStyle style);

// Whether nothing but these groups uses the outputs of `group`. It holds until a chain is adopted.
bool group_only_feeds(const Group *group, Group *const *consumers, int n_consumers);

// Makes the GROUP_CHAIN of groups given in the schedule's order, without changing the schedule. Returns NULL if some
// other group has to run in the middle of them. Tensors that only the parts use have no port in the chain.
Group *schedule_chain(const Schedule *schedule, Group *const *parts, int n_parts);
// Puts a chain in the place of its parts. Buffers that it leaves unused stay in the list. Returns false, and changes
// nothing, if a part has gone or chains adopted since leave no order to run it in.
bool schedule_adopt(Schedule *schedule, Group *chain);
// Once the chains are adopted.
void schedule_add_repairs(Schedule *schedule);
