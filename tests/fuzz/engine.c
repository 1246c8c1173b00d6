// The engine reader. The checksums are put right first, as docs/engine-format.md describes them, so that changes reach
// what lies behind them. Saved tactics are read but not loaded: like machine code, they are trusted.
#include "runtime/engine.h"
#include "base/embedded.h"
#include "base/hash.h"
#include "cpu/cpu.h"
#include "engine/engine_file.h"
#include "harness.h"

#include <string.h>

// In words.
enum { SECTION_COUNT = 1, FILE_SIZE = 2, HEADER_CHECKSUM = 3, HEADER = 4 };
enum { SECTION_SIZE = 1, SECTION_CHECKSUM = 2, ENTRY = 3 };
enum { ALIGNMENT = 64, WORD = sizeof(uint64_t) };

static void seal(uint64_t *words, size_t size) {
    size_t count = size < HEADER * WORD ? 0 : words[SECTION_COUNT] >> 32;
    size_t at = (HEADER + count * ENTRY) * WORD;
    if (at > size)
        return;
    for (uint64_t *entry = words + HEADER; entry < words + HEADER + count * ENTRY; entry += ENTRY) {
        at = (size_t)round_up((int64_t)at, ALIGNMENT);
        if (at > size || entry[SECTION_SIZE] > size - at)
            break;
        uint64_t chunk = hash_bytes(0, (char *)words + at, entry[SECTION_SIZE]);
        entry[SECTION_CHECKSUM] = hash_bytes(0, &chunk, entry[SECTION_SIZE] ? WORD : 0);
        at += entry[SECTION_SIZE];
    }
    words[FILE_SIZE] = size;
    words[HEADER_CHECKSUM] =
        hash_bytes(hash_bytes(0, words, HEADER_CHECKSUM * WORD), words + HEADER, count * ENTRY * WORD);
}

static void describe_as_built(Bytes file) {
    kiln_options *options = harness_options();
    kiln_engine *engine = NULL;
    if (succeeded(kiln_options_set(options, "as-built", "1")) &&
        succeeded(kiln_engine_load_from_memory(file.data, file.size, options, &engine)))
        describe(engine);
    kiln_engine_destroy(engine);
    kiln_options_destroy(options);
}

static void load(const uint8_t *data, size_t size) {
    Arena *arena = arena_scratch();
    uint64_t *words = memcpy(arena_alloc_raw(arena, size + 1), data, size);
    seal(words, size);
    EngineFile file = engine_file_read(arena, (Bytes){words, size}, 1);
    if (file.report.size)
        describe_as_built((Bytes){words, size});
    while (file.choices.size && !strcmp(file.digest, source_digest))
        choice_read(&file.choices);
    CompileOptions options = {cpu_open(arena, &(DeviceOptions){.threads = 1}), cpu_evaluate};
    exercise(engine_create(arena, file.source, &options));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kiln_status status;
    CATCH(status, load(data, size));
    succeeded(status);
    return 0;
}
