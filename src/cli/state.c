#include "cli/state.h"

#include "cli/console.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"

#include <kiln/state.h>

static const kiln_tensor_info *expect_state(const kiln_engine *engine, const char *name, const char *path) {
    Words names = {0};
    for (int i = 0; i < kiln_engine_state_count(engine); i++)
        PUSH(names, kiln_engine_state(engine, i)->name);
    if (find_word(names, name) < 0)
        die("%s holds \"%s\", but the engine has no such state%s", path, name, suggestion(name, names));
    return kiln_engine_state(engine, find_word(names, name));
}

Tensors given_state(const Arguments *arguments, const kiln_engine *engine) {
    const char *path = flag_value(arguments, "--load-state");
    Tensors state = path ? read_npz(read_file(path), path) : (Tensors){0};
    for (int i = 0; i < state.count; i++)
        expect_state(engine, state.items[i].name, path);
    const kiln_tensor_info *info;
    for (int i = 0; !path && !has_input_files(arguments) && (info = kiln_engine_state(engine, i)); i++)
        PUSH(state, (Tensor){.name = info->name,
                             .dtype = info->dtype,
                             .element_size = kiln_dtype_size(info->dtype),
                             .shape = shape_from_flags(arguments, info->name, usual_shape(engine, 0, info))});
    return state;
}

Tensors state_from_flags(const Arguments *arguments, const kiln_engine *engine) {
    const Tensors state = given_state(arguments, engine);
    for (Tensor *tensor = state.items; tensor < state.items + state.count; tensor++)
        if (tensor->data)
            *tensor = convert_tensor(*tensor, expect_state(engine, tensor->name, tensor->origin));
    return state;
}

void set_state(const Session *session, Tensors state) {
    check(kiln_context_reset_state(session->context));
    for (const Tensor *tensor = state.items; tensor < state.items + state.count; tensor++)
        check(kiln_context_write_state(session->context, tensor->name, tensor->shape.rank, tensor->shape.sizes,
                                       tensor->data, tensor->data ? tensor_size(tensor) : 0, KILN_MEMORY_HOST));
}

Tensors read_state(const Session *session) { return read_tensors(session, kiln_engine_state, kiln_context_read_state); }
