// Summaries of measured times.
#pragma once

#include "cli/support.h"

typedef VEC(double) Series;

typedef struct {
    double min, max, mean, median, total;
} Statistics;

// The series must not be empty.
Statistics statistics(Series series);
double percentile(Series series, double percent);
