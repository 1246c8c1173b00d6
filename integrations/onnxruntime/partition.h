// Choosing the nodes that Kiln runs, and dividing them into parts that each become one engine.
#pragma once

#include "settings.h"

void partition_graph(const OrtGraph *graph, const Settings *settings, OrtEpGraphSupportInfo *claims);
