// The dynamic sizes of a model's inputs: their limits, which of them are equal, and the values to tune for.
//
// Exporters give one name to axes that differ, so a name is only a hint. The model is imported once with a symbol for
// each axis. The requirements of that graph show which namesakes its operators make equal, and which typical values
// it takes. If that changes anything, the model is imported again.
#pragma once

#include "onnx/import.h"
#include "onnx/proto.h"

enum { IMAGE_RANK = 4 };

typedef struct OpenSize OpenSize;
typedef VEC(OpenSize *) OpenSizeList;

struct OpenSize {
    const char *name;
    const char *input; // NULL for a joint size: the result of broadcasting namesakes against each other
    int axis, rank;
    int64_t min, typical, max;
    bool is_ranged;  // by a profile, for this input or a namesake's
    int family;      // the same for namesakes
    OpenSize *tie;   // the namesake that it equals; or NULL
    OpenSize *joint; // what it equals, unless it is 1; or NULL
    Dim dim;
};

// Sizes that are equal where one branch of an If runs.
typedef struct {
    const OpenSize *size, *equal;
} SizeTie;
typedef VEC(SizeTie) BranchTies;

typedef struct {
    Arena *arena;
    OpenSizeList all;
    VEC(OpenSizeList) families;
    Table *first_named; // by name
    Table *branches;    // by the first import's bodies: their OnnxGraph
    Table *branch_ties; // by OnnxGraph
} OpenSizes;

OpenSizes open_sizes_create(Arena *arena);
// `name` is the model's, or NULL. `range` may be NULL.
OpenSize *open_sizes_add(OpenSizes *sizes, const char *input, int axis, int rank, const char *name,
                         const ShapeRange *range);
// Once all are added: a size without a range takes that of its namesakes. Returns whether any are dynamic namesakes.
bool open_sizes_share_ranges(OpenSizes *sizes);
// Sets each size's `dim`, with new symbols of the model.
void open_sizes_define(OpenSizes *sizes, Model *model);
// Fails if their ranges have no value in common.
void open_size_tie(OpenSize *size, OpenSize *equal);
// What exporters write for a size that they do not know.
bool is_placeholder_name(const char *name);

// ---- From the first import ----

// The model's graphs, each before its bodies.
typedef VEC(const Graph *) GraphList;
GraphList graphs_of(Arena *arena, const Graph *main);
// Whether the requirement holds for these values of the symbols.
bool holds_for(const Requirement *requirement, const int64_t *values);

// Gives the symbols' typical values, by id, and changes those that no profile sets so that they suit the graph.
int64_t *choose_typical_sizes(OpenSizes *sizes, const Model *model);
// Where no profile sets a size and a convolution refuses 0, it starts at the first value that leaves each convolution
// a position. Later sizes are then known to be positive, which many tactics need. Returns whether any has changed.
bool raise_least_sizes(OpenSizes *sizes, const Model *model);
// Ties the namesakes that the graph makes equal, and joins those that it broadcasts against each other. It changes
// `typical`. `is_read` says whether the model takes a size with Shape.
void find_ties(OpenSizes *sizes, const Model *model, int64_t *typical, bool (*is_read)(const void *, Dim),
               const void *argument);
