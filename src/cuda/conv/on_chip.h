// The host side of cuda/conv/on_chip.cu, which two tactics share.
//
// conv.direct runs one convolution a tile at a time, and computes the tile's input, with its halo, from whatever maps
// and views lead to it. conv.resident runs many, a sample at a time, and keeps what lies between them on chip.
#pragma once

#include "cuda/tactics.h"

enum {
    MAX_SPATIAL_RANK = 3,
    QUAD = 4, // the lanes that share a row of sums
    MMA_ROWS = 16,
    MMA_COLUMNS = 8,
    MMA_DEPTH = 16,
    CHUNK = 8, // the channels in one row of an ldmatrix
    OPERAND_BYTES = 2,
    WEIGHT_TILE_BYTES = MMA_COLUMNS * MMA_DEPTH * OPERAND_BYTES,
};

typedef struct {
    int32_t team_warps, teams, column_blocks;
    int32_t tile[MAX_SPATIAL_RANK]; // pixels along each spatial axis; zeros where an item is a whole sample
} OnChipConfig;

// A tensor in a team's memory: one sample or tile of it, a pixel after another.
typedef struct {
    const Node *node;
    Shape pixels;
    int64_t pitch; // bytes: an odd number of 16, so that ldmatrix meets no bank conflict
    int64_t at;
    int first_layer, last_layer;
} ResidentTensor;

typedef struct {
    const Group *part;
    const Node *conv;
    int port;                    // of the weights
    Shape pixels;                // of the output, in one item
    ResidentTensor *fill;        // its input, if that is not just a view of earlier layers' outputs
    int64_t chunks;              // of one tap
    int steps;                   // of MMA_DEPTH
    int row_tiles, column_tiles; // of MMA_ROWS and MMA_COLUMNS, in one warp's task
    int row_tasks, column_tasks; // of one item, in one of the COLUMN_BLOCKS
    int64_t weights_at;          // in shared memory
} OnChipLayer;

typedef struct {
    Arena *arena;
    const Group *group;
    const OnChipConfig *config;
    bool is_tiled;
    Shape items; // samples, then tiles along each axis
    VEC(OnChipLayer) layers;
    VEC(ResidentTensor *) residents;
    // Shared memory holds the weights, and from `teams_at` each team's memory, which starts with zeros for padding.
    int64_t zero_bytes, team_bytes, teams_at, shared_bytes;
} OnChipPlan;

// Whether a GROUP_CONV can be a layer.
bool conv_fits_on_chip(const Device *device, const Group *group);
// Fails with KILN_UNSUPPORTED if the layers cannot be laid out. It does not check that they fit.
OnChipPlan on_chip_plan(Arena *arena, const Group *group, const OnChipConfig *config);
// The cycles that one item keeps a multiprocessor's tensor cores and shared memory busy for.
double on_chip_cycles(const OnChipPlan *plan);
// The output of an earlier layer that `node` is, or NULL.
ResidentTensor *on_chip_resident(const OnChipPlan *plan, const Node *node);
// Where an element of a view of residents is, in bytes. False if that is not simple enough to say.
bool on_chip_address(const OnChipPlan *plan, Formula *formula, const Node *node, const Dim *coordinates, Dim *address);
// What one half of a step multiplies: a tap, in the weights' order, and a chunk of its channels. False if it is
// padding.
bool step_half(const OnChipLayer *layer, int64_t step, int half, int64_t *tap, int64_t *chunk);
// The output channel, within a task, of a lane's sum number `sum` in a row. Each lane gets runs of neighbours.
Dim task_column(const OnChipLayer *layer, Dim quad, int sum);
// Defines all that the kernel takes from its prelude. Fails if a layer reads what is not on chip in its item.
void on_chip_write(Prelude *prelude, const OnChipPlan *plan);

// The calls of a Tactic.
Bytes on_chip_build(Device *device, const Group *group, const Config *opaque, Arena *arena);
void on_chip_load(Kernel *kernel, Bytes built);
void on_chip_pack(const Kernel *kernel, int port, const void *dense, void *packed);
void on_chip_enqueue(const Kernel *kernel, const KernelArgs *call);
void on_chip_describe(const Config *opaque, Text *text);
