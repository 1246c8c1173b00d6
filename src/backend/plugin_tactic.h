// Loads plugins, and runs their operators on either back end.
#pragma once

#include "backend/device.h"
#include "engine/engine_source.h"

// Adds the library's operators to the recipe. The library stays loaded until the process ends.
void plugin_load(EngineSource *source, const char *path);

// The one tactic for a GROUP_PLUGIN.
extern const Tactic plugin_tactic;
