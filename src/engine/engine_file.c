#include "engine/engine_file.h"

#include "base/embedded.h"
#include "base/hash.h"
#include "base/record.h"
#include "base/snapshot.h"
#include "base/threads.h"

#include <ctype.h>
#include <inttypes.h>

// The first byte is not ASCII and the last two are a line ending, so that a transfer as text shows.
static const char MAGIC[8] = {'\x89', 'K', 'I', 'L', 'N', '\x1a', '\r', '\n'};
enum { FORMAT = 1, TAG_SIZE = 8, SECTION_ALIGNMENT = 64, CHUNK_SIZE = 1 << 20 };
// The most that is handed to a sink at once, and then let go of.
enum { PIECE_SIZE = 4 << 20 };

// A reader must understand the sections whose tags start with a capital, and may skip the others.
static const char SETTINGS[TAG_SIZE] = "Options", PROFILES[TAG_SIZE] = "Shapes", MODEL[TAG_SIZE] = "Model",
                  LOCATIONS[TAG_SIZE] = "Files", EXTERNAL[TAG_SIZE] = "Data", DECISIONS[TAG_SIZE] = "Decided",
                  CHOICES[TAG_SIZE] = "tactics", REPORT[TAG_SIZE] = "report";

typedef struct {
    char magic[sizeof MAGIC];
    uint32_t format;
    uint32_t n_sections;
    uint64_t file_size;
    uint64_t checksum; // of the fields above and the entries
} EngineHeader;

// Each section starts at the first aligned offset after what comes before it, and zeros fill the gap.
typedef struct {
    char tag[TAG_SIZE];
    uint64_t size;
    uint64_t checksum;
} SectionEntry;

typedef struct {
    const char *tag;
    Bytes bytes;
    uint64_t checksum;
} Section;

typedef VEC(Section) Sections;

static size_t aligned(size_t offset) { return (size_t)round_up((int64_t)offset, SECTION_ALIGNMENT); }

static uint64_t header_checksum(const EngineHeader *header, const void *entries) {
    return hash_bytes(hash_bytes(0, header, offsetof(EngineHeader, checksum)), entries,
                      header->n_sections * sizeof(SectionEntry));
}

// ---- Checksums: a hash of the hashes of fixed chunks, so that all threads can share one section ----

typedef struct {
    Bytes *chunks;
    uint64_t *hashes;
} Hashing;

static void hash_chunk(void *argument, int64_t index, int worker) {
    (void)worker;
    const Hashing *hashing = argument;
    hashing->hashes[index] = hash_bytes(0, hashing->chunks[index].data, hashing->chunks[index].size);
    snapshot_release_pages(hashing->chunks[index]);
}

static int64_t chunks_in(const Section *section) { return divide_up((int64_t)section->bytes.size, CHUNK_SIZE); }

static void checksum_sections(Sections *sections, int threads) {
    Arena *scratch = arena_scratch();
    VEC(Bytes) chunks = {0};
    for (int i = 0; i < sections->count; i++) {
        Bytes bytes = sections->items[i].bytes;
        for (size_t at = 0; at < bytes.size; at += CHUNK_SIZE)
            VEC_PUSH(scratch, &chunks,
                     (Bytes){(const char *)bytes.data + at, (size_t)min_i64(CHUNK_SIZE, (int64_t)(bytes.size - at))});
    }
    Hashing hashing = {chunks.items, NEW_ARRAY(scratch, uint64_t, chunks.count + 1)};
    parallel_for(chunks.count > sections->count ? threads : 1, chunks.count, hash_chunk, &hashing);
    const uint64_t *next = hashing.hashes;
    for (int i = 0; i < sections->count; i++) {
        Section *section = &sections->items[i];
        section->checksum = hash_bytes(0, next, (size_t)chunks_in(section) * sizeof *next);
        next += chunks_in(section);
    }
    arena_destroy(scratch);
}

// ---- Writing ----

static Bytes settings_section(Arena *arena, const EngineSource *source) {
    Text out = text_create(arena);
    for (int i = 0; i < source->settings.count; i++) {
        record_put_string(&out, source->settings.items[i].name);
        record_put_string(&out, source->settings.items[i].value);
    }
    return record_bytes_of(&out);
}

static Bytes profiles_section(Arena *arena, const EngineSource *source) {
    Text out = text_create(arena);
    for (int profile = 0; profile < source->profiles.count; profile++) {
        for (int i = 0; i < source->profiles.items[profile].count; i++) {
            const ShapeRange *range = &source->profiles.items[profile].items[i];
            record_put_word(&out, (uint64_t)profile);
            record_put_string(&out, range->input);
            record_put_word(&out, (uint64_t)range->rank);
            for (int axis = 0; axis < range->rank; axis++) {
                record_put_word(&out, (uint64_t)range->min[axis]);
                record_put_word(&out, (uint64_t)range->opt[axis]);
                record_put_word(&out, (uint64_t)range->max[axis]);
            }
        }
    }
    return record_bytes_of(&out);
}

static Bytes choices_section(Arena *arena, const EngineFile *file) {
    Text out = text_create(arena);
    record_put_string(&out, file->version);
    record_put_string(&out, file->digest);
    record_put_string(&out, file->target);
    record_put_string(&out, file->description);
    record_put_word(&out, (uint64_t)file->code_version);
    text_append(&out, file->choices.data, file->choices.size);
    return record_bytes_of(&out);
}

static Sections sections_of(Arena *arena, const EngineFile *file) {
    const EngineSource *source = file->source;
    Text locations = text_create(arena);
    for (int i = 0; i < source->externals.count; i++)
        record_put_string(&locations, source->externals.items[i].location);
    const Section fixed[] = {
        {SETTINGS, settings_section(arena, source)},
        {PROFILES, profiles_section(arena, source)},
        {DECISIONS, source->decisions},
        {CHOICES, choices_section(arena, file)},
        {REPORT, file->report},
        {LOCATIONS, record_bytes_of(&locations)},
        {MODEL, source->model},
    };
    Sections sections = {0};
    for (int i = 0; i < COUNT(fixed); i++)
        if (fixed[i].bytes.size)
            VEC_PUSH(arena, &sections, fixed[i]);
    for (int i = 0; i < source->externals.count; i++)
        VEC_PUSH(arena, &sections, (Section){EXTERNAL, source->externals.items[i].bytes});
    return sections;
}

void engine_file_write(const EngineFile *file, int threads, EngineSink sink, void *argument) {
    Arena *scratch = arena_scratch();
    Sections sections = sections_of(scratch, file);
    checksum_sections(&sections, threads);

    SectionEntry *entries = NEW_ARRAY(scratch, SectionEntry, sections.count);
    size_t written = sizeof(EngineHeader) + (size_t)sections.count * sizeof(SectionEntry);
    EngineHeader header = {.format = FORMAT, .n_sections = (uint32_t)sections.count, .file_size = written};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    for (int i = 0; i < sections.count; i++) {
        entries[i] = (SectionEntry){.size = sections.items[i].bytes.size, .checksum = sections.items[i].checksum};
        memcpy(entries[i].tag, sections.items[i].tag, TAG_SIZE);
        header.file_size = aligned(header.file_size) + entries[i].size;
    }
    header.checksum = header_checksum(&header, entries);
    if (file->source->prefix.size)
        sink(argument, file->source->prefix.data, file->source->prefix.size);
    sink(argument, &header, sizeof header);
    sink(argument, entries, written - sizeof header);

    static const char zeros[SECTION_ALIGNMENT];
    for (int i = 0; i < sections.count; i++) {
        Bytes bytes = sections.items[i].bytes;
        if (aligned(written) > written)
            sink(argument, zeros, aligned(written) - written);
        for (size_t at = 0; at < bytes.size; at += PIECE_SIZE) {
            Bytes piece = {(const char *)bytes.data + at, (size_t)min_i64(PIECE_SIZE, (int64_t)(bytes.size - at))};
            sink(argument, piece.data, piece.size);
            snapshot_release_pages(piece);
        }
        written = aligned(written) + bytes.size;
    }
    arena_destroy(scratch);
}

// ---- Reading ----

size_t engine_file_prefix(Bytes bytes) {
    const char *data = bytes.data;
    uint32_t length = 0;
    if (bytes.size > sizeof length)
        memcpy(&length, data, sizeof length);
    const size_t end = sizeof length + length;
    return length && end < bytes.size && data[sizeof length] == '{' && data[end - 1] == '}' ? end : 0;
}

bool engine_file_recognize(Bytes bytes) {
    // The end of the magic is left for the reader, which can then say that the file is damaged.
    size_t name = sizeof "\x89KILN" - 1;
    return bytes.size >= name && !memcmp(bytes.data, MAGIC, name);
}

static _Noreturn void fail_newer(const char *what) {
    fail(KILN_BAD_ENGINE,
         "the engine was made by a newer version of Kiln: it has %s, which Kiln " KILN_VERSION
         " does not know; update Kiln, or build the engine again from its model",
         what);
}

static EngineHeader read_header(Arena *arena, Bytes bytes) {
    EngineHeader header;
    if (bytes.size < sizeof header)
        record_fail("it is cut short");
    memcpy(&header, bytes.data, sizeof header);
    if (memcmp(header.magic, MAGIC, sizeof MAGIC) != 0)
        record_fail("its first bytes are wrong, as after a transfer as text");
    if (header.format > FORMAT)
        fail_newer(arena_format(arena, "format version %" PRIu32, header.format));
    if (header.n_sections > (bytes.size - sizeof header) / sizeof(SectionEntry))
        record_fail("it is cut short");
    if (header.checksum != header_checksum(&header, (const char *)bytes.data + sizeof header))
        record_fail("the checksum of its header is wrong");
    if (header.file_size != bytes.size)
        record_fail(arena_format(arena, "it %s, with %zu bytes instead of %" PRIu64,
                                 bytes.size < header.file_size ? "is cut short" : "is too long", bytes.size,
                                 header.file_size));
    return header;
}

static Sections read_sections(Arena *arena, Bytes bytes, int threads) {
    const char *file = bytes.data;
    EngineHeader header = read_header(arena, bytes);
    const SectionEntry *entries = (const SectionEntry *)(file + sizeof header);
    size_t at = sizeof header + header.n_sections * sizeof(SectionEntry);
    Sections sections = {0};
    for (uint32_t i = 0; i < header.n_sections; i++) {
        if (aligned(at) > bytes.size || entries[i].size > bytes.size - aligned(at))
            record_fail("a section lies outside it");
        for (; at % SECTION_ALIGNMENT; at++)
            if (file[at])
                record_fail("a gap between its sections is not all zeros");
        VEC_PUSH(arena, &sections, (Section){entries[i].tag, {file + at, entries[i].size}});
        at += entries[i].size;
    }
    checksum_sections(&sections, threads);
    for (int i = 0; i < sections.count; i++)
        if (sections.items[i].checksum != entries[i].checksum)
            record_fail(arena_format(arena, "the checksum of its section \"%.*s\" is wrong", TAG_SIZE, entries[i].tag));
    return sections;
}

// Kiln 0.1.0 had other names for these tactics, and its engines hold them in the option "disable".
static const char *with_present_names(Arena *arena, const char *list) {
    static const char *const renamed[][2] = {
        {"product_hopper", "gemm.wgmma"},
        {"product_line", "gemm.back_to_back"},
        {"product_mma", "gemm.mma"},
        {"product_skinny", "gemm.gemv"},
        {"product_tiled", "gemm.simt"},
        {"halo", "conv.direct"},
        {"stack", "conv.resident"},
        {"gate", "conv.squeeze_excite"},
        {"cuda.attention", "attention.simt"},
        {"cuda.attention.mma", "attention.flash_mma"},
        {"cuda.attention.hopper", "attention.flash_wgmma"},
        {"cuda.recurrence.resident", "rnn.resident"},
        {"cuda.recurrence.stepwise", "rnn.stepwise"},
        {"cuda.sort", "sort.generic"},
        {"cuda.sort.tuned", "sort.tuned"},
        {"cuda.cumulate", "scan.generic"},
        {"cuda.scatter", "scatter.generic"},
        {"cuda.suppress", "nms.generic"},
        {"map", "map.generic"},
        {"reduce", "reduce.generic"},
        {"panels", "gemm.packed"},
        {"blocked_attention", "attention.flash"},
        {"plain_attention", "attention.scalar"},
        {"panel_recurrence", "rnn.gemm"},
        {"plain_recurrence", "rnn.scalar"},
        {"batch_slices", "chain.batch_slices"},
        {"radix_select", "sort.radix"},
        {"cumulate", "scan.scalar"},
        {"suppress", "nms.scalar"},
    };
    Text present = text_create(arena);
    for (char *rest = arena_format(arena, "%s", list); rest;) {
        const char *name = strsep(&rest, ", ");
        for (int i = 0; i < COUNT(renamed); i++)
            name = strcmp(name, renamed[i][0]) ? name : renamed[i][1];
        if (*name)
            text_format(&present, "%s%s", present.size ? "," : "", name);
    }
    return present.data;
}

static void read_settings(EngineSource *source, Bytes in) {
    while (in.size) {
        const char *name = record_string(&in), *value = record_string(&in);
        if (!engine_source_set(source, name,
                               strcmp(name, "disable") ? value : with_present_names(source->arena, value)))
            fail_newer(arena_format(source->arena, "the option \"%s\"", name));
    }
}

static void read_profiles(EngineSource *source, Bytes in) {
    while (in.size) {
        uint64_t profile = record_word(&in);
        ShapeRange range = {.input = record_string(&in)};
        uint64_t rank = record_word(&in);
        if (profile >= MAX_PROFILES || rank > KILN_MAX_RANK)
            record_fail("a profile is malformed");
        range.rank = (int)rank;
        for (int axis = 0; axis < range.rank; axis++) {
            range.min[axis] = (int64_t)record_word(&in);
            range.opt[axis] = (int64_t)record_word(&in);
            range.max[axis] = (int64_t)record_word(&in);
        }
        engine_source_set_shape(source, (int)profile, &range);
    }
}

static void read_choices(EngineFile *file, Bytes in) {
    file->version = record_string(&in);
    file->digest = record_string(&in);
    file->target = record_string(&in);
    file->description = record_string(&in);
    // What follows is private to the version that wrote it.
    if (!strcmp(file->digest, source_digest))
        file->code_version = (int)(record_word(&in) & INT32_MAX);
    file->choices = in;
}

static bool has_tag(const Section *section, const char *tag) { return !memcmp(section->tag, tag, TAG_SIZE); }

EngineFile engine_file_read(Arena *arena, Bytes bytes, int threads) {
    Arena *scratch = arena_scratch();
    Sections sections = read_sections(scratch, bytes, threads);
    EngineSource *source = engine_source_create(arena);
    source->from_engine_file = true;
    EngineFile file = {source, "", "", "", ""};
    Bytes locations = {0};
    for (int i = 0; i < sections.count; i++) {
        const Section *section = &sections.items[i];
        if (has_tag(section, SETTINGS))
            read_settings(source, section->bytes);
        else if (has_tag(section, PROFILES))
            read_profiles(source, section->bytes);
        else if (has_tag(section, DECISIONS))
            source->decisions = section->bytes;
        else if (has_tag(section, CHOICES))
            read_choices(&file, section->bytes);
        else if (has_tag(section, REPORT))
            file.report = section->bytes;
        else if (has_tag(section, LOCATIONS))
            locations = section->bytes;
        else if (has_tag(section, MODEL))
            source->model = section->bytes;
        else if (has_tag(section, EXTERNAL))
            engine_source_add_external(source, (ExternalFile){record_string(&locations), section->bytes});
        else if (isupper((unsigned char)section->tag[0]))
            fail_newer(arena_format(scratch, "a section \"%.*s\"", TAG_SIZE, section->tag));
    }
    if (!source->model.size)
        record_fail("it holds no model");
    arena_destroy(scratch);
    return file;
}
