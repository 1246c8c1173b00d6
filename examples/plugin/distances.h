/* What the two halves of the example plugin share. */
#ifndef DISTANCES_H
#define DISTANCES_H

#include <kiln/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

int distances_are_squared(const kiln_plugin_call *call);
const char *distances_enqueue_cuda(const kiln_plugin_call *call);

#ifdef __cplusplus
}
#endif
#endif
