// Finds the block routine for a map or a conversion, in any type.
#pragma once

#include "cpu/simd/routines.h"
#include "ir/op.h"

// `operand` is the operands' compute type; for MAP_SELECT, that of the last two. Not for copies and casts.
BlockRoutine routine_for_map(const Routines *routines, MapOp map, DType operand);
// The same as plain C, which takes any steps and does one element after another.
BlockRoutine scalar_routine_for_map(MapOp map, DType operand);
// NULL unless one routine does it. One does, between any type and its compute type; between a compute type and
// cast_bridge() of it; and from such a bridge to any compute type.
BlockRoutine routine_for_cast(const Routines *routines, DType to, DType from);
// The 64-bit type that holds every value of `dtype`.
DType cast_bridge(DType dtype);

// Converts dense elements between a type and its compute type, or copies them if the types are equal.
void convert_elements(const Routines *routines, void *to, DType to_type, const void *from, DType from_type,
                      int64_t count);
