// Names the files that people give by mistake.
#include "api/api.h"

#include "engine/engine_file.h"

#include <strings.h>

#define MAGIC(text) text, sizeof(text) - 1

static const char EXPORT_FROM_TORCH[] = "so export the model to ONNX with torch.onnx.export";
static const char REBUILD[] = "which only TensorRT can read; rebuild it from its ONNX model with `kiln build`";
static const char DOWNLOAD[] = "as when a download went wrong; fetch the raw file";
static const char FROM_TEXT[] =
    "but Kiln reads binary ONNX; if it is a model, convert it with onnx.save(onnx.load(path), \"model.onnx\")";

// None of these can start an ONNX model, whose first field is its version.
static const struct {
    size_t offset;
    const char *magic;
    size_t size;
    const char *kind, *remedy;
} formats[] = {
    {0, MAGIC("version https://git-lfs"), "a Git LFS pointer", "not the file itself; fetch that with `git lfs pull`"},
    {0, MAGIC("<!doctype html"), "an HTML page", DOWNLOAD},
    {0, MAGIC("<html"), "an HTML page", DOWNLOAD},
    {0, MAGIC("ftrt"), "a TensorRT engine", REBUILD},
    {0, MAGIC("ptrt"), "a TensorRT engine", REBUILD},
    {0, MAGIC("PK\x03\x04"), "a zip archive, such as a PyTorch checkpoint", EXPORT_FROM_TORCH},
    {0, MAGIC("\x80\x02"), "a Python pickle, such as a PyTorch checkpoint", EXPORT_FROM_TORCH},
    {0, MAGIC("\x80\x03"), "a Python pickle, such as a PyTorch checkpoint", EXPORT_FROM_TORCH},
    {0, MAGIC("\x80\x04"), "a Python pickle, such as a PyTorch checkpoint", EXPORT_FROM_TORCH},
    {0, MAGIC("\x80\x05"), "a Python pickle, such as a PyTorch checkpoint", EXPORT_FROM_TORCH},
    {0, MAGIC("\x89HDF"), "an HDF5 file, such as a Keras model", "which tf2onnx converts to ONNX"},
    {0, MAGIC("\x1f\x8b"), "compressed with gzip", "so unpack it first"},
    {0, MAGIC("\x28\xb5\x2f\xfd"), "compressed with zstd", "so unpack it first"},
    {0,
     MAGIC("\xfd"
           "7zXZ"),
     "compressed with xz", "so unpack it first"},
    {0, MAGIC("BZh91AY&SY"), "compressed with bzip2", "so unpack it first"},
    {0, MAGIC("<?xml"), "an XML file, such as an OpenVINO model", "not an ONNX model"},
    {0, MAGIC("\xff\xfe"), "text in UTF-16", FROM_TEXT},
    {0, MAGIC("\x93NUMPY"), "a NumPy array", "not a model"},
    {0, MAGIC("GGUF"), "a GGUF file", "not an ONNX model"},
    {4, MAGIC("ORTM"), "in ONNX Runtime's own format (.ort)", "so give the ONNX model that it was converted from"},
    {4, MAGIC("ET12"), "an ExecuTorch program", EXPORT_FROM_TORCH},
    {4, MAGIC("TFL3"), "a TensorFlow Lite model", "which tf2onnx converts to ONNX"},
    {6, MAGIC("\0\0{\""), "a safetensors file, which holds weights alone", EXPORT_FROM_TORCH},
};

// The tags and lengths of a model's first few fields are control characters.
static bool is_text(const char *data, size_t size) {
    enum { ASCII_BYTES = 8, EXAMINED_BYTES = 4096 };
    for (size_t i = 0; i < size && i < EXAMINED_BYTES; i++) {
        unsigned char byte = (unsigned char)data[i];
        if (byte < ' ' ? !byte || !strchr("\t\r\n", byte) : byte > '~' && i < ASCII_BYTES)
            return false;
    }
    return size >= ASCII_BYTES;
}

void refuse_foreign_file(Bytes bytes, const char *name) {
    if (!bytes.size)
        fail(KILN_BAD_MODEL, "%s is empty", name);
    const char *data = bytes.data;
    static const char bom[] = "\xef\xbb\xbf";
    size_t blank = bytes.size >= strlen(bom) && !memcmp(data, bom, strlen(bom)) ? strlen(bom) : 0;
    while (blank < bytes.size && data[blank] && strchr(" \t\r\n", data[blank]))
        blank++;
    for (int i = 0; i < COUNT(formats); i++) {
        bool is_markup = *formats[i].magic == '<';
        size_t at = is_markup ? blank : formats[i].remedy == REBUILD ? engine_file_prefix(bytes) : formats[i].offset;
        if (bytes.size < at + formats[i].size)
            continue;
        if (is_markup ? !strncasecmp(data + at, formats[i].magic, formats[i].size)
                      : !memcmp(data + at, formats[i].magic, formats[i].size))
            fail(KILN_BAD_MODEL, "%s is %s, %s", name, formats[i].kind, formats[i].remedy);
    }
    if (is_text(data + blank, bytes.size - blank))
        fail(KILN_BAD_MODEL, "%s is %s, %s", name,
             data[blank] == '{' ? "JSON" : "text, such as ONNX's textproto or onnxtxt form", FROM_TEXT);
}
