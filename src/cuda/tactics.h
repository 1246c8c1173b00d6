// The GPU's tactics, and what each is written with. Each lies in its operation's folder, beside its kernel.
#pragma once

#include "cuda/codegen/prelude.h"
#include "cuda/tuning/cost_model.h"
#include "cuda/tuning/tiling.h"

extern const Tactic cuda_map, cuda_map_bundle;
extern const Tactic cuda_reduce, cuda_reduce_moments, cuda_scatter, cuda_scan, cuda_nms, cuda_sort_generic,
    cuda_sort_tuned;
extern const Tactic cuda_gemm_wgmma, cuda_gemm_back_to_back, cuda_gemm_mma, cuda_gemm_gemv, cuda_gemm_simt,
    cuda_gemm_streaming, cuda_gemm_expanding;
extern const Tactic cuda_conv_depthwise, cuda_conv_squeeze_excite, cuda_conv_halo, cuda_conv_direct, cuda_conv_resident,
    cuda_conv_repair;
extern const Tactic cuda_attention_simt, cuda_attention_flash_mma, cuda_attention_flash_wgmma,
    cuda_attention_flash_split, cuda_attention_decode;
extern const Tactic cuda_rnn_stepwise, cuda_rnn_resident;
extern const Tactic cuda_cublaslt, cuda_cudnn_conv, cuda_cudnn_attention;

// DeviceOps.prepare: gives GEMMs the channel counts and operand layouts that tensor cores need.
void cuda_prepare(Device *device, Graph *graph);
// Its last step.
void cuda_split_norms(const GpuTarget *target, Graph *graph);
