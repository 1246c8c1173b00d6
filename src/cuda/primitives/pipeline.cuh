// A pipeline of stages in shared memory, which a producer fills and consumers empty: sm_90 and later.
//
// Each stage has two barriers. `full` ends a phase when the stage's data has come, and `empty` when every consumer has
// finished with it. The stages are used in turn, so each lap flips the phase to wait for.
#pragma once

#include "ptx/hopper.cuh"

// One thread's place in it. `barriers` gives the addresses full(stage) and empty(stage).
template <typename Barriers, u32 COUNT> struct Pipeline {
    Barriers barriers;
    u32 stage = 0, phase = 0;

    DEVICE u32 full() const { return barriers.full(stage); }
    DEVICE u32 empty() const { return barriers.empty(stage); }
    DEVICE void wait_until_full() const { barrier_wait(full(), phase); }
    // The inverted phase lets the first lap pass, when nothing has been released yet.
    DEVICE void wait_until_empty() const { barrier_wait(empty(), phase ^ 1); }

    DEVICE void advance() {
        if (++stage == COUNT)
            stage = 0, phase ^= 1;
    }
    DEVICE void skip(u32 steps) {
        phase ^= (stage + steps) / COUNT & 1;
        stage = (stage + steps) % COUNT;
    }
};
