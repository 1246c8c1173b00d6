// Groups that treat the samples of a batch one by one, and so can run on a part of it.
//
// A tensor is by sample if its first size is a multiple of the batch size and its other sizes are static.
#pragma once

#include "fuse/group.h"

// The bytes from one sample to the next; 0 if all samples share the port.
int64_t port_sample_size(const Port *port, Dim batch);
// Whether every output is by sample, and no sample's results depend on another's inputs or on its own number.
bool group_is_by_sample(const Group *group, Dim batch);
// Such a group for `samples` instead of `batch`. Its ports are in the same order.
Group *group_slice(Arena *arena, const Group *group, Dim batch, Dim samples);
