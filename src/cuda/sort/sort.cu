// Stable sorting and top-k. Only the kernels that the group's shapes can reach are compiled.
#include "prelude.cuh"

#include "sort/sort_network.cuh"
#if USES_PICK
#include "sort/sort_pick.cuh"
#endif
#if USES_ON_CHIP
#include "sort/sort_on_chip.cuh"
#endif
#if USES_SPREAD || USES_SIFT
#include "sort/sort_spread.cuh"
#endif
