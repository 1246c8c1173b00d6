// A GPU as the host sees it: an allocator, copies and streams.
//
// Every callback has finished its work on the GPU when it returns, unless it has called gpu_note_queued_run. So a
// stream only orders Kiln's work after the user's, and memory is reused without regard to streams.
#pragma once

#include "host.h"

enum { NVIDIA_VENDOR = 0x10DE, MOST_GPUS = 64 };

// ---- allocator.c ----

// It lasts as long as the process.
const OrtMemoryInfo *gpu_memory_info(int gpu);
OrtAllocator *gpu_allocator_create(int gpu);
// What it has allocated stays valid. The memory that is not in use goes back to the driver.
void gpu_allocator_release(OrtAllocator *allocator);

// ---- streams.c ----

// Says that a run has been queued, and that nobody waits for it.
void gpu_note_queued_run(int gpu);
// Waits for such runs, if there are any.
kiln_status gpu_finish_queued_runs(int gpu);

// One serves every GPU.
OrtDataTransferImpl *gpu_transfer(void);
OrtSyncStreamImpl *gpu_stream_create(int gpu);
// The user keeps `native` alive.
OrtSyncStreamImpl *gpu_stream_borrow(int gpu, void *native);
