// Sorting and top-k. A configuration says up to which sizes each method is used, so that any of them takes any shape.
#pragma once

#include "cuda/codegen/dense_ports.h"

typedef struct {
    int32_t network_limit, network_items; // rows up to this length go through a sorting network; a thread's entries
    int32_t pick_capacity, pick_threads;  // else, up to this many wanted entries are picked by one block
    int32_t segment;                      // elements for which the best key is noted before picking; 0 for none
    int32_t tile_threads, tile_items;     // else a radix sort, in tiles of threads times items
} SortConfig;

typedef enum {
    NETWORK,
    PICK,
    SEGMENTS, // before picking
    SIFT,     // many blocks select the wanted entries, before a radix sort
    ON_CHIP,  // a sort of one tile
    SPREAD,   // a radix sort of many
    METHODS
} SortMethod;

enum { DIGIT_BITS = 8, RADIX = 1 << DIGIT_BITS, NETWORK_THREADS = 256 };

typedef struct {
    const SortConfig *config;
    DType dtype;
    int key_bytes, tile;
    Dim rows, length, wanted;
    Dim listed;        // how many entries of a row the radix sort orders
    Dim uses[METHODS]; // conditions
} Sort;

Sort sort_of(const Group *group, const SortConfig *config);

// Bytes of shared memory, as the kernels lay it out.
int sort_network_shared(const Sort *sort);
int sort_pick_shared(const Sort *sort);
int sort_tile_shared(const Sort *sort, bool with_origins);

// As Tactic.propose.
void sort_propose_generic(Device *device, const Group *group, Proposals *proposals);
void sort_propose_tuned(Device *device, const Group *group, Proposals *proposals);
