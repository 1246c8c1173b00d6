// Operand A of a matmul, convolution or pool, as a grid of pixels that windows slide over.
//
// A matmul's axes are its batch and its rows, with windows of one tap. A transposed convolution is an ordinary one for
// each phase: each remainder of the output position by the stride, which meets only some of the taps.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/panels.h"
#include "cpu/tactics.h"

// Position p reads the input at p * stride - before + tap * dilation.
typedef struct {
    Dim positions, size, before;
    Dim step; // in elements
    int64_t taps, stride, dilation;
} Axis;

typedef struct {
    const Node *node;
    int port;
    DType dtype;
    Dim offset, channel_step; // in elements
    int rank;
    Axis axes[MAX_RANK];
    int64_t groups, phases, taps;
    Dim channels, columns; // in and out, of one group
} Geometry;

Geometry geometry_of(const Group *group);
// The same for a node that need not be the anchor, given its operand.
Geometry geometry_of_node(const Group *group, const Node *node, StridedView view);
// With the channels of all the groups side by side.
Geometry geometry_as_one_group(Geometry geometry);
// Whether some window may reach outside the input.
bool geometry_pads(const Geometry *geometry);
// The product of the positions of the axes from `first` on.
Dim geometry_positions(const Geometry *geometry, int first);
// Which of the weights' taps is tap number `tap` of a phase; -1 if none is.
int64_t geometry_weight_tap(const Geometry *geometry, int64_t phase, int64_t tap);
// A convolution's results: a plane for each group and phase, and a row for each position.
Results geometry_results(const Geometry *geometry, DType sums);
// Whether operand B is a constant that nothing else in the group reads, so that it can be stored packed.
bool can_pack_ahead(const Group *group, int operand);

// The same with a call's sizes. Steps are in bytes.
typedef struct {
    int64_t positions, size, before;
    ptrdiff_t step;
    int64_t taps, stride, dilation;
} ImageAxis;

typedef struct {
    char *data;
    int rank;
    ImageAxis lines[MAX_RANK];
    int64_t channels;
    ptrdiff_t channel_step, group_step;
} Image;

void image_of(const Geometry *geometry, const KernelArgs *call, Image *image);

// A staged image is a dense copy in an Arithmetic's words, with its padding written out.
Dim staged_size(const Geometry *geometry, const Arithmetic *arithmetic);
// Copies the image to `memory`, and makes `image` describe the copy.
void image_stage(Image *image, const Geometry *geometry, const Arithmetic *arithmetic, const Device *device,
                 char *memory);

// Splits an index over the positions of axes `first` to below `end`.
static inline void image_split(const Image *image, int first, int end, int64_t index, int64_t *at) {
    for (int axis = end - 1; axis > first; axis--) {
        at[axis] = index % image->lines[axis].positions;
        index /= image->lines[axis].positions;
    }
    if (first < end)
        at[first] = index;
}

// The offset of one tap of the window at `at`, over the axes before `end`. False if that is in the padding.
static inline bool image_tap(const Image *image, int end, const int64_t *at, int64_t tap, ptrdiff_t *offset) {
    *offset = 0;
    for (int axis = end - 1; axis >= 0; axis--) {
        const ImageAxis *line = &image->lines[axis];
        int64_t own = line->taps == 1 ? 0 : tap < line->taps ? tap : tap % line->taps;
        tap = line->taps == 1 ? tap : tap < line->taps ? 0 : tap / line->taps;
        int64_t position = at[axis] * line->stride - line->before + own * line->dilation;
        if (position < 0 || position >= line->size)
            return false;
        *offset += position * line->step;
    }
    return true;
}
