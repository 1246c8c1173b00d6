// TensorRT's calibration caches: a header line, then "name: bits" for each tensor, with the float32 bits of its scale
// in hexadecimal. The range is 127 scales to either side of zero.
#include "precision/precision.h"

#include "passes/precision/decisions.h"

#include <ctype.h>
#include <inttypes.h>

enum { HEX = 16, MOST_DIGITS = 8 };

static const char header_start[] = "TRT-";

static char *trimmed(char *text) {
    for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
        text[--length] = 0;
    return text + strspn(text, " \t");
}

typedef struct {
    const char *name, *digits;
    int line;
    bool has_space; // after its colon
} CacheEntry;

static CacheEntry split_entry(char *line, int number) {
    char *colon = strrchr(line, ':');
    const char *digits = colon ? trimmed(colon + 1) : "";
    size_t count = strspn(digits, "0123456789abcdefABCDEF");
    if (!count || count > MOST_DIGITS || digits[count] || colon == line)
        fail(KILN_INVALID_ARGUMENT, "line %d of the calibration cache is not \"name: hexadecimal scale\"", number);
    *colon = 0;
    return (CacheEntry){line, digits, number, digits > colon + 1};
}

// `seen` holds the bits of each name's scale so far.
static void take_entry(Text *decisions, Arena *arena, Table *seen, const CacheEntry *entry) {
    uint32_t bits = (uint32_t)strtoul(entry->digits, NULL, HEX);
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    float limit = scale * INT8_MAX;
    if (!isfinite(limit) || scale < 0)
        fail(KILN_INVALID_ARGUMENT, "line %d of the calibration cache gives \"%s\" the scale %g", entry->line,
             entry->name, scale);
    const uint32_t *earlier = table_get_string(seen, entry->name);
    if (earlier && *earlier != bits)
        fail(KILN_INVALID_ARGUMENT, "line %d of the calibration cache gives \"%s\" a second, different scale",
             entry->line, entry->name);
    table_put_string(seen, entry->name, arena_copy(arena, &bits, sizeof bits));
    if (!earlier)
        decide_range(decisions, entry->name, (Range){-limit, limit});
}

// TensorRT drops leading zeros, but only a scale of 0 or below 1e-28 has any. A cut within a name that holds a colon
// leaves what looks like a short scale too.
static void require_whole(const CacheEntry *last) {
    if (strlen(last->digits) < MOST_DIGITS && !(last->has_space && !last->digits[strspn(last->digits, "0")]))
        fail(KILN_INVALID_ARGUMENT,
             "the calibration cache is truncated: the scale on line %d, \"%s\", has under %d digits", last->line,
             last->digits, MOST_DIGITS);
}

static char *text_of(Arena *arena, Bytes cache) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    Text text = text_create(arena);
    text_append(&text, cache.data, cache.size);
    // A caller in C may count the zero that ends its string.
    if (strlen(text.data) + 1 < text.size)
        fail(KILN_INVALID_ARGUMENT, "this is not a calibration cache in UTF-8: it has zero bytes, as UTF-16 text or a "
                                    "damaged file has");
    return text.data + (strncmp(text.data, byte_order_mark, strlen(byte_order_mark)) ? 0 : strlen(byte_order_mark));
}

Text calibration_cache_read(Arena *arena, Bytes cache) {
    Arena *scratch = arena_scratch();
    Text decisions = text_create(arena);
    Table *seen = table_create(scratch);
    char *rest = text_of(scratch, cache);
    const char *line_end = strchr(rest, '\n') ? "\n" : "\r", *header = "";
    int number = 1;
    for (; rest && !*header; number++)
        header = trimmed(strsep(&rest, line_end));
    if (strncmp(header, header_start, strlen(header_start)) != 0)
        fail(KILN_INVALID_ARGUMENT,
             "this is not a calibration cache: those start with a line such as TRT-8601-EntropyCalibration2");
    CacheEntry entry = {0};
    for (; rest; number++) {
        char *line = trimmed(strsep(&rest, line_end));
        if (!*line)
            continue;
        entry = split_entry(line, number);
        take_entry(&decisions, scratch, seen, &entry);
    }
    if (!entry.name)
        fail(KILN_INVALID_ARGUMENT, "the calibration cache has no scales");
    require_whole(&entry);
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
