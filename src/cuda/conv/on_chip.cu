// Convolutions whose inputs lie in shared memory, on mma.sync. Each input pixel comes from memory once, not once a tap.
//
// A block keeps the weights, and is divided into teams of warps. A team takes one item at a time, a tile or a whole
// sample, through every layer in memory of its own. Teams drift apart, so one's loads overlap another's products.
//
// The prelude lists the layers in EACH_LAYER, and for layer N defines: fill_N(), which computes its input into the
// team's memory; rows_N(), where in that memory a lane's row of each step is; and finish_N(), the epilogue.
//
// Shared memory: each layer's weights | for each team, zeros for padding to read, and then its tensors
//
// The weights come by cp.async, and all THREADS meet once for them. After that, a team's TEAM_THREADS meet only each
// other, at the named barrier 1 + team: after filling a layer's input, and after its epilogue.
#include "prelude.cuh"

#include "ptx/mma.cuh"

constexpr int TEAM_THREADS = 32 * TEAM_WARPS, THREADS = TEAMS * TEAM_THREADS;

DEVICE void sync_team(int team) {
    if constexpr (TEAM_WARPS == 1)
        __syncwarp();
    else
        sync_group(1 + team, TEAM_THREADS);
}

// One warp's task: ROW_TILES of 16 pixels by COLUMN_TILES of 8 channels. The weights are packed as the lanes read them.
template <int STEPS, int ROW_TILES, int COLUMN_TILES>
DEVICE void multiply(float (&sums)[ROW_TILES][COLUMN_TILES][4], u32 local, const int (&rows)[STEPS][ROW_TILES],
                     const char *weights) {
    constexpr int AT_ONCE = COLUMN_TILES > 1 ? 2 : 1;
    typedef Vector<u32, 2 * AT_ONCE> Fragments;
    const Fragments *mine = (const Fragments *)weights + threadIdx.x % 32;
    UNROLLED_FOR (int step = 0; step < STEPS; step++) {
        Fragments b[COLUMN_TILES / AT_ONCE];
        UNROLLED_FOR (int j = 0; j < COLUMN_TILES / AT_ONCE; j++) {
            b[j] = mine[(step * (COLUMN_TILES / AT_ONCE) + j) * 32];
        }
        UNROLLED_FOR (int i = 0; i < ROW_TILES; i++) {
            u32 a[4];
            load_matrices(a, local + rows[step][i]);
            UNROLLED_FOR (int j = 0; j < COLUMN_TILES; j++) {
                mma<Operand>(sums[i][j], a, b[j / AT_ONCE].at[j % AT_ONCE * 2], b[j / AT_ONCE].at[j % AT_ONCE * 2 + 1]);
            }
        }
    }
}

DEVICE void copy_weights(char *to, const void *from, int bytes) {
    for (int at = threadIdx.x * 16; at < bytes; at += THREADS * 16)
        copy_async(shared_address(to + at), (const char *)from + at);
}

#define TASK_BYTES(STEPS, COLUMN_TILES) (STEPS * COLUMN_TILES * 256)

#define COPY_WEIGHTS(N, PORT, WEIGHTS_AT, FILL_ROUNDS, STEPS, ROW_TILES, COLUMN_TILES, ROW_TASKS, COLUMN_TASKS)  \
    copy_weights(shared + WEIGHTS_AT,                                                                            \
                 (const char *)args.ports[PORT] + column_block * COLUMN_TASKS * TASK_BYTES(STEPS, COLUMN_TILES), \
                 COLUMN_TASKS * TASK_BYTES(STEPS, COLUMN_TILES));

#define RUN_LAYER(N, PORT, WEIGHTS_AT, FILL_ROUNDS, STEPS, ROW_TILES, COLUMN_TILES, ROW_TASKS, COLUMN_TASKS) \
    _Pragma("unroll 1") for (int round = 0; round < FILL_ROUNDS; round++) {                                  \
        fill_##N(args, item, round, thread, local);                                                          \
    }                                                                                                        \
    if (FILL_ROUNDS)                                                                                         \
        sync_team(team);                                                                                     \
    _Pragma("unroll 1") for (u32 task = warp; task < ROW_TASKS * COLUMN_TASKS; task += TEAM_WARPS) {         \
        const int row_task = task / COLUMN_TASKS, column_task = task % COLUMN_TASKS;                         \
        const auto finish =                                                                                  \
            finish_##N(args, item, row_task, column_block * COLUMN_TASKS + column_task, lane / 4, lane % 4); \
        int rows[STEPS][ROW_TILES];                                                                          \
        rows_##N(args, item, row_task, lane % 16, lane / 16, rows);                                          \
        float sums[ROW_TILES][COLUMN_TILES][4] = {};                                                         \
        multiply(sums, shared_address(local), rows,                                                          \
                 shared + WEIGHTS_AT + column_task * TASK_BYTES(STEPS, COLUMN_TILES));                       \
        finish(sums, local);                                                                                 \
    }                                                                                                        \
    sync_team(team);

KERNEL(THREADS, 1) convs(GRID_CONSTANT Args args) {
    char *const shared = dynamic_shared();
    const u32 team = threadIdx.x / TEAM_THREADS;
    const u32 column_block = blockIdx.x % COLUMN_BLOCKS, blocks = gridDim.x / COLUMN_BLOCKS;
    char *const local = shared + TEAMS_AT + team * TEAM_BYTES;

    EACH_LAYER(COPY_WEIGHTS)
    commit_copies();
    for (int at = threadIdx.x % TEAM_THREADS; at < ZERO_BYTES / 4; at += TEAM_THREADS) // what padding reads
        ((u32 *)local)[at] = 0;
    wait_for_copies<0>();
    __syncthreads();
    pdl_wait();
    pdl_trigger();

    for (Index item = team * blocks + blockIdx.x / COLUMN_BLOCKS; item < ITEMS; item += TEAMS * blocks) {
        // Hiding where this comes from stops every layer's index arithmetic from being hoisted, and then spilled.
        u32 hidden = threadIdx.x;
        asm volatile("" : "+r"(hidden));
        const u32 thread = hidden % TEAM_THREADS, warp = thread / 32, lane = thread % 32;
        EACH_LAYER(RUN_LAYER)
    }
}
