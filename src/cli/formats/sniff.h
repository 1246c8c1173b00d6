// Tells raw elements, which have no mark of their own, from files that are something else.
#pragma once

#include "cli/support.h"

// In any case. Spaces part the extensions, which have no dot.
bool has_extension(const char *path, const char *extensions);
// Such as "text" or "a PNG image"; NULL if the file can be raw elements of this size.
const char *sniff_format(Bytes file, const char *path, size_t element_size);
