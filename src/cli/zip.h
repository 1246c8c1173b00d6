// The ZIP container of .npz files.
#pragma once

#include "files.h"

typedef struct {
    const char *name;
    Bytes head, body; // written one after the other; read_zip puts everything in the body
} ZipEntry;

typedef VEC(ZipEntry) ZipEntries;

bool is_zip(Bytes file);
ZipEntries read_zip(Bytes file, const char *path);
// The bytes of an archive, which point into the entries.
Pieces zip_pieces(ZipEntries entries);
