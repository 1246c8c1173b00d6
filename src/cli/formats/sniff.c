#include "cli/formats/sniff.h"

#include <ctype.h>
#include <strings.h>

bool has_extension(const char *path, const char *extensions) {
    const char *dot = strrchr(path, '.');
    Words words = split(extensions, " ");
    for (int i = 0; dot && i < words.count; i++)
        if (strcasecmp(dot + 1, words.items[i]) == 0)
            return true;
    return false;
}

// ---- Binary formats ----

#define MAGIC(text) text, sizeof(text) - 1

// In a mark, _ stands for any byte. Each fixes at least three, so elements all but never match one by chance.
static const struct {
    const char *magic;
    size_t size;
    const char *extensions, *kind;
} formats[] = {
    {MAGIC("\x89PNG"), "png", "a PNG image"},
    {MAGIC("\xff\xd8\xff\xe0"), "jpg jpeg", "a JPEG image"},
    {MAGIC("\xff\xd8\xff\xe1"), "", "a JPEG image"},
    {MAGIC("\xff\xd8\xff\xdb"), "", "a JPEG image"},
    {MAGIC("GIF8"), "gif", "a GIF image"},
    {MAGIC("BM____\0\0\0\0__\0\0_\0\0\0"), "bmp", "a BMP image"},
    {MAGIC("II*\0"), "tif tiff", "a TIFF image"},
    {MAGIC("MM\0*"), "", "a TIFF image"},
    {MAGIC("P5\n"), "pgm pbm pnm pfm", "a Netpbm image"},
    {MAGIC("P6\n"), "ppm", "a Netpbm image"},
    {MAGIC("RIFF"), "wav webp avi", "a WAV, WebP or AVI file"},
    {MAGIC("____ftyp"), "mp4 m4a mov heic avif", "an MPEG-4 file"},
    {MAGIC("fLaC"), "flac", "compressed sound"},
    {MAGIC("OggS"), "ogg mp3", "compressed sound"},
    {MAGIC("%PDF"), "pdf", "a PDF document"},
    {MAGIC("PK\x03\x04"), "zip xlsx", "a zip archive"},
    {MAGIC("\x1f\x8b\x08"), "gz", "compressed with gzip"},
    {MAGIC("\x28\xb5\x2f\xfd"), "zst xz bz2", "a compressed file"},
    {MAGIC("\x80\x04\x95"), "pkl pickle pt pth", "a Python pickle or a PyTorch file"},
    {MAGIC("\x80\x05\x95"), "", "a Python pickle or a PyTorch file"},
    {MAGIC("\x80\x02\x8a\x0a"), "", "a Python pickle or a PyTorch file"},
    {MAGIC("\x89HDF"), "h5 hdf5", "an HDF5 file"},
    {MAGIC("MATLAB"), "mat", "a MATLAB file"},
    {MAGIC("PAR1"), "parquet", "a Parquet file"},
    {MAGIC("____\0\0\0\0{\""), "safetensors", "a safetensors file"},
    {MAGIC("\x93NUMPY"), "", "a NumPy array"},
    {MAGIC("\x89KILN"), "onnx", "a model or an engine"},
};

static bool has_magic(Bytes file, const char *magic, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (i == file.size || (magic[i] != '_' && magic[i] != ((const char *)file.data)[i]))
            return false;
    return true;
}

// ---- Text ----

// What a file's characters are like, in one encoding.
typedef struct {
    bool is_text;     // it has no control characters but white space
    bool has_mark;    // a byte-order mark
    bool has_numbers; // digits, and nothing else but signs and separators
    size_t count, ascii, separators;
    uint32_t first, last;
} Characters;

static Characters read_characters(Bytes file, size_t width, bool big_endian) {
    enum { BYTE_ORDER_MARK = 0xfeff, ASCII_END = 0x80 };
    Characters seen = {.has_mark = width == 1 && has_magic(file, MAGIC("\xef\xbb\xbf"))};
    size_t digits = 0, numeric = 0;
    for (size_t at = 0; at + width <= file.size; at += width) {
        uint32_t code = 0;
        for (size_t i = 0; i < width; i++)
            code = code << 8 | ((const uint8_t *)file.data)[at + (big_endian ? i : width - 1 - i)];
        seen.has_mark |= at == 0 && code == BYTE_ORDER_MARK;
        seen.first = at ? seen.first : code;
        seen.last = code;
        seen.count++;
        if (code >= ASCII_END)
            continue;
        if (iscntrl((int)code) && !isspace((int)code))
            return (Characters){0};
        seen.ascii++;
        seen.separators += strchr(",; \t\r\n", (int)code) != NULL;
        digits += isdigit((int)code) != 0;
        numeric += strchr("0123456789.+-eE[](),; \t\r\n", (int)code) != NULL;
    }
    seen.is_text = seen.count && file.size % width == 0;
    seen.has_numbers = digits && numeric == seen.count;
    return seen;
}

static bool is_one_value(Bytes file, size_t element_size) {
    return memcmp(file.data, (const char *)file.data + element_size, file.size - element_size) == 0;
}

// A few raw elements, or many that are equal, can be all printable, and bytes may be meant as characters. So unless its
// name says so, a file is text only if it also has the form of text.
static bool is_text(Bytes file, const char *path, size_t element_size) {
    enum { SHORTEST_LIST = 4, SHORTEST_PROSE = 16, LONGEST_NUMBER = 24 };
    bool named_text = has_extension(path, "csv tsv txt text tab json jsonl ndjson yaml yml xml html md pbtxt log");
    bool named_raw = has_extension(path, "bin raw dat");
    for (size_t width = 2; width <= 4; width *= 2)
        for (int big_endian = 0; big_endian <= 1; big_endian++) {
            Characters wide = read_characters(file, width, big_endian);
            bool is_list = wide.has_numbers && wide.separators && !(named_raw && width == element_size);
            if (wide.is_text && 2 * wide.ascii >= wide.count && (wide.has_mark || named_text || is_list))
                return true;
        }
    // Some programs end a text with zeros or with control-Z.
    while (named_text && file.size && strchr("\x1a", ((const char *)file.data)[file.size - 1]))
        file.size--;
    Characters seen = read_characters(file, 1, false);
    if (!seen.is_text || (named_raw && element_size == 1))
        return false;
    if (named_text || seen.has_mark || (seen.last == '\n' && seen.separators < seen.count))
        return true;
    if (seen.has_numbers &&
        (seen.separators ? !named_raw || seen.count >= SHORTEST_LIST : !named_raw && seen.count <= LONGEST_NUMBER))
        return true;
    bool is_json = (seen.first == '[' && seen.last == ']') || (seen.first == '{' && seen.last == '}');
    bool is_prose = element_size > 1 && seen.count >= SHORTEST_PROSE && !is_one_value(file, element_size);
    return seen.ascii == seen.count && (is_json || is_prose);
}

const char *sniff_format(Bytes file, const char *path, size_t element_size) {
    for (int i = 0; i < COUNT(formats); i++)
        if (has_magic(file, formats[i].magic, formats[i].size) || has_extension(path, formats[i].extensions))
            return formats[i].kind;
    return is_text(file, path, element_size) ? "text" : NULL;
}
