// Norms over many pixels, such as group and instance norms: the mean and the variance come from one pass.
//
// The tensor is [images, PIXELS, channels], and a group is INNER neighbouring channels of all of an image's pixels. A
// block takes a slab of whole groups, and shares its pixels with SPLITS - 1 others. A thread stays with one vector of
// WIDTH channels, each PART of which lies in one group.
//
// A small tensor takes one kernel, whose clusters read it a second time from their caches. A large one is SPREAD over
// three: gather, merge and apply.
#include "prelude.cuh" // read_vector(), store_pixels() and store_group()

#if SPLITS > 1 && !SPREAD
#include "ptx/hopper.cuh"
#endif

constexpr int PARTS = WIDTH / PART, SLAB_GROUPS = SLAB_VECTORS * WIDTH / INNER, GROUP_PARTS = INNER / PART;

// Calls take(group, moments, lane) in each lane of a team, for each of the slab's groups, from item(group, i).
template <int COUNT, typename Item, typename Take> DEVICE void merge_groups(Item item, Take take) {
    for (int first = 0; first < SLAB_GROUPS; first += THREADS / TEAM_LANES) {
        const int group = first + threadIdx.x / TEAM_LANES;
        const Moments all = merged<TEAM_LANES>(COUNT, [&](int i) { return item(min(group, SLAB_GROUPS - 1), i); });
        if (group < SLAB_GROUPS)
            take(group, all, threadIdx.x % TEAM_LANES);
    }
}

// BATCH of a thread's pixels. Those past the end read the first pixel instead, which needs no branch.
struct Pixels {
    Index at[BATCH];
    bool exists[BATCH];
};

struct Place {
    const Args &args;
    const Index image, slab, split;
    const int lane = threadIdx.x % SLAB_VECTORS, pixel_thread = threadIdx.x / SLAB_VECTORS;

    DEVICE Place(const Args &args, Index splits)
        : args(args), image(blockIdx.x / splits / SLABS), slab(blockIdx.x / splits % SLABS),
          split(blockIdx.x % splits) {}
    DEVICE Index vector() const { return slab * SLAB_VECTORS + lane; }
    DEVICE int group_of(int part) const { return (lane * PARTS + part) / GROUP_PARTS; }
    DEVICE Index first_group() const { return (image * SLABS + slab) * SLAB_GROUPS; }

    DEVICE Pixels pixels(Index first, Index spacing) const {
        Pixels batch;
        UNROLLED_FOR (int i = 0; i < BATCH; i++) {
            const Index pixel = first + pixel_thread + i * spacing;
            batch.exists[i] = pixel < PIXELS && pixel_thread < PIXEL_THREADS;
            batch.at[i] = batch.exists[i] ? pixel : 0;
        }
        return batch;
    }

    static constexpr int SPACING = SPLITS * PIXEL_THREADS;
    DEVICE Index batches() const { return divide_up<Index>(PIXELS, BATCH * SPACING); }
    DEVICE Pixels batch(Index index) const { return pixels(index * BATCH * SPACING + split * PIXEL_THREADS, SPACING); }

    // It loads the constants, and returns what takes the moments of each part and stores the results.
    DEVICE auto prepare_store(const Pixels &pixels) const {
        return store_pixels(args, image, vector(), EACH_PIXEL(pixels));
    }
};

// Each batch is centred on its own mean, and then joins the others by Chan's rule, so no digits cancel.
DEVICE void add_batch(const Place &place, const Pixels &pixels, Moments (&moments)[PARTS]) {
    float values[BATCH][WIDTH], count = 0;
    UNROLLED_FOR (int i = 0; i < BATCH; i++) {
        read_vector(place.args, place.image, place.vector(), pixels.at[i], values[i]);
        count += pixels.exists[i] ? PART : 0;
    }
    const float before = moments[0].count;
    const float per_new = approximate_reciprocal(fmaxf(count, 1));
    const float per_all = approximate_reciprocal(fmaxf(before + count, 1));
    UNROLLED_FOR (int part = 0; part < PARTS; part++) {
        const auto total = [&](auto term) {
            float sum = 0;
            UNROLLED_FOR (int i = 0; i < BATCH; i++) {
                float own = term(values[i][part * PART]);
                UNROLLED_FOR (int j = 1; j < PART; j++)
                    own += term(values[i][part * PART + j]);
                sum += pixels.exists[i] ? own : 0;
            }
            return sum;
        };
        Moments &all = moments[part];
        const float sum = total([](float x) { return x; }), mean = sum * per_new, distance = mean - all.mean;
        all.squares +=
            total([&](float x) { return (x - mean) * (x - mean); }) + before * per_all * count * distance * distance;
        all.count = before + count;
        all.sum += sum;
        all.mean = all.sum * per_all;
    }
}

// The moments of the block's own pixels. It starts at the end, which the kernel before has left in the cache.
template <typename Take> DEVICE void gather_block(const Place &place, Take take) {
    __shared__ Moments of_threads[THREADS * PARTS];
    Moments moments[PARTS] = {};
#pragma unroll 2
    for (Index index = place.batches() - 1; index >= 0; index--)
        add_batch(place, place.batch(index), moments);
    UNROLLED_FOR (int part = 0; part < PARTS; part++)
        of_threads[threadIdx.x * PARTS + part] = moments[part];
    __syncthreads();
    merge_groups<PIXEL_THREADS * GROUP_PARTS>(
        [&](int group, int i) {
            return of_threads[i / GROUP_PARTS * SLAB_VECTORS * PARTS + group * GROUP_PARTS + i % GROUP_PARTS];
        },
        take);
}

#if SPREAD

// The workspace has each group's moments, and then those of each of its splits.
DEVICE Moments *totals(const Args &args) { return (Moments *)args.workspace; }
DEVICE Moments *of_splits(const Args &args, Index group) { return totals(args) + ALL_GROUPS + (i64)group * SPLITS; }

KERNEL(THREADS) gather(GRID_CONSTANT Args args) {
    const Place place(args, SPLITS);
    pdl_wait();
    pdl_trigger();
    gather_block(place, [&](int group, Moments moments, int lane) {
        if (lane == 0)
            of_splits(args, place.first_group() + group)[place.split] = moments;
    });
}

// A warp for each group.
KERNEL(32) merge(GRID_CONSTANT Args args) {
    pdl_wait();
    pdl_trigger();
    const Moments all = merged<32>(SPLITS, [&](int i) { return of_splits(args, blockIdx.x)[i]; });
    if (threadIdx.x == 0) {
        totals(args)[blockIdx.x] = all;
        store_group(args, blockIdx.x, &all);
    }
}

KERNEL(THREADS) apply(GRID_CONSTANT Args args) {
    const Place place(args, divide_up<Index>(PIXELS, BATCH * PIXEL_THREADS));
    const auto store = place.prepare_store(place.pixels(place.split * BATCH * PIXEL_THREADS, PIXEL_THREADS));
    pdl_wait();
    pdl_trigger();
    Moments moments[PARTS];
    UNROLLED_FOR (int part = 0; part < PARTS; part++)
        moments[part] = totals(args)[place.first_group() + place.group_of(part)];
    store(moments);
}

#else

KERNEL(THREADS) normalize(GRID_CONSTANT Args args) {
    __shared__ Moments totals[SLAB_GROUPS];
    const Place place(args, SPLITS);
    const auto keep = [&](int group, Moments moments, int lane) {
        if (lane == 0)
            totals[group] = moments;
        if (lane == 0 && place.split == 0)
            store_group(args, place.first_group() + group, &moments);
    };
    const auto store_first = place.prepare_store(place.batch(0));
#if SPLITS > 1
    cluster_arrive<false>(); // a block must have started before another writes to it
    cluster_wait();
#endif
    pdl_wait();
    pdl_trigger();
#if SPLITS > 1
    __shared__ Moments of_splits[SLAB_GROUPS][SPLITS];
    gather_block(place, [&](int group, Moments own, int lane) {
        for (int rank = lane; rank < SPLITS; rank += TEAM_LANES)
            store_in_block(in_block(shared_address(&of_splits[group][place.split]), rank),
                           {own.count, own.sum, own.mean, own.squares});
    });
    cluster_arrive();
    cluster_wait();
    merge_groups<SPLITS>([&](int group, int i) { return of_splits[group][i]; }, keep);
#else
    gather_block(place, keep);
#endif
    __syncthreads();
    Moments moments[PARTS];
    UNROLLED_FOR (int part = 0; part < PARTS; part++)
        moments[part] = totals[place.group_of(part)];
    if (place.batches() > 0)
        store_first(moments);
#pragma unroll 1
    for (Index index = 1; index < place.batches(); index++)
        place.prepare_store(place.batch(index))(moments);
}

#endif
