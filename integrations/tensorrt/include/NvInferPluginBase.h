// Programs include this. All that Kiln has of it is in the header below.
#pragma once

#include "NvInferRuntime.h"
