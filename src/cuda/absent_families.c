// Empty lists for the families of tactics that the library does not define.
#include "cuda/tactics.h"

#define WEAK __attribute__((weak))

WEAK const Tactic *const cuda_map_tactics[] = {NULL};
WEAK const Tactic *const cuda_product_tactics[] = {NULL};
WEAK const Tactic *const cuda_attention_tactics[] = {NULL};
WEAK const Tactic *const cuda_sequence_tactics[] = {NULL};
WEAK const Tactic *const cuda_chain_tactics[] = {NULL};

WEAK void cuda_prepare(Device *device, Graph *graph) {
    (void)device;
    (void)graph;
}
