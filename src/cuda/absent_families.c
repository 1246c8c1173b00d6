// An empty list for a family of tactics that the library does not define.
#include "cuda/tactics.h"

__attribute__((weak)) const Tactic *const cuda_chain_tactics[] = {NULL};
