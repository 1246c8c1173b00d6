// A request on its way through an instance, and its response.
#pragma once

#include "instance.h"

typedef struct {
    Sizes shape;
    size_t size;
    VEC(Buffer) pieces;
} JobInput;

// When a run's stages began and ended, in nanoseconds.
typedef struct {
    uint64_t began, run_began, run_ended, ended;
} Times;

typedef struct {
    TritonRequest *request;
    TritonResponse *response;
    JobInput *inputs;
    bool *is_wanted; // for each of the engine's outputs
    Buffer *outputs; // those that the response has so far
    int64_t rows;    // 1 if the model has no batch axis
    kiln_status failure;
    Times times;
} Job;

uint64_t now_ns(void);

// Fills in a job that has only its request. Whether or not that fails, job_finish must follow.
void job_read(Arena *arena, const Instance *instance, Job *job);
// Whether the two can be parts of one batch.
bool jobs_match(const Instance *instance, const Job *a, const Job *b);
// Adds an output to the response. Triton decides where its memory is.
Buffer job_add_output(const Instance *instance, Job *job, int output, const Sizes *shape, size_t size);
// Sends the response or the failure, and gives the request back to Triton.
void job_finish(const Instance *instance, Job *job);
