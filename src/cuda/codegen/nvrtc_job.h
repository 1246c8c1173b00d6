// One run of NVRTC, in this process.
#pragma once

#include "base/arena.h"
#include "cuda/driver/loader.h"
#include "cuda/vendor/nvrtc_api.h"

typedef struct {
    NVRTC_CALLS(AS_MEMBER)
} NvrtcCalls;

typedef struct {
    int major;
    NvrtcCalls calls;
    Library library;
} Nvrtc;

enum { NVRTC_VERSIONS = 2 };
// The newest first. Each library is loaded when it is needed.
extern Nvrtc nvrtc_compilers[NVRTC_VERSIONS];

typedef VEC(const char *) NvrtcStrings;

typedef struct {
    Arena *arena;
    const Nvrtc *compiler;
    NvrtcStrings options;
    NvrtcStrings names, texts; // the kernel's file first, then its prelude, then all that they include
    nvrtcProgram program;
} NvrtcJob;

// Returns the cubin, in `arena`. The job must last as long as its own arena.
Bytes nvrtc_run(NvrtcJob *job, Arena *arena);
