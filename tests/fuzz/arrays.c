// The command line's readers of .npy, .npz and .pb files.
//
// The command ends on an error. Here it unwinds instead.
#include "cli/console.h"
#include "cli/formats/npy.h"
#include "cli/formats/tensor_proto.h"
#include "cli/formats/zip.h"
#include "harness.h"

#include <string.h>

static Bytes input;

static void stay_quiet(kiln_log_level level, const char *message) { (void)level, (void)message; }

static void unwind(int status) { fail(KILN_BAD_DATA, "exit status %d", status); }

static void use(Tensor tensor) {
    static const kiln_dtype targets[] = {KILN_FLOAT32, KILN_INT64, KILN_FLOAT16, KILN_BOOL};
    kiln_tensor_info wanted = {"x", targets[input.size % COUNT(targets)], tensor.shape.rank, tensor.shape.sizes};
    tensor = convert_tensor(tensor, &wanted);
    memcpy(ALLOCATE(char, tensor_size(&tensor) + 1), tensor.data, tensor_size(&tensor));
}

static void read_any(void) {
    command_arena = arena_scratch();
    if (!is_zip(input)) {
        use(is_npy(input) ? read_npy(input, "input") : read_tensor_proto(input, "input"));
        return;
    }
    Tensors tensors = read_npz(input, "input");
    for (int i = 0; i < tensors.count; i++)
        use(tensors.items[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    set_voice((Voice){stay_quiet, unwind});
    input = (Bytes){data, size};
    kiln_status status;
    CATCH(status, read_any());
    kiln_status_free(status);
    return 0;
}
