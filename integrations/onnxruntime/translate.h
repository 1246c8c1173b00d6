// From the host's nodes to a network of Kiln's.
#pragma once

#include "base/table.h"
#include "settings.h"

// The values of one graph or body, by name.
typedef struct Scope {
    struct Translation *translation;
    struct Scope *outer;
    kiln_graph *graph;
    Table *values;
} Scope;

typedef struct Translation {
    kiln_network *network; // set it to NULL to take it over
    const Settings *settings;
    kiln_ownership ownership;
    Scope main;
    Table *rankless;     // the inputs whose rank is not known, and all that follows from them
    bool lacks_ranks;    // there is such an input
    bool reads_rankless; // of the node that was translated last
} Translation;

// It lasts until the innermost CATCH ends. `graph` gives the version of the operators.
Translation *translation_create(const OrtGraph *graph, const Settings *settings, kiln_ownership ownership);
// What the node reads, and no earlier one has made, becomes a constant or an input. Fails if Kiln lacks the operator.
kiln_node *translate_node(Translation *translation, const OrtNode *node);
// Has later nodes take this one's outputs as inputs of the network.
void translation_drop(Translation *translation, const OrtNode *node);
void translation_set_outputs(Translation *translation, Values outputs);

// One whose sizes are all dynamic, until the innermost CATCH ends.
int64_t *open_shape(int rank);
