// Recognises the files that are most often given by mistake in place of a model.
#include "onnx/proto.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define MAGIC(offset, text) offset, text, sizeof(text) - 1

static const char checkpoint_advice[] = "export the model with torch.onnx.export";
static const char page_advice[] = "the download probably failed, so fetch the raw file";
static const char plan_advice[] = "give Kiln the ONNX model that it was built from";

static const struct {
    size_t offset;
    const char *magic;
    size_t size;
    const char *kind, *advice;
} formats[] = {
    {MAGIC(0, "version https://git-lfs"), "a Git LFS pointer", "run \"git lfs pull\" to fetch the model itself"},
    {MAGIC(0, "PK\3\4"), "a zip archive, such as a PyTorch checkpoint", "unpack it, or export the model to ONNX"},
    {MAGIC(0, "\x80\2"), "a Python pickle, such as a PyTorch checkpoint", checkpoint_advice},
    {MAGIC(0, "\x80\3"), "a Python pickle, such as a PyTorch checkpoint", checkpoint_advice},
    {MAGIC(0, "\x80\4"), "a Python pickle, such as a PyTorch checkpoint", checkpoint_advice},
    {MAGIC(0, "\x80\5"), "a Python pickle, such as a PyTorch checkpoint", checkpoint_advice},
    {MAGIC(4, "\0\0\0\0{\""), "a safetensors file, which holds only weights", checkpoint_advice},
    {MAGIC(0, "ptrt"), "a TensorRT engine", plan_advice},
    {MAGIC(0, "ftrt"), "a TensorRT engine", plan_advice},
    {MAGIC(0, "GGUF"), "a GGUF file", "export the original model to ONNX"},
    {MAGIC(4, "TFL3"), "a TensorFlow Lite model", "convert it with tf2onnx"},
    {MAGIC(4, "ORTM"), "a model in ONNX Runtime's own format", "use the ONNX model that it was converted from"},
    {MAGIC(0, "\x89HDF"), "an HDF5 file, such as a Keras model", "convert it with tf2onnx"},
    {MAGIC(0, "\x93NUMPY"), "a NumPy array", "check the order of the arguments"},
    {MAGIC(0, "\x1f\x8b"), "a gzip archive", "unpack it first"},
};

static bool is_web_page(Bytes bytes) {
    static const char *const openings[] = {"<!doctype html", "<html", "<?xml"};
    const char *text = bytes.data;
    size_t at = 0;
    while (at < bytes.size && isspace((unsigned char)text[at]))
        at++;
    for (int i = 0; i < COUNT(openings); i++) {
        size_t size = strlen(openings[i]);
        if (bytes.size - at >= size && strncasecmp(text + at, openings[i], size) == 0)
            return true;
    }
    return false;
}

static _Noreturn void refuse(const char *kind, const char *advice) {
    fail(KILN_BAD_MODEL, "not an ONNX model but %s; %s", kind, advice);
}

void onnx_refuse_other_formats(Bytes bytes) {
    if (bytes.size == 0)
        fail(KILN_BAD_MODEL, "not an ONNX model: the file is empty");
    if (is_web_page(bytes))
        refuse("an HTML page", page_advice);
    for (int i = 0; i < COUNT(formats); i++)
        if (bytes.size >= formats[i].offset + formats[i].size &&
            memcmp((const char *)bytes.data + formats[i].offset, formats[i].magic, formats[i].size) == 0)
            refuse(formats[i].kind, formats[i].advice);
}
