// Stable sorting and top-k. Only the kernels that the group's shapes can reach are compiled.
#include "prelude.cuh"

#include "sequence/sort_network.cuh"
#if USES_PICK
#include "sequence/sort_pick.cuh"
#endif
#if USES_ON_CHIP
#include "sequence/sort_on_chip.cuh"
#endif
#if USES_SPREAD || USES_SIFT
#include "sequence/sort_spread.cuh"
#endif
