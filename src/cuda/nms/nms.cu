// Non-maximum suppression. One block settles a group's boxes in order, a batch at a time.
//
// A few long groups would leave most of the GPU idle, so they go in slabs: before a slab is settled, the whole GPU
// screens it against the boxes that earlier slabs kept.
#include "prelude.cuh"

constexpr int BATCH = 256, MASK_WORDS = BATCH / 32, HELPERS = THREADS / BATCH;

typedef Vector<float, 4> Box; // low y, low x, high y, high x

struct Kept {
    Box *boxes;  // [group][BOXES]
    i64 *counts; // [group]
};

DEVICE Box read_box(const Args &args, i64 at) {
    Box box;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        read_corner(args, (Index)(4 * at + i), box.at[i]);
    return box;
}

// Products are rounded on their own, as on the CPU, so both decide alike at the threshold.
DEVICE float area(const Box &box) { return __fmul_rn(box.at[2] - box.at[0], box.at[3] - box.at[1]); }

DEVICE bool overlaps(const Box &a, const Box &b, float threshold) {
    const float height = fminf(a.at[2], b.at[2]) - fmaxf(a.at[0], b.at[0]);
    const float width = fminf(a.at[3], b.at[3]) - fmaxf(a.at[1], b.at[1]);
    if (!(height > 0 && width > 0))
        return false;
    const float common = __fmul_rn(height, width);
    return common / (area(a) + area(b) - common) > threshold;
}

// Marks in the output which of a slab's boxes are still in the running. A warp for each.
KERNEL(SCREEN_THREADS) screen_slab(GRID_CONSTANT Args args, const Kept kept, i64 first, i64 size) {
    const i64 warp = (i64)blockIdx.x * (SCREEN_THREADS / 32) + threadIdx.x / 32, group = warp / size;
    const i64 at = group * BOXES + first + warp % size;
    pdl_wait();
    pdl_trigger();
    if (group >= GROUPS)
        return;
    bool alive;
    float threshold;
    i64 limit;
    read_eligible(args, (Index)at, alive);
    read_threshold(args, 0, threshold);
    read_limit(args, 0, limit);
    const i64 count = kept.counts[group];
    const Box box = read_box(args, at);
    alive = alive && count < limit;
    for (i64 other = threadIdx.x % 32; alive && other - threadIdx.x % 32 < count; other += 32)
        alive = !__any_sync(~0u, other < count && overlaps(box, kept.boxes[group * BOXES + other], threshold));
    if (threadIdx.x % 32 == 0)
        ((bool *)args.ports[OUTPUT_PORT])[at] = alive;
}

struct BoxBatch {
    Box boxes[BATCH];
    u32 beats[BATCH][MASK_WORDS + 1]; // for each box, the later ones that it would suppress
    u32 alive[MASK_WORDS];
};

// One warp goes through the batch in order, and leaves alive the first `room` boxes that none before them beats.
DEVICE void settle_batch(BoxBatch &batch, i64 room) {
    const u32 lane = threadIdx.x;
    u32 undecided = lane < MASK_WORDS ? batch.alive[lane] : 0, chosen = 0;
    for (u32 word = 0; word < MASK_WORDS; word++) {
        for (u32 pending; room > 0 && (pending = __shfl_sync(~0u, undecided, word)); room--) {
            const u32 bit = __ffs(pending) - 1, mine = lane == word ? 1u << bit : 0;
            chosen |= mine;
            undecided &= lane < MASK_WORDS ? ~(batch.beats[word * 32 + bit][lane] | mine) : 0;
        }
    }
    if (lane < MASK_WORDS)
        batch.alive[lane] = chosen;
}

KERNEL(THREADS) settle_slab(GRID_CONSTANT Args args, const Kept kept, i64 first, i64 size) {
    __shared__ BoxBatch batch;
    const i64 group = blockIdx.x, end = first + size;
    const u32 mine = threadIdx.x % BATCH, helper = threadIdx.x / BATCH, word = mine / 32, bit = 1u << mine % 32;
    bool *results = (bool *)args.ports[OUTPUT_PORT] + group * BOXES;
    Box *kept_boxes = kept.boxes + group * BOXES;
    pdl_wait();
    pdl_trigger();
    float threshold;
    i64 limit;
    read_threshold(args, 0, threshold);
    read_limit(args, 0, limit);
    const i64 screened = first ? kept.counts[group] : 0;
    i64 count = screened, start = first;

    for (; start < end && count < limit; start += BATCH) {
        const i64 at = start + mine;
        bool alive = false;
        if (at < end && first)
            alive = results[at];
        else if (at < end)
            read_eligible(args, (Index)(group * BOXES + at), alive);
        const Box box = alive ? read_box(args, group * BOXES + at) : Box{};
        const u32 eligible = __ballot_sync(~0u, alive);
        if (helper == 0)
            batch.boxes[mine] = box;
        if (helper == 0 && bit == 1)
            batch.alive[word] = eligible;
        if (__syncthreads_or(alive)) {
            for (i64 other = screened + helper; alive && other < count; other += HELPERS)
                alive = !overlaps(box, kept_boxes[other], threshold);
            if (!alive)
                atomicAnd(&batch.alive[word], ~bit);
            __syncthreads();
            for (u32 other_word = helper; other_word < MASK_WORDS; other_word += HELPERS) {
                u32 beaten = 0, others = other_word >= word && batch.alive[word] & bit ? batch.alive[other_word] : 0;
                for (; others; others &= others - 1) {
                    const u32 other = __ffs(others) - 1;
                    beaten |= (u32)overlaps(box, batch.boxes[other_word * 32 + other], threshold) << other;
                }
                batch.beats[mine][other_word] = beaten;
            }
            __syncthreads();
            if (threadIdx.x < 32)
                settle_batch(batch, limit - count);
            __syncthreads();
        }
        i64 place = count;
        UNROLLED_FOR (int i = 0; i < MASK_WORDS; i++) {
            count += __popc(batch.alive[i]);
            place += __popc(batch.alive[i] & (i < word ? ~0u : i == word ? bit - 1 : 0));
        }
        if (helper == 0 && at < end)
            results[at] = batch.alive[word] & bit;
        if (helper == 0 && batch.alive[word] & bit)
            kept_boxes[place] = box;
        __syncthreads();
    }
    for (i64 at = start + threadIdx.x; at < end; at += THREADS)
        results[at] = false;
    if (threadIdx.x == 0 && (count != screened || !first))
        kept.counts[group] = count;
}
