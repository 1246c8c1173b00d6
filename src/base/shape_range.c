#include "base/shape_range.h"

#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// Returns the rank, or -1 unless `terminator` follows. Moves `text` past that.
static int parse_shape(const char **text, char terminator, int64_t *sizes) {
    for (int rank = 0; rank < KILN_MAX_RANK;) {
        char *end;
        errno = 0;
        sizes[rank++] = strtoll(*text, &end, 10);
        if (errno || end == *text)
            return -1;
        *text = end + 1;
        if (*end != 'x')
            return *end == terminator ? rank : -1;
    }
    return -1;
}

bool shape_range_parse(const char *text, ShapeRange *range) {
    const bool is_fixed = !strchr(text, ':');
    range->rank = parse_shape(&text, is_fixed ? '\0' : ':', range->min);
    if (range->rank < 0)
        return false;
    if (!is_fixed)
        return parse_shape(&text, ':', range->opt) == range->rank &&
               parse_shape(&text, '\0', range->max) == range->rank;
    memcpy(range->opt, range->min, (size_t)range->rank * sizeof *range->min);
    memcpy(range->max, range->min, (size_t)range->rank * sizeof *range->min);
    return true;
}

const char *sizes_text(Arena *arena, int rank, const int64_t *sizes) {
    Text text = text_create(arena);
    text_format(&text, "[");
    for (int axis = 0; axis < rank; axis++)
        text_format(&text, "%s%" PRId64, axis ? ", " : "", sizes[axis]);
    text_format(&text, "]");
    return text.data;
}
