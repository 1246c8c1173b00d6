// The count, sum, mean and squares about the mean of a set of values.
#pragma once

struct alignas(16) Moments {
    float count, sum, mean, squares;
};

// Joins the moments of some sets of values. TEAM neighbouring lanes share the work, and all get the result.
template <int TEAM, typename Item> DEVICE Moments merged(int count, Item item) {
    const auto across_team = [](float x) {
        UNROLLED_FOR (int distance = 1; distance < TEAM; distance *= 2)
            x += __shfl_xor_sync(~0U, x, distance);
        return x;
    };
    Moments all = {};
#pragma unroll 8
    for (int i = threadIdx.x % TEAM; i < count; i += TEAM) {
        all.count += item(i).count;
        all.sum += item(i).sum;
    }
    all.count = across_team(all.count);
    all.sum = across_team(all.sum);
    all.mean = all.sum / fmaxf(all.count, 1);
#pragma unroll 8
    for (int i = threadIdx.x % TEAM; i < count; i += TEAM) {
        const float distance = item(i).mean - all.mean;
        all.squares += item(i).squares + item(i).count * distance * distance;
    }
    all.squares = across_team(all.squares);
    return all;
}
