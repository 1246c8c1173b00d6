// CUDA's barriers, shuffles, votes and matches.
#pragma once

inline void __syncthreads() { emulator_barrier_sync(0, 0, 0); }
inline int __syncthreads_count(int vote) { return emulator_barrier_sync(0, 0, vote); }
inline int __syncthreads_or(int vote) { return emulator_barrier_sync(0, 0, vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator_barrier_sync(0, 0, !vote) == 0; }

namespace emulation {

struct Exchange {
    unsigned long long given, received;
    int source; // for shuffles
};

inline int lane() { return (int)threadIdx.x % warpSize; }

// What comes from a lane that takes no part is undefined, so here it is NaN.
inline void shuffle_lanes(Exchange *const *lanes) {
    for (int i = 0; i < warpSize; i++)
        if (lanes[i])
            lanes[i]->received = lanes[lanes[i]->source] ? lanes[lanes[i]->source]->given : ~0ULL;
}

template <typename Combine> inline void fold_lanes(Exchange *const *lanes, Combine combine) {
    unsigned long long result = 0;
    for (int i = 0; i < warpSize; i++)
        if (lanes[i])
            result = combine(result, lanes[i]->given, i);
    for (int i = 0; i < warpSize; i++)
        if (lanes[i])
            lanes[i]->received = result;
}

inline void ballot_lanes(Exchange *const *lanes) {
    fold_lanes(lanes, [](auto bits, auto vote, int lane) { return bits | vote << lane; });
}
inline void add_lanes(Exchange *const *lanes) {
    fold_lanes(lanes, [](auto sum, auto value, int) { return sum + value; });
}
inline void or_lanes(Exchange *const *lanes) {
    fold_lanes(lanes, [](auto bits, auto value, int) { return bits | value; });
}
inline void max_lanes(Exchange *const *lanes) {
    fold_lanes(lanes, [](auto largest, auto value, int) { return max(largest, value); });
}
inline void sync_lanes(Exchange *const *) {}

inline void match_lanes(Exchange *const *lanes) {
    for (int i = 0; i < warpSize; i++)
        for (int other = 0; other < warpSize && lanes[i]; other++)
            if (lanes[other] && lanes[other]->given == lanes[i]->given)
                lanes[i]->received |= 1U << other;
}

template <void (*combine)(Exchange *const *), typename Result, typename T>
inline Result exchange(unsigned mask, T value, int source = 0) {
    static_assert(sizeof(T) <= sizeof(Exchange::given));
    Exchange record = {0, 0, source};
    __builtin_memcpy(&record.given, &value, sizeof value);
    warp_collective<Exchange, combine>(record, mask);
    Result result;
    __builtin_memcpy(&result, &record.received, sizeof result);
    return result;
}

// Narrow integers are promoted, as CUDA's overloads do.
template <typename T> inline auto shuffle(unsigned mask, T value, int source) {
    return exchange<shuffle_lanes, decltype(+value)>(mask, +value, source);
}

// Unsigned order is signed order with the top bit flipped.
template <typename T> constexpr unsigned order_flip = (T)-1 < 0 ? 1U << 31 : 0;

} // namespace emulation

inline void __syncwarp(unsigned mask = ~0U) { emulation::exchange<emulation::sync_lanes, int>(mask, 0); }

template <typename T> inline auto __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return emulation::shuffle(mask, value, (emulation::lane() & -width) | (source & (width - 1)));
}
template <typename T> inline auto __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
    const int lane = emulation::lane();
    return emulation::shuffle(mask, value, lane % width >= (int)distance ? lane - distance : lane);
}
template <typename T> inline auto __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = warpSize) {
    const int lane = emulation::lane();
    return emulation::shuffle(mask, value, lane % width + (int)distance < width ? lane + distance : lane);
}
template <typename T> inline auto __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
    const int lane = emulation::lane(), source = (lane ^ bits) % warpSize;
    return emulation::shuffle(mask, value, source / width <= lane / width ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulation::exchange<emulation::ballot_lanes, unsigned>(mask, vote != 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

#if __CUDA_ARCH__ >= 700
template <typename T> inline unsigned __match_any_sync(unsigned mask, T value) {
    return emulation::exchange<emulation::match_lanes, unsigned>(mask, value);
}
#endif

#if __CUDA_ARCH__ >= 800
template <typename T> inline T __reduce_add_sync(unsigned mask, T value) {
    return emulation::exchange<emulation::add_lanes, T>(mask, value);
}
template <typename T> inline T __reduce_max_sync(unsigned mask, T value) {
    constexpr unsigned flip = emulation::order_flip<T>;
    return emulation::exchange<emulation::max_lanes, unsigned>(mask, value ^ flip) ^ flip;
}
template <typename T> inline T __reduce_min_sync(unsigned mask, T value) { return ~__reduce_max_sync(mask, ~value); }
inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
    return emulation::exchange<emulation::or_lanes, unsigned>(mask, value);
}
inline unsigned __reduce_and_sync(unsigned mask, unsigned value) { return ~__reduce_or_sync(mask, ~value); }
#endif
