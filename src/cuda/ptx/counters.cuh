// Counters in global memory, by which the blocks of a cooperative launch wait for each other.
#pragma once

// Adds 1. Whoever sees that also sees what this thread wrote, or saw through a barrier, before.
DEVICE void count_arrival(u32 *counter) {
#if __CUDA_ARCH__ >= 700
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
#else
    __threadfence();
    atomicAdd(counter, 1u);
#endif
}

// Waits until the counter, which may wrap, has reached `arrivals`. It traps after about a minute.
DEVICE void wait_for_arrivals(const u32 *counter, u32 arrivals) {
    for (u32 polls = 0; polls < 1u << 27; polls++) {
        u32 seen;
#if __CUDA_ARCH__ >= 700
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
#else
        seen = *(const volatile u32 *)counter;
        __threadfence();
#endif
        if ((int)(seen - arrivals) >= 0)
            return;
    }
    __trap();
}
