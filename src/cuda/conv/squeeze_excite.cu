// Squeeze and excitation. The first kernel makes an image and sums its pixels in parts. In the second, every block
// finishes the sums and runs the two small layers for itself, which is cheaper than two more kernels, and then scales
// its share of the image. All weights are in registers before the first kernel has ended.
#include "prelude.cuh"

#include "conv/pixel_tiles.cuh"

constexpr int WARPS = GATE_THREADS / 32;
constexpr int ROWS_EACH = (HIDDEN + WARPS - 1) / WARPS;            // of the first layer, for a warp
constexpr int VECTORS_EACH = (CHANNELS / SQUEEZE_WIDTH + 31) / 32; // of one row, for a lane
// The threads that share a channel's parts.
constexpr int ADDERS = GATE_THREADS < 2 * CHANNELS ? 1 : GATE_THREADS / CHANNELS;
constexpr int CHANNELS_EACH = (CHANNELS + GATE_THREADS - 1) / GATE_THREADS;

KERNEL(GATE_THREADS) gate(GRID_CONSTANT Args args) {
    __shared__ __align__(16) float sums[ADDERS][CHANNELS], pooled[CHANNELS], hidden[HIDDEN], gates[SLICE];
    const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
    const int slice = blockIdx.x % (CHANNELS / SLICE), share = blockIdx.x / (CHANNELS / SLICE) % SHARES;
    const Index sample = blockIdx.x / (CHANNELS / SLICE * SHARES);

    Packed<SqueezeWeight, SQUEEZE_WIDTH> squeeze[ROWS_EACH][VECTORS_EACH];
    UNROLLED_FOR (int r = 0; r < ROWS_EACH; r++) {
        UNROLLED_FOR (int v = 0; v < VECTORS_EACH; v++) {
            const int row = r * WARPS + warp, channel = (v * 32 + lane) * SQUEEZE_WIDTH;
            squeeze[r][v] =
                load_packed<SQUEEZE_WIDTH>((const SqueezeWeight *)args.ports[SQUEEZE_PORT] + row * CHANNELS + channel,
                                           row < HIDDEN && channel < CHANNELS);
        }
    }
    const int my_gate = slice * SLICE + smaller(thread, SLICE - 1);
    Packed<ExciteWeight, EXCITE_WIDTH> excite[HIDDEN / EXCITE_WIDTH];
    UNROLLED_FOR (int v = 0; v < HIDDEN / EXCITE_WIDTH; v++) {
        excite[v] = load_packed<EXCITE_WIDTH>(
            (const ExciteWeight *)args.ports[EXCITE_PORT] + my_gate * HIDDEN + v * EXCITE_WIDTH, thread < SLICE);
    }
    const int my_row = lane * WARPS + warp; // lane r finishes the warp's row r
    const auto finish_hidden = hidden_value(args, sample, smaller(my_row, HIDDEN - 1));
    const auto finish_gate = gate_value(args, sample, my_gate);
    pdl_wait();
    pdl_trigger();

    const float *parts = (const float *)args.workspace + (i64)sample * PARTS * CHANNELS;
    UNROLLED_FOR (int i = 0; i < CHANNELS_EACH; i++) {
        const int adder = ADDERS > 1 ? thread / CHANNELS : 0,
                  channel = ADDERS > 1 ? thread % CHANNELS : i * GATE_THREADS + thread;
        if (adder < ADDERS && channel < CHANNELS) {
            float sum = 0;
#pragma unroll 8
            for (Index part = 0; part < PARTS; part += ADDERS) {
                sum += part + adder < PARTS ? parts[(part + adder) * CHANNELS + channel] : 0;
            }
            if (ADDERS > 1)
                sums[adder][channel] = sum;
            else
                pooled_value(args, sample, channel)(sum, pooled[channel]);
        }
    }
    if (ADDERS > 1) {
        __syncthreads();
        if (thread < CHANNELS) {
            float sum = 0;
            UNROLLED_FOR (int adder = 0; adder < ADDERS; adder++) {
                sum += sums[adder][thread];
            }
            pooled_value(args, sample, thread)(sum, pooled[thread]);
        }
    }
    __syncthreads();

    float my_sum = 0;
    UNROLLED_FOR (int r = 0; r < ROWS_EACH; r++) {
        float sum = 0;
        UNROLLED_FOR (int v = 0; v < VECTORS_EACH; v++) {
            const int channel = smaller(v * 32 + lane, CHANNELS / SQUEEZE_WIDTH - 1) * SQUEEZE_WIDTH;
            float part = 0;
            UNROLLED_FOR (int i = 0; i < SQUEEZE_WIDTH; i++) {
                part += squeeze[r][v][i] * pooled[channel + i];
            }
            sum += (v * 32 + lane) * SQUEEZE_WIDTH < CHANNELS ? part : 0;
        }
        UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) {
            sum += __shfl_xor_sync(~0u, sum, distance);
        }
        my_sum = lane == r ? sum : my_sum;
    }
    if (my_row < HIDDEN)
        finish_hidden(my_sum, hidden[my_row]);
    __syncthreads();

    if (thread < SLICE) {
        float halves[2] = {};
        UNROLLED_FOR (int i = 0; i < HIDDEN; i++) {
            halves[i % 2] += excite[i / EXCITE_WIDTH][i % EXCITE_WIDTH] * hidden[i];
        }
        finish_gate(halves[0] + halves[1], gates[thread]);
    }
    __syncthreads();

    for (Index round = share; round < ROUNDS; round += SHARES)
        scale(args, sample, slice, round, thread, gates);
}
