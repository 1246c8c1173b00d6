// A group's tensors as the libraries take them, and the epilogues that they can fuse.
#pragma once

#include "fuse/group.h"

enum { NO_PORT = -1, RAW_RESULT = -2, WORKSPACE_ALIGNMENT = 256 };

// A strided view of a port, or of the anchor's raw result, which lies at the start of the workspace.
typedef struct {
    StridedView view;
    DType dtype; // as the library sees it
} LibraryOperand;

static inline bool operand_exists(const LibraryOperand *operand) { return operand->view.port != NO_PORT; }
// Input `index` of the group's anchor.
LibraryOperand operand_of_anchor(const Group *group, int index);
// The bytes that its address is always a multiple of, at most BUFFER_ALIGNMENT.
int operand_alignment(const Group *group, const LibraryOperand *operand);
// Whether axes from .. to-1 are as good as one axis, and its stride, which is 0 if they all have size 1.
bool operand_merges(const LibraryOperand *operand, const Shape *shape, int from, int to, Dim *stride);

// result = anchor + bias + residual, perhaps followed by GELU. Strides are by the axes of the domain.
typedef struct {
    LibraryOperand result, residual;
    LibraryOperand bias; // varies along the last axis alone; a constant one is converted to the result's type
    bool has_gelu_tanh;
} LibraryEpilogue;

// Whether all that follows the anchor has that form. The sizes in the result live in the arena.
bool epilogue_match(Arena *arena, const Group *group, LibraryEpilogue *epilogue);
// The type of the raw result. Fused attention stores only the type that it takes.
DType raw_dtype(const Group *group);
// Only stores the raw result.
LibraryEpilogue epilogue_raw(const Group *group);
