#include "cli/samples.h"

#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"
#include "cli/pictures.h"

#include <kiln/precision.h>

typedef struct {
    Tensors arrays;
    int64_t count;
    bool stacked;
} Split;

typedef struct {
    VEC(Split) splits;
    int split;
    int64_t sample;
} SampleCursor;

static Tensors picture_dataset(const char *path, const Arguments *arguments, const kiln_engine *interface) {
    if (kiln_engine_input_count(interface) != 1)
        die("pictures are samples only for a model with one input; give all of %s in an .npz file",
            join(input_names(interface), ", "));
    Tensors arrays = {0};
    PUSH(arrays, open_pictures(path, arguments, interface, kiln_engine_input(interface, 0)));
    return arrays;
}

Tensors read_dataset(const char *path, const Arguments *arguments, const kiln_engine *interface) {
    if (is_pictures(path))
        return picture_dataset(path, arguments, interface);
    Tensors arrays = read_named_arrays(path, interface);
    if (!arrays.count)
        die("%s holds no arrays", path);
    for (int i = 0; i < arrays.count; i++)
        if (find_word(input_names(interface), arrays.items[i].name) >= 0)
            arrays.items[i] = convert_tensor(arrays.items[i], expect_input(interface, arrays.items[i].name));
    return arrays;
}

// The first input among the arrays decides. The library names whatever is misshapen after that.
static Split split_dataset(Tensors arrays, const Arguments *arguments, const kiln_engine *interface) {
    Split split = {arrays, 1};
    for (int i = arrays.count - 1; i >= 0; i--) {
        if (find_word(input_names(interface), arrays.items[i].name) < 0)
            continue;
        const kiln_tensor_info *input = expect_input(interface, arrays.items[i].name);
        HostShape given = arrays.items[i].shape,
                  wanted = shape_from_flags(arguments, input->name, declared_shape(input));
        split.stacked = given.rank == wanted.rank + 1;
        bool joined = given.rank > 0 && wanted.sizes[0] > 0 && given.sizes[0] > wanted.sizes[0] &&
                      given.sizes[0] % wanted.sizes[0] == 0;
        split.count = split.stacked ? given.sizes[0] : joined ? given.sizes[0] / wanted.sizes[0] : 1;
    }
    for (int i = 0; i < arrays.count && (split.stacked || split.count > 1); i++) {
        HostShape shape = arrays.items[i].shape;
        if (!split.count || !shape.rank ||
            (split.stacked ? shape.sizes[0] != split.count : shape.sizes[0] % split.count != 0))
            die("\"%s\" in %s has shape %s, which does not make %s", arrays.items[i].name, arrays.items[i].origin,
                host_shape_text(shape),
                split.count ? formatted("%lld samples like the others", (long long)split.count) : "a sample");
    }
    return split;
}

static kiln_tensor slice(const Tensor *array, const Split *split, int64_t sample) {
    HostShape *shape = ALLOCATE(HostShape, 1);
    *shape = array->shape;
    shape->sizes[0] /= split->count;
    size_t size = tensor_size(array) / (size_t)split->count;
    return (kiln_tensor){array->name,
                         array->dtype,
                         shape->rank - split->stacked,
                         shape->sizes + split->stacked,
                         (const char *)array->data + (size_t)sample * size,
                         size};
}

static int next_sample(void *user, const kiln_tensor **result) {
    SampleCursor *stream = user;
    if (stream->split < stream->splits.count && stream->sample == stream->splits.items[stream->split].count) {
        stream->split += !next_pictures(stream->splits.items[stream->split].arrays);
        stream->sample = 0;
    }
    if (stream->split == stream->splits.count)
        return 0;
    const Split *split = &stream->splits.items[stream->split];
    kiln_tensor *tensors = ALLOCATE(kiln_tensor, split->arrays.count);
    for (int i = 0; i < split->arrays.count; i++)
        tensors[i] = slice(&split->arrays.items[i], split, stream->sample);
    stream->sample++;
    *result = tensors;
    return split->arrays.count;
}

void set_samples(kiln_options *options, const Arguments *arguments, const kiln_engine *interface, Datasets datasets) {
    SampleCursor *stream = ALLOCATE(SampleCursor, 1);
    for (int i = 0; i < datasets.count; i++)
        PUSH(stream->splits, split_dataset(datasets.items[i], arguments, interface));
    kiln_options_set_samples(options, next_sample, stream);
}
