#include "cli/pictures.h"

#include "cli/console.h"
#include "cli/formats/sniff.h"
#include "cli/inputs.h"
#include "cli/ledger.h"
#include "cli/process.h"

#include <errno.h>
#include <fts.h>
#include <sys/stat.h>

enum { MOST_CHANNELS = 3 };

const Flag picture_flags[] = {
    {"--resize", "stretch|crop|letterbox", "how a picture gets the input's height and width; stretch by default"},
    {"--normalize", "HOW", "unit (0 to 1, the default), signed (-1 to 1), none (0 to 255), imagenet, or MEAN/STD"},
    {"--bgr", NULL, "a picture's channels go blue, green, red"},
    {0},
};

// Which axis of the input is which; -1 for one that it lacks.
typedef struct {
    int batch, channel, height, width;
} Axes;

struct Pictures {
    Words paths;
    int first, end; // of the present batch
    FILE *decoded;  // for each picture, its height and width as int64, then its rows of interleaved channels
    Axes axes;
    HostShape shape; // of a full batch; the height and width are -1 where each picture keeps its own
    int64_t least_batch;
    int channels;
    bool is_bgr;
    double values[MOST_CHANNELS][UINT8_MAX + 1]; // for each of the input's channels, what each byte becomes
    size_t capacity;                             // of the tensor's data
};

// ---- The files ----

static bool is_named_as_picture(const char *path) {
    return has_extension(path, "jpg jpeg png bmp gif tif tiff webp avif ppm pgm pbm pnm");
}

bool is_pictures(const char *path) {
    struct stat status;
    return is_named_as_picture(path) || (stat(path, &status) == 0 && S_ISDIR(status.st_mode));
}

static int by_name(const FTSENT **a, const FTSENT **b) { return strcmp((*a)->fts_name, (*b)->fts_name); }

static Words list_pictures(const char *path) {
    Words paths = {0};
    FTS *tree = fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name);
    for (FTSENT *entry; tree && (entry = fts_read(tree));) {
        if (entry->fts_level > 0 && entry->fts_name[0] == '.')
            fts_set(tree, entry, FTS_SKIP);
        else if (entry->fts_info == FTS_DNR || entry->fts_info == FTS_ERR || entry->fts_info == FTS_NS)
            die("cannot read \"%s\": %s", entry->fts_path, strerror(entry->fts_errno));
        else if (entry->fts_info != FTS_D && entry->fts_info != FTS_DP && is_named_as_picture(entry->fts_name))
            PUSH(paths, formatted("%s", entry->fts_path));
    }
    if (tree)
        fts_close(tree);
    if (!paths.count)
        die("the folder %s holds no pictures", path);
    for (int i = 0; i < paths.count; i++)
        ledger_add_input(paths.items[i], "a picture");
    return paths;
}

// ---- What the input wants ----

static bool is_channel_count(int64_t size) { return size == 1 || size == MOST_CHANNELS; }

static Axes find_axes(const kiln_tensor_info *input, HostShape shape, const char *path) {
    const int64_t *sizes = shape.sizes;
    if (shape.rank == 4 && is_channel_count(sizes[1]))
        return (Axes){0, 1, 2, 3};
    if (shape.rank == 4 && is_channel_count(sizes[3]))
        return (Axes){0, 3, 1, 2};
    if (shape.rank == 3 && is_channel_count(input->shape[0]))
        return (Axes){-1, 0, 1, 2};
    if (shape.rank == 3)
        return is_channel_count(sizes[2]) ? (Axes){-1, 2, 0, 1} : (Axes){0, -1, 1, 2};
    if (shape.rank == 2)
        return (Axes){-1, -1, 0, 1};
    die("input \"%s\" (%s) cannot take %s: pictures need a height, a width and 1 or 3 channels; --shape gives open "
        "sizes",
        input->name, host_shape_text(shape), path);
}

// An open size is that of --shape, or the one that the engine was tuned for if its profile bounds it.
static void choose_shape(Pictures *pictures, const char *path, const Arguments *arguments, const kiln_engine *engine,
                         const kiln_tensor_info *input) {
    HostShape min, usual = {input->rank}, max;
    check(kiln_engine_profile(engine, 0, input->name, min.sizes, usual.sizes, max.sizes));
    for (int axis = 0; axis < usual.rank; axis++)
        usual.sizes[axis] = max.sizes[axis] < 0 ? -1 : usual.sizes[axis];
    HostShape shape = shape_from_flags(arguments, input->name, usual);
    const Axes axes = pictures->axes = find_axes(input, shape, path);
    if ((shape.sizes[axes.height] < 0) != (shape.sizes[axes.width] < 0))
        die("input \"%s\" (%s) has an open size that %s does not settle; give it with --shape", input->name,
            host_shape_text(shape), path);
    if (axes.batch >= 0 && shape.sizes[axes.batch] < 1)
        shape.sizes[axes.batch] = 1;
    pictures->least_batch = axes.batch < 0 ? 1 : min.sizes[axes.batch];
    pictures->channels = axes.channel < 0 ? 1 : (int)shape.sizes[axes.channel];
    pictures->shape = shape;
}

static double channel_number(const char *list, int channel, int channels, double least) {
    Words numbers = split(list, ",");
    if (numbers.count != 1 && numbers.count != channels)
        die_of_usage("--normalize has %d numbers in \"%s\", for an input with %d channel%s", numbers.count, list,
                     channels, channels == 1 ? "" : "s");
    return parse_real(numbers.items[channel % numbers.count], "--normalize", least);
}

// Returns how it scales, for people.
static const char *choose_values(Pictures *pictures, const char *how, const kiln_tensor_info *input) {
    static const char *const known[][3] = {
        {"unit", "0/255", "scaled to 0..1"},
        {"signed", "127.5/127.5", "scaled to -1..1"},
        {"none", "0/1", "left at 0..255"},
        {"imagenet", "123.675,116.28,103.53/58.395,57.12,57.375", "normalised as for ImageNet"},
    };
    const bool is_float = dtype_is_float(input->dtype);
    how = how ? how : is_float ? "unit" : "none";
    if (!is_float && (!equal(how, "none") || (input->dtype != KILN_UINT8 && kiln_dtype_size(input->dtype) == 1)))
        die("input \"%s\" is %s, which cannot hold a picture's values with --normalize %s", input->name,
            kiln_dtype_name(input->dtype), how);
    const char *numbers = how, *text = formatted("normalised by %s", how);
    for (int i = 0; i < COUNT(known); i++)
        if (equal(how, known[i][0]))
            numbers = known[i][1], text = known[i][2];
    Words parts = split(numbers, "/");
    if (parts.count != 2)
        die_of_usage("--normalize takes unit, signed, none, imagenet or MEAN/STD, not \"%s\"", how);
    for (int channel = 0; channel < pictures->channels; channel++) {
        // ImageNet's numbers belong to the colours; the user's are in the input's order.
        int column = pictures->is_bgr && numbers != how ? pictures->channels - 1 - channel : channel;
        double mean = channel_number(parts.items[0], column, pictures->channels, -INFINITY);
        double deviation = channel_number(parts.items[1], column, pictures->channels, 0);
        if (deviation == 0)
            die_of_usage("--normalize cannot divide by 0");
        for (int byte = 0; byte <= UINT8_MAX; byte++)
            pictures->values[channel][byte] = (byte - mean) / deviation;
    }
    return text;
}

// ---- Batches ----

static void read_decoded(const Pictures *pictures, void *data, size_t size) {
    if (fread(data, 1, size, pictures->decoded) != size)
        finish(EXIT_FAILURE); // the decoder has said why
}

static void store_picture(const Tensor *tensor, int64_t place, const uint8_t *pixels, int64_t area) {
    const Pictures *pictures = tensor->pictures;
    const int channels = pictures->channels;
    const bool is_interleaved = pictures->axes.channel > pictures->axes.width, is_float = dtype_is_float(tensor->dtype);
    for (int channel = 0; channel < channels; channel++)
        for (int64_t pixel = 0; pixel < area; pixel++) {
            uint8_t byte = pixels[pixel * channels + (pictures->is_bgr ? channels - 1 - channel : channel)];
            int64_t index = is_interleaved ? pixel * channels + channel : channel * area + pixel;
            scalar_store(tensor->dtype, tensor->data, place * channels * area + index,
                         is_float ? (Scalar){.f = pictures->values[channel][byte]} : (Scalar){.u = byte});
        }
}

static void read_picture(Tensor *tensor, int place, int64_t copies) {
    Pictures *pictures = tensor->pictures;
    int64_t size[2], *height = &tensor->shape.sizes[pictures->axes.height],
                     *width = &tensor->shape.sizes[pictures->axes.width];
    read_decoded(pictures, size, sizeof size);
    if (place && (size[0] != *height || size[1] != *width))
        die("%s differs in size from the picture before it in its batch; give one size with --shape",
            pictures->paths.items[pictures->first + place]);
    *height = size[0];
    *width = size[1];
    if (tensor_size(tensor) > pictures->capacity) {
        pictures->capacity = (size_t)max_i64((int64_t)tensor_size(tensor), 2 * (int64_t)pictures->capacity);
        tensor->data = arena_alloc_raw(command_arena, pictures->capacity);
    }
    Arena *scratch = arena_scratch();
    const size_t bytes = (size_t)(*height * *width * pictures->channels);
    uint8_t *pixels = arena_alloc_raw(scratch, bytes);
    read_decoded(pictures, pixels, bytes);
    for (int64_t i = 0; i < copies; i++)
        store_picture(tensor, place + i, pixels, *height * *width);
    arena_destroy(scratch);
}

static bool read_batch(Tensor *tensor) {
    Pictures *pictures = tensor->pictures;
    const int axis = pictures->axes.batch;
    const int count = (int)min_i64(axis < 0 ? 1 : pictures->shape.sizes[axis], pictures->paths.count - pictures->end);
    if (!count)
        return false;
    pictures->first = pictures->end;
    pictures->end += count;
    const int64_t missing = max_i64(pictures->least_batch - count, 0);
    if (missing)
        warn("the last batch is filled up to %lld with copies of its last picture", (long long)pictures->least_batch);
    if (axis >= 0)
        tensor->shape.sizes[axis] = count + missing;
    for (int i = 0; i < count; i++)
        read_picture(tensor, i, i == count - 1 ? 1 + missing : 1);
    return true;
}

Tensor open_pictures(const char *path, const Arguments *arguments, const kiln_engine *engine,
                     const kiln_tensor_info *input) {
    const char *resize = flag_value(arguments, "--resize") ? flag_value(arguments, "--resize") : "stretch";
    if (find_word(split("stretch crop letterbox", " "), resize) < 0)
        die_of_usage("--resize takes stretch, crop or letterbox, not \"%s\"", resize);
    Pictures *pictures = ALLOCATE(Pictures, 1);
    pictures->is_bgr = flag_value(arguments, "--bgr");
    pictures->paths = list_pictures(path);
    choose_shape(pictures, path, arguments, engine, input);
    const char *scaling = choose_values(pictures, flag_value(arguments, "--normalize"), input);
    const long long height = pictures->shape.sizes[pictures->axes.height],
                    width = pictures->shape.sizes[pictures->axes.width];
    const char *words = formatted("decode-pictures %s %d %lld %lld", resize, pictures->channels, height, width);
    pictures->decoded = read_from_python(split(words, " "), pictures->paths, "pictures");

    Tensor tensor = {input->name, path, input->dtype, kiln_dtype_size(input->dtype), pictures->shape, NULL, pictures};
    read_batch(&tensor);
    (void)fprintf(stderr, "%s: %d picture%s, %s, %s, %s (see --resize, --normalize and --bgr)\n",
                  printable(input->name), pictures->paths.count, pictures->paths.count == 1 ? "" : "s",
                  pictures->channels == 1 ? "grey"
                  : pictures->is_bgr      ? "BGR"
                                          : "RGB",
                  height < 0 ? "not resized" : formatted("%s to %lldx%lld", resize, height, width), scaling);
    return tensor;
}

bool next_pictures(Tensors tensors) {
    const Tensor *going = NULL, *ended = NULL;
    for (int i = 0; i < tensors.count; i++)
        if (tensors.items[i].pictures)
            *(read_batch(&tensors.items[i]) ? &going : &ended) = &tensors.items[i];
    if (going && ended)
        die("%s has more batches of pictures than %s", going->origin, ended->origin);
    return going;
}

bool has_further_batches(const Tensor *tensor) {
    return tensor->pictures && tensor->pictures->end < tensor->pictures->paths.count;
}

Words picture_paths(const Tensor *tensor) {
    const Pictures *pictures = tensor->pictures;
    return pictures ? (Words){pictures->paths.items + pictures->first, pictures->end - pictures->first} : (Words){0};
}
