// The command line's readers of .npy, .npz and .pb files.
//
// The command ends on an error and never frees. So here ending jumps back, and the linker sends its allocations and its
// reading of files to the functions below.
#include "cli/console.h"
#include "cli/npy.h"
#include "cli/tensor_proto.h"
#include "cli/zip.h"
#include "harness.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_BLOCKS = 1 << 14, MOST_BYTES = 1 << 22 };

static jmp_buf ended;
static Bytes input;
static bool is_reading;
static void *blocks[MOST_BLOCKS];
static int n_blocks;
static size_t n_bytes;

void *__real_calloc(size_t count, size_t size);

void *__wrap_calloc(size_t count, size_t size) {
    if (!is_reading)
        return __real_calloc(count, size);
    if (n_blocks == MOST_BLOCKS || (size && count > (MOST_BYTES - n_bytes) / size))
        longjmp(ended, 1);
    n_bytes += count * size;
    return blocks[n_blocks++] = __real_calloc(count, size);
}

// Without the slack that the command leaves for alignment, which would hide small overruns.
void *__wrap_allocate(size_t count, size_t size) { return __wrap_calloc(count, size); }

Bytes __wrap_read_file(const char *path) {
    (void)path;
    return input;
}

static void stay_quiet(kiln_log_level level, const char *message) { (void)level, (void)message; }

static void jump_back(int status) { longjmp(ended, status); }

static void use(Tensor tensor) {
    static const kiln_dtype targets[] = {KILN_FLOAT32, KILN_INT64, KILN_FLOAT16, KILN_BOOL};
    kiln_tensor_info wanted = {"x", targets[input.size % COUNT(targets)], tensor.shape.rank, tensor.shape.sizes};
    tensor = convert_tensor(tensor, &wanted);
    memcpy(NEW(char, tensor_size(&tensor) + 1), tensor.data, tensor_size(&tensor));
}

static void read_any(void) {
    if (!is_zip(input)) {
        use(is_npy(input) ? read_npy(input, "input") : read_tensor_proto(input, "input"));
        return;
    }
    Tensors tensors = read_npz("input");
    for (int i = 0; i < tensors.count; i++)
        use(tensors.items[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    set_voice((Voice){stay_quiet, jump_back});
    input = (Bytes){data, size};
    is_reading = true;
    if (!setjmp(ended))
        read_any();
    is_reading = false;
    for (n_bytes = 0; n_blocks > 0;)
        free(blocks[--n_blocks]);
    return 0;
}
