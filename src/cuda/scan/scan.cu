// A running sum, product, minimum or maximum along rows, always combined in the same order.
//
// TEAM threads go through one part of a row, TEAM * ITEMS elements at a time. Where rows have several parts, a first
// kernel totals each.
#include "prelude.cuh"

constexpr int LANES = TEAM < 32 ? TEAM : 32, TEAM_WARPS = TEAM / LANES;

DEVICE Value combined(const Args &args, Value total, Value next) {
    combine_into(args, total, next);
    return total;
}

DEVICE Value from_lane_before(Value value, int distance) { return (Value)__shfl_up_sync(~0u, +value, distance, LANES); }

struct Scanned {
    Value before, total; // over the team's earlier threads, and over all of them
};

DEVICE Scanned scan_team(const Args &args, Value value, Value identity) {
    const u32 lane = threadIdx.x % LANES;
    UNROLLED_FOR (int distance = 1; distance < LANES; distance *= 2) {
        const Value earlier = from_lane_before(value, distance);
        if (lane >= distance)
            value = combined(args, earlier, value);
    }
    const Value earlier = from_lane_before(value, 1);
    Scanned scanned = {lane ? earlier : identity, (Value)__shfl_sync(~0u, +value, LANES - 1, LANES)};
    if constexpr (TEAM_WARPS > 1) {
        __shared__ Value warp_totals[THREADS / 32];
        const u32 warp = threadIdx.x / 32, first_warp = warp / TEAM_WARPS * TEAM_WARPS;
        __syncthreads();
        if (lane == 0)
            warp_totals[warp] = scanned.total;
        __syncthreads();
        scanned.total = identity;
        UNROLLED_FOR (int i = 0; i < TEAM_WARPS; i++) {
            if (first_warp + i == warp)
                scanned.before = combined(args, scanned.total, scanned.before);
            combine_into(args, scanned.total, warp_totals[first_warp + i]);
        }
    }
    return scanned;
}

// Returns the total of this team's part. `totals` is NULL if rows have one part.
template <bool WRITES> DEVICE Value scan_part(const Args &args, u32 parts, i64 part_length, const Value *totals) {
    const i64 team = (i64)blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM, row = team / parts;
    const u32 part = team % parts, member = threadIdx.x % TEAM;
    const i64 start = row * LENGTH + part * part_length;
    const i64 size = row < ROWS ? min(part_length, (i64)LENGTH - part * part_length) : 0;
    Value identity;
    make_identity(args, identity);
    pdl_wait();
    pdl_trigger();

    Value carried = identity;
    if (totals) {
        for (u32 earlier = member; earlier < part && row < ROWS; earlier += TEAM)
            combine_into(args, carried, totals[row * parts + earlier]);
        carried = scan_team(args, carried, identity).total;
    }
    for (i64 done = 0; done < part_length; done += TEAM * ITEMS) {
        const i64 first = done + member * ITEMS;
        Value values[ITEMS];
        UNROLLED_FOR (int i = 0; i < ITEMS; i++) {
            values[i] = identity;
            if (first + i < size)
                read_input(args, (Index)(start + first + i), values[i]);
        }
        UNROLLED_FOR (int i = 1; i < ITEMS; i++)
            values[i] = combined(args, values[i - 1], values[i]);
        const Scanned scanned = scan_team(args, values[ITEMS - 1], identity);
        const Value before = combined(args, carried, scanned.before);
        UNROLLED_FOR (int i = 0; i < ITEMS; i++) {
            if (WRITES && first + i < size)
                write_output(args, (Index)(start + first + i), combined(args, before, values[i]));
        }
        combine_into(args, carried, scanned.total);
    }
    return carried;
}

KERNEL(THREADS) total_parts(GRID_CONSTANT Args args, u32 parts, i64 part_length, Value *totals) {
    const Value total = scan_part<false>(args, parts, part_length, nullptr);
    const i64 team = (i64)blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
    if (threadIdx.x % TEAM == 0 && team < (i64)ROWS * parts)
        totals[team] = total;
}

KERNEL(THREADS) scan(GRID_CONSTANT Args args, u32 parts, i64 part_length, const Value *totals) {
    scan_part<true>(args, parts, part_length, totals);
}
