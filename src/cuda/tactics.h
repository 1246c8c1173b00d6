// The GPU's tactics, by family. Each list ends with NULL. Families are tried in this order.
#pragma once

#include "backend/tactic.h"

extern const Tactic *const cuda_map_tactics[];       // maps, reductions, depthwise convolution
extern const Tactic *const cuda_product_tactics[];   // matmul and convolution
extern const Tactic *const cuda_attention_tactics[]; // attention
extern const Tactic *const cuda_sequence_tactics[];  // scatter, cumulate, sort, suppress, recurrence
extern const Tactic *const cuda_chain_tactics[];     // several layers on chip
extern const Tactic *const cuda_library_tactics[];   // cuDNN and cuBLASLt

// DeviceOps.prepare: gives products the channel counts and operand layouts that tensor cores need.
void cuda_prepare(Device *device, Graph *graph);
