// The provider of one session.
#pragma once

#include "settings.h"

// `gpu` may be NO_GPU.
OrtStatus *provider_create(int gpu, const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **provider);
void provider_release(OrtEp *self);
