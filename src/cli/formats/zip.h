// The ZIP container of .npz files.
#pragma once

#include "cli/files.h"

// An entry of an archive, as it lies there.
typedef struct {
    const char *name, *archive;
    Bytes packed;
    size_t size; // once it is unpacked
    uint32_t crc;
    bool is_deflated;
} ZipEntry;

typedef VEC(ZipEntry) ZipEntries;

bool is_zip(Bytes file);
ZipEntries read_zip(Bytes file, const char *path);
// The first `most` bytes, or all if there are no more. Only a whole entry is held against its checksum.
Bytes unpack_entry(const ZipEntry *entry, size_t most);

typedef struct {
    const char *name;
    Bytes head, body; // written one after the other
} NewZipEntry;

// The bytes of an archive, which point into the entries.
Pieces zip_pieces(const NewZipEntry *entries, int count);
