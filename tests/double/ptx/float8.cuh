// The twin of cuda/ptx/float8.cuh.
#pragma once

DEVICE float e4m3_to_float(u32 bits) { return minifloat_decode(bits, FORMAT_FLOAT8_E4M3FN); }
DEVICE u32 float_to_e4m3(float x) { return minifloat_encode(x, FORMAT_FLOAT8_E4M3FN); }
