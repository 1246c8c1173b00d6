// Computes weights, packs them, and copies them to their addresses.
#pragma once

#include "backend/resources.h"
#include "weights/weight_store.h"

static inline size_t weight_room(const Weight *weight) {
    return (size_t)round_up((int64_t)weight->size, DEVICE_ALIGNMENT);
}

// It may reorder the list.
void weights_upload(Device *device, Stream *stream, Evaluator evaluate, Weight **weights, int count,
                    const Log *progress);
