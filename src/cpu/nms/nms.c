// Greedy non-maximum suppression, with a thread for each group of boxes.
#include "cpu/tactics.h"

enum { OPERAND_BOXES, OPERAND_ELIGIBLE, OPERAND_THRESHOLD, OPERAND_LIMIT };

static const double BOX_NS = 100;

typedef struct {
    float low_y, low_x, high_y, high_x;
} Box;

typedef struct {
    const Group *group;
    const KernelArgs *call;
    int64_t count, limit;
    float threshold;
} NmsRun;

static float area(Box box) { return (box.high_y - box.low_y) * (box.high_x - box.low_x); }

static float shared_length(float low_a, float high_a, float low_b, float high_b) {
    float length = (high_a < high_b ? high_a : high_b) - (low_a > low_b ? low_a : low_b);
    return length > 0 ? length : 0;
}

static bool overlaps_any(Box box, const Box *kept, int64_t count, float threshold) {
    for (int64_t i = 0; i < count; i++) {
        float shared = shared_length(box.low_y, box.high_y, kept[i].low_y, kept[i].high_y) *
                       shared_length(box.low_x, box.high_x, kept[i].low_x, kept[i].high_x);
        if (shared > 0 && shared / (area(box) + area(kept[i]) - shared) > threshold)
            return true;
    }
    return false;
}

static void nms_group(void *argument, int64_t number, int worker) {
    const NmsRun *run = argument;
    const Box *boxes = (const Box *)operand_data(run->group, run->call, OPERAND_BOXES) + number * run->count;
    const uint8_t *eligible =
        (const uint8_t *)operand_data(run->group, run->call, OPERAND_ELIGIBLE) + number * run->count;
    uint8_t *keeps = (uint8_t *)output_data(run->group, run->call, 0) + number * run->count;
    Box *kept = (Box *)workspace_share(run->call, run->count * (int64_t)sizeof(Box), worker);
    int64_t n_kept = 0;
    for (int64_t i = 0; i < run->count && !is_cancelled(run->call); i++) {
        keeps[i] = eligible[i] && n_kept < run->limit && !overlaps_any(boxes[i], kept, n_kept, run->threshold);
        if (keeps[i])
            kept[n_kept++] = boxes[i];
    }
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    if (group->kind == GROUP_NMS)
        propose_time(proposals, typical_elements(&group->anchor->shape) * BOX_NS);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Dim *sizes = kernel->group->anchor->shape.dims;
    kernel->workspace =
        workspace_of_shares(dim_min(sizes[0], dim_of(kernel->device->threads)), dim_times(sizes[1], sizeof(Box)));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Group *group = kernel->group;
    const int64_t groups = evaluate(call, group->anchor->shape.dims[0]);
    NmsRun run = {
        .group = group,
        .call = call,
        .count = evaluate(call, group->anchor->shape.dims[1]),
        .limit = *(const int64_t *)operand_data(group, call, OPERAND_LIMIT),
        .threshold = *(const float *)operand_data(group, call, OPERAND_THRESHOLD),
    };
    parallel_for(threads_for(kernel->device, (double)(groups * run.count) * BOX_NS), groups, nms_group, &run);
}

const Tactic cpu_nms = {.name = "nms.scalar", .generic = true, .propose = propose, .load = load, .enqueue = enqueue};
