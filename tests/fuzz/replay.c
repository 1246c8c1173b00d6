// Stands in for libFuzzer: gives the harness each file that is named.
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_INPUT = 1 << 20 };

int main(int count, char **paths) {
    static uint8_t buffer[LARGEST_INPUT];
    for (int i = 1; i < count; i++) {
        (void)fprintf(stderr, "%s\n", paths[i]);
        FILE *file = fopen(paths[i], "rb");
        if (!file)
            return EXIT_FAILURE;
        size_t size = fread(buffer, 1, sizeof buffer, file);
        (void)fclose(file);
        // Of the exact size, so that a sanitizer sees where it ends.
        uint8_t *data = malloc(size ? size : 1);
        if (!data)
            return EXIT_FAILURE;
        LLVMFuzzerTestOneInput(memcpy(data, buffer, size), size);
        free(data);
    }
    return EXIT_SUCCESS;
}
