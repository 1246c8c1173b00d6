// Reading files by mapping them, and replacing them in one step.
#pragma once

#include "base/arena.h"

// Read-only, and valid as long as the arena. A pipe or a small file is read into memory.
// Fails with the path and the cause.
Bytes file_map(Arena *arena, const char *path);
// Lets the system drop these pages of a mapped file from this process. They stay readable. Other memory is left alone.
void file_release_pages(Bytes bytes);
// Whether the bytes lie in a mapped file, and so would change if that file were overwritten in place.
bool file_is_mapped(Bytes bytes);
// Fails if they do, and it has been.
void file_require_unchanged(Bytes bytes);

typedef struct FileWriter FileWriter;

// Writes beside `path`. Unless it is committed first, the arena's end removes what was written.
// A link is followed, and a pipe or a device is written directly.
FileWriter *file_create(Arena *arena, const char *path);
void file_write(FileWriter *writer, const void *data, size_t size);
// With `durable`, the bytes reach the disk before they replace the old file.
void file_commit(FileWriter *writer, bool durable);
