// TensorRT's calibration caches: a header line, then "name: bits" for each tensor, with the float32 bits of its scale
// in hexadecimal. The range is 127 scales to either side of zero.
#include "precision/precision.h"

#include "passes/decisions.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { HEX = 16, MOST_DIGITS = 8 };

static const char header_start[] = "TRT-";

static char *trimmed(char *text) {
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = 0;
    return text + strspn(text, " \t");
}

static void read_entry(Text *decisions, char *line, int number) {
    char *colon = strrchr(line, ':');
    const char *digits = colon ? trimmed(colon + 1) : "";
    size_t count = strspn(digits, "0123456789abcdefABCDEF");
    if (!count || count > MOST_DIGITS || digits[count] || colon == line)
        fail(KILN_INVALID_ARGUMENT, "line %d of the calibration cache is not \"name: hexadecimal scale\"", number);
    *colon = 0;
    uint32_t bits = (uint32_t)strtoul(digits, NULL, HEX);
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    float limit = scale * INT8_MAX;
    if (!isfinite(limit) || scale < 0)
        fail(KILN_INVALID_ARGUMENT, "line %d of the calibration cache gives \"%s\" the scale %g", number, line, scale);
    decide_range(decisions, line, (Range){-limit, limit});
}

Text calibration_cache_read(Arena *arena, Bytes cache) {
    Arena *scratch = arena_scratch();
    Text copy = text_create(scratch), decisions = text_create(arena);
    text_append(&copy, cache.data, cache.size);
    char *rest = copy.data;
    const char *header = trimmed(strsep(&rest, "\n"));
    if (strncmp(header, header_start, strlen(header_start)) != 0)
        fail(KILN_INVALID_ARGUMENT,
             "this is not a calibration cache: those start with a line such as TRT-8601-EntropyCalibration2");
    for (int number = 2; rest; number++) {
        char *line = trimmed(strsep(&rest, "\n"));
        if (*line)
            read_entry(&decisions, line, number);
    }
    if (!decisions.size)
        fail(KILN_INVALID_ARGUMENT, "the calibration cache has no scales");
    decide_method(&decisions, method_name(strstr(header, "MinMax") ? METHOD_MINMAX : METHOD_ENTROPY));
    arena_destroy(scratch);
    return decisions;
}

Text calibration_cache_write(Arena *arena, Bytes encoded) {
    Decisions decisions = decisions_read(arena, encoded);
    if (!decisions.ranges.count || !strcmp(decisions.method, PLACEHOLDER_METHOD))
        fail(KILN_INVALID_ARGUMENT, "the engine was not calibrated, so it has no ranges to write");
    Text text = text_create(arena);
    bool is_minmax = !strcmp(decisions.method, method_name(METHOD_MINMAX));
    text_format(&text, "%s8601-%s\n", header_start, is_minmax ? "MinMaxCalibration" : "EntropyCalibration2");
    for (int i = 0; i < decisions.ranges.count; i++) {
        const NamedRange *entry = &decisions.ranges.items[i];
        float scale = fmaxf(-entry->range.low, entry->range.high) / INT8_MAX;
        uint32_t bits;
        memcpy(&bits, &scale, sizeof bits);
        // The format has no way to write a line break in a name.
        if (!strchr(entry->name, '\n'))
            text_format(&text, "%s: %08" PRIx32 "\n", entry->name, bits);
    }
    return text;
}
