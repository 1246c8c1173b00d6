// Makes a group by copying nodes out of a graph.
#pragma once

#include "fuse/group.h"

// Where a tensor lives.
typedef struct {
    Buffer *buffer;
    Dim offset;
    const Dim *strides; // NULL for dense
} Location;

typedef struct Extraction Extraction;
struct Extraction {
    Arena *arena;
    // Returns the input, made with extract_input, that stands for operand number `operand` of `user`; or NULL to have
    // the operand copied into the group.
    Node *(*boundary)(Extraction *extraction, const Node *user, int operand);
    void *argument;

    Table *copies; // by the graph's node
    NodeList nodes, sources;
    VEC(Port) inputs, outputs;
};

// The group's copy of a node, if it has one.
Node *extract_find(const Extraction *extraction, const Node *node);
// Copies `node`, and its operands up to the boundary.
Node *extract_node(Extraction *extraction, const Node *node);
// The input that stands for `node`; it is added if it is new.
Node *extract_input(Extraction *extraction, const Node *node, Location location);
// Adds an input even if there is one for the same node.
Node *extract_another_input(Extraction *extraction, const Node *node, Location location);
// Copies the views that lead from `base`, whose copy is given, to `node`, whatever the boundary would say of them.
Node *extract_views(Extraction *extraction, const Node *node, const Node *base, Node *base_copy);
// A new node with the value of `copy`, so that an output is never an input, and has the type that it is stored in.
Node *extract_copy_as(Extraction *extraction, Node *copy, DType dtype);
// The port stays valid until the next output is added.
Port *extract_output(Extraction *extraction, Node *copy, const Node *source, Location location);
// Fills in all of `group` but its kind, anchor, domain and parts, which must be set before.
void extract_finish(Extraction *extraction, Group *group);

// A constant of one element, which a group holds as a node and not as a port, unless it is refittable.
bool node_is_literal(const Node *node);
