#include "cuda/tactics.h"

const Tactic *const cuda_library_tactics[] = {NULL};
