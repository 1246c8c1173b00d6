// Stands in for libFuzzer: gives the harness each file that is named, and prints how many runs that made. After
// --fail-allocations N, it does so again with up to N of the allocations failing, one at a time.
#include "base/arena.h"
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_INPUT = 1 << 20 };

static bool survives_failures(const uint8_t *data, size_t size, int64_t most_failures) {
    const int64_t live = heap_live_blocks();
    heap_fail_after(INT64_MAX);
    LLVMFuzzerTestOneInput(data, size);
    const int64_t allocations = INT64_MAX - heap_fail_after(-1);
    for (int64_t allowed = 0; allowed < allocations; allowed += divide_up(allocations, most_failures)) {
        heap_fail_after(allowed);
        LLVMFuzzerTestOneInput(data, size);
        heap_fail_after(-1);
        if (heap_live_blocks() != live) {
            (void)fprintf(stderr, "it leaks when allocation %lld fails\n", (long long)allowed);
            return false;
        }
    }
    return true;
}

int main(int count, char **paths) {
    static uint8_t buffer[LARGEST_INPUT];
    const int64_t failures = count > 2 && !strcmp(paths[1], "--fail-allocations") ? strtol(paths[2], NULL, 10) : 0;
    for (int i = failures ? 3 : 1; i < count; i++) {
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
        harness_runs = 0;
        LLVMFuzzerTestOneInput(memcpy(data, buffer, size), size);
        printf("%d\n", harness_runs);
        const bool survives = !failures || survives_failures(data, size, failures);
        free(data);
        if (!survives)
            return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
