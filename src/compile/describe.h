// A plan as the JSON of kiln_engine_describe.
#pragma once

#include "compile/pipeline.h"

void plan_describe(Text *json, const Plan *plan);
