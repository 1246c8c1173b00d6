// Chooses among chains that overlap.
#pragma once

#include "fuse/schedule.h"

typedef struct {
    Schedule *schedule;
    Group *group;
    int number;     // in the order that they were found
    double gain_us; // over its parts; 0 if it is not wanted
    bool is_chosen;
} ChainOffer;

// Adopts the chains with the largest gains. With `exchanges`, one gives way to several that gain more together.
// It reorders the offers.
void chains_adopt_best(ChainOffer *offers, int count, bool exchanges);
