// What the tactics of cuBLASLt and cuDNN share.
//
// The library runs the group's anchor, and the epilogue too where it can. Otherwise it leaves the raw result in the
// workspace, and a generated kernel finishes from there.
#pragma once

#include "cuda/driver/stream.h"
#include "cuda/library/operands.h"
#include "cuda/tactics.h"

// Kiln's kernels start before the one before has ended, and fetch a later one's weights. A library's break that chain.
#define LIBRARY_HANDICAP 0.05

typedef struct {
    const char *name;
    // Loads it if need be. Returns its version, or 0 with the reason in `problem`. It never fails.
    uint64_t (*find)(const Device *device, const char **path, const char **problem);
    const char *packages[2]; // on PyPI, for CUDA 12 and for CUDA 13
} Vendor;

extern const Vendor vendor_cublaslt, vendor_cudnn;

// ---- Proposing ----

// Proposes the library's first `count` choices, if it is installed.
void propose_choices(Device *device, const Vendor *vendor, const Group *group, double operations, int count,
                     Proposals *proposals);
// As Tactic.describe.
void describe_request(const Config *config, Text *text);

// ---- Building ----

typedef struct {
    Bytes bytes;       // no data if the library has nothing to offer
    int64_t workspace; // the library's own
} VendorPlan;

// Asks the library for a plan that takes at most `workspace_limit` bytes.
typedef VendorPlan (*VendorPlanner)(Device *device, Arena *arena, const Group *group, const LibraryEpilogue *epilogue,
                                    int choice, int64_t workspace_limit);

// Plans for the fused epilogue, or failing that for the raw result. Fails with KILN_UNSUPPORTED if there is neither.
Bytes build_with_library(Device *device, const Vendor *vendor, VendorPlanner planner, const Group *group,
                         const Config *config, Arena *arena);

// ---- Loading and running ----

typedef struct {
    LibraryEpilogue epilogue;
    VendorPlan plan;
    GpuFunction *finish; // NULL if the library does the whole epilogue
    Dim finish_blocks, raw_bytes;
} Loaded;

// Also sets the kernel's workspace, and the bias's packing. Fails if the library is missing or is another version.
// The plan's bytes point into `built`.
Loaded load_with_library(Kernel *kernel, const Vendor *vendor, Bytes built);
// As Tactic.pack, for a constant bias that the library wants in the result's type.
void pack_bias(const Kernel *kernel, const Loaded *loaded, const void *dense, void *packed);

// NULL for an operand that does not exist.
void *operand_address(const LibraryOperand *operand, const KernelArgs *call);
// NULL if the plan needs none.
void *vendor_workspace(const Loaded *loaded, const KernelArgs *call);
// Queues the generated epilogue, if there is one.
void finish_call(const Kernel *kernel, const Loaded *loaded, const KernelArgs *call);
