// The ZIP container of .npz files.
#pragma once

#include "files.h"
#include "support.h"

typedef struct {
    const char *name;
    Bytes head, body; // written one after the other; read_zip puts everything in the body
} ZipEntry;

typedef LIST(ZipEntry) ZipEntries;

bool is_zip(Bytes file);
ZipEntries read_zip(Bytes file, const char *path);
void write_zip(FILE *file, ZipEntries entries);
