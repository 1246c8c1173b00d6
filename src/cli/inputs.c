#include "cli/inputs.h"

#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/formats/sniff.h"
#include "cli/formats/tensor_proto.h"
#include "cli/formats/zip.h"
#include "cli/pictures.h"

const Flag input_flags[] = {
    {"--input", "NAME=FILE", "one input, from .npy, a picture or a folder of them, an ONNX .pb tensor or a raw file"},
    {"--inputs", "FILE.npz", "inputs by name; without any, random values are used"},
    {"--load-state", "FILE.npz", "the state to start from, by name"},
    {0},
};

static Tensor read_raw(Bytes file, const char *path, const kiln_tensor_info *input, HostShape expected) {
    const char *kind = sniff_format(file, path, kiln_dtype_size(input->dtype));
    if (kind)
        die("%s is %s, not the raw elements of input \"%s\"; save its values with numpy.save", path, kind, input->name);
    HostShape shape = expected;
    int open_axis = -1;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.sizes[axis] >= 0)
            continue;
        if (open_axis >= 0)
            die("%s is a raw file, which does not tell the shape %s of input \"%s\"; give it with --shape", path,
                host_shape_text(expected), input->name);
        open_axis = axis;
        shape.sizes[axis] = 1;
    }
    size_t unit = element_count(shape) * kiln_dtype_size(input->dtype);
    if (open_axis >= 0 && unit)
        shape.sizes[open_axis] = (int64_t)(file.size / unit);
    if (element_count(shape) * kiln_dtype_size(input->dtype) != file.size)
        die("%s, read as a raw file, has %zu bytes, but input \"%s\" (%s %s) takes %s%zu", path, file.size, input->name,
            kiln_dtype_name(input->dtype), host_shape_text(expected), open_axis >= 0 ? "a multiple of " : "", unit);
    Tensor tensor = new_tensor(input->name, input->dtype, shape);
    memcpy(tensor.data, file.data, file.size);
    return tensor;
}

static Tensor read_only_array(Bytes file, const char *path) {
    Tensors tensors = read_npz(file, path);
    if (tensors.count != 1)
        die("%s holds %d arrays, not one; give it with --inputs", path, tensors.count);
    return tensors.items[0];
}

Tensor read_input(const char *path, const kiln_tensor_info *input, HostShape expected) {
    Bytes file = read_file(path);
    if (is_zip(file) || has_extension(path, "npz"))
        return convert_tensor(read_only_array(file, path), input);
    if (is_npy(file) || has_extension(path, "npy"))
        return convert_tensor(read_npy(file, path), input);
    if (has_extension(path, "pb"))
        return convert_tensor(read_tensor_proto(file, path), input);
    return read_raw(file, path, input, expected);
}

HostShape usual_shape(const kiln_engine *engine, int profile, const kiln_tensor_info *input) {
    HostShape min, opt = {input->rank}, max;
    check(kiln_engine_profile(engine, profile, input->name, min.sizes, opt.sizes, max.sizes));
    return opt;
}

HostShape shape_from_flags(const Arguments *arguments, const char *input, HostShape fallback) {
    Words values = flag_values(arguments, "--shape");
    for (int i = 0; i < values.count; i++) {
        Named named = parse_named(values.items[i], '=', "--shape");
        Words range = split(named.value, ":");
        if (equal(named.name, input))
            return parse_shape(range.count == 3 ? range.items[1] : named.value, "--shape");
    }
    return fallback;
}

Tensors read_named_arrays(const char *path, const kiln_engine *engine) {
    Bytes file = read_file(path);
    bool has_one_input = kiln_engine_input_count(engine) == 1, is_lone = has_one_input && is_npy(file);
    Tensors arrays = {0};
    if (is_lone)
        PUSH(arrays, read_npy(file, path));
    else
        arrays = read_npz(file, path);
    if (is_lone || (has_one_input && arrays.count == 1 && equal(arrays.items[0].name, "arr_0")))
        arrays.items[0].name = kiln_engine_input(engine, 0)->name;
    return arrays;
}

bool has_input_files(const Arguments *arguments) {
    return flag_value(arguments, "--input") || flag_value(arguments, "--inputs");
}

// The file's name may hold "=" too, so the input's name ends at the first.
static Named parse_input_flag(const char *text, const kiln_engine *engine) {
    const char *equals = strchr(text, '=');
    if (equals)
        return (Named){copy_text(text, equals), equals + 1};
    if (kiln_engine_input_count(engine) != 1)
        die_of_usage("--input takes NAME=FILE; the inputs are: %s", join(input_names(engine), ", "));
    return (Named){kiln_engine_input(engine, 0)->name, text};
}

Tensors inputs_from_flags(const Arguments *arguments, const kiln_engine *engine) {
    Words names = input_names(engine), archives = flag_values(arguments, "--inputs");
    Tensors inputs = {0};
    while (inputs.count < names.count)
        PUSH(inputs, (Tensor){0});
    for (int i = 0; i < archives.count; i++) {
        Tensors arrays = read_named_arrays(archives.items[i], engine);
        for (int j = 0; j < arrays.count; j++) {
            const kiln_tensor_info *input = expect_input(engine, arrays.items[j].name);
            inputs.items[find_word(names, input->name)] = convert_tensor(arrays.items[j], input);
        }
    }
    Words files = flag_values(arguments, "--input");
    for (int i = 0; i < files.count; i++) {
        Named named = parse_input_flag(files.items[i], engine);
        const kiln_tensor_info *input = expect_input(engine, named.name);
        HostShape expected = shape_from_flags(arguments, input->name, declared_shape(input));
        inputs.items[find_word(names, input->name)] = is_pictures(named.value)
                                                          ? open_pictures(named.value, arguments, engine, input)
                                                          : read_input(named.value, input, expected);
    }
    for (int i = 0; i < inputs.count; i++) {
        const kiln_tensor_info *input = kiln_engine_input(engine, i);
        if (!has_input_files(arguments))
            inputs.items[i] =
                random_tensor(input, shape_from_flags(arguments, input->name, usual_shape(engine, 0, input)));
        if (!inputs.items[i].data)
            die("input \"%s\" is missing; give it with --input %s=FILE", input->name, input->name);
    }
    return inputs;
}
