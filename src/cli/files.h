// Whole files in and out. A failure ends the command.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

// Takes pipes too.
Bytes read_file(const char *path);

// Writes beside `path`, and takes its place only when closed; so a failure leaves an existing file as it was.
typedef struct {
    FILE *file;
    const char *path, *temporary_path;
} Output;

Output open_output(const char *path);
void close_output(Output output);
void write_text(const char *path, const char *text);
// Fails now, before any long work, if `path` could not be written later.
void expect_writable(const char *path);
