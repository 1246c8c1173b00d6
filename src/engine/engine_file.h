// The engine file: a source, and the choices that were made for it on one target. See docs/engine-format.md.
#pragma once

#include "engine/engine_source.h"

typedef struct {
    EngineSource *source;
    // Who made the choices, and for what. All are empty if the file has none.
    const char *version, *digest, *target, *description;
    Bytes choices;
    int code_version; // see Device
    Bytes report;     // see compile/report.h; may be empty
} EngineFile;

// The size of the prefix that Ultralytics puts before an engine (a 32-bit length, then that much JSON), or 0.
size_t engine_file_prefix(Bytes bytes);
// Whether the bytes start as an engine does.
bool engine_file_recognize(Bytes bytes);
// Checks every byte, on `threads` threads. The result points into `bytes`, which must be aligned to 64.
EngineFile engine_file_read(Arena *arena, Bytes bytes, int threads);

// Takes the file's bytes in order, a piece at a time. It may fail.
typedef void (*EngineSink)(void *argument, const void *data, size_t size);
void engine_file_write(const EngineFile *file, int threads, EngineSink sink, void *argument);
