// Builds the candidates of some tuning jobs on the other cores, while the caller times those that are finished.
#pragma once

#include "tune/tuning_job.h"

typedef struct CompileQueue CompileQueue;

// Starts on each tuning job's eager candidates, in order. The end of `arena` waits for the builds that have begun.
CompileQueue *compile_queue_start(Arena *arena, Device *device, TuningJob *const *jobs, int count);
// How many candidates they have to build in all.
int compile_queue_count(const CompileQueue *queue);
// Waits until those of job number `job` are built, and reports progress meanwhile.
void compile_queue_wait(CompileQueue *queue, int job, int n_jobs);
