// What the tactics' cost models share. Estimates are compared between tactics, so all must count these alike.
#pragma once

#include "cuda/driver/launch.h"

// What one more dependent kernel costs.
static const double LAUNCH_US = 1.6;

// At the typical shape.
double typical_bytes(const Node *node);
double group_bytes(const Group *group);
// The time of a kernel that only moves the group's tensors through memory once.
double group_memory_us(const Device *device, const Group *group);
// The least time in which so many bytes pass through memory, some of them from the L2 cache.
double cached_memory_us(double bytes, const GpuTarget *target);
// The time of two resources that work at once. It is their 4-norm: like the maximum, but a resource that is nearly as
// busy as the busiest also gets in its way.
double contended(double a, double b);
