// An operand of a product as TMA sees it: a tensor of up to five axes, innermost first, that is loaded in slices.
#pragma once

#include "cuda/gemm/problem.h"

enum { TMA_RANK = 5, TMA_WINDOW_RANK = 3, PANEL_COLUMNS = 64 };

typedef struct {
    int64_t size, stride, dilation, before;
    Dim outputs;
} TmaWindow;

typedef struct {
    int port;
    DType dtype;
    bool rounds_to_tf32;
    Dim offset;
    int rank;
    Dim sizes[TMA_RANK], strides[TMA_RANK]; // in elements
    bool transposed;                        // axis 0 is the lines and axis 1 the depth, not the other way round
    Dim batch_divisors[TMA_RANK];           // a matmul's batch is at batch / divisor % size along each further axis

    // The depth is `taps` runs of `channels` along axis 0, where each of the batch starts `batch_channels` further on.
    int64_t taps, batch_channels;
    Dim channels;
    // If the window's rank is not 0, the lines are windows, and the axes after 0 are the window's and then the images.
    int window_rank;
    TmaWindow window[TMA_WINDOW_RANK];
} TmaOperand;

// Whether TMA can load the operand, for every shape.
bool tma_operand_of(const GemmProblem *problem, Side side, TmaOperand *source);
// The same for a convolution's operand A, with its window as the model has it.
bool tma_image_of(const GemmProblem *problem, TmaOperand *source);
// A slice is `row_bytes` of depth.
Dim tma_slices(const TmaOperand *source, int row_bytes);
// About the share of the taps along the outermost axis that read any pixel, for a tile of this many lines.
double tma_share_with_data(const TmaOperand *source, int lines);
// Defines what gemm/padded_taps.cuh needs to know of that axis.
void tma_define_outer_axis(Prelude *prelude, const TmaOperand *source);
// Defines the struct `name`, with RANK, IM2COL and locate(args, batch, line, slice, int *at, u16 *tap), which gives the
// coordinates of a slice of the tile that starts at that line. A tile that `may_start_beyond` the last line loads any.
void tma_define(Prelude *prelude, const char *name, const TmaOperand *source, Dim batch, Dim lines, int row_bytes,
                bool may_start_beyond);
TensorLayout tma_layout(const TmaOperand *source, const KernelArgs *call, int row_bytes);
// For slices of `lines` lines; a transposed operand's are PANEL_COLUMNS lines wide.
TensorMap tma_map(const Device *device, const TmaOperand *source, const KernelArgs *call, int lines, int row_bytes);
