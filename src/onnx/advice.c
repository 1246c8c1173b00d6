#include "onnx/advice.h"

// The first row that fits counts. NULL fits every domain, or every operator.
static const struct {
    const char *domain, *op_types, *advice;
} rows[] = {
    {"", "RegexFullMatch StringConcat StringNormalizer StringSplit", TEXT_ADVICE},
    {"", "ImageDecoder", "decode images before the model"},
    {"", "ATen", "PyTorch left this operator to itself; export the model with torch.onnx.export(dynamo=True)"},
    {"", "MemcpyFromHost MemcpyToHost",
     "ONNX Runtime saved this model for its own GPU provider; use the model that it was made from"},
    {"", NULL, NULL},
    {"ai.onnx.ml", "ZipMap", "Kiln has no maps; convert the model with zipmap=False"},
    {"ai.onnx.ml", NULL,
     "Kiln does not run classical machine learning; use ONNX Runtime, or convert the model to tensor operators with "
     "Hummingbird"},
    {"ai.onnx.contrib", NULL, "this is onnxruntime-extensions' own processing; do it before or after the model"},
    {"ai.onnx.preview.training", NULL, "Kiln only runs inference; export the model in evaluation mode"},
    {"com.microsoft", "MoE QMoE MoEPacked MoEGroupRouter",
     "Kiln does not run mixtures of experts; use ONNX Runtime for this model"},
    {"com.microsoft", "BeamSearch GreedySearch Sampling WhisperBeamSearch",
     "this holds a whole generation loop; export the encoder and the decoder without it"},
    {"com.microsoft", "PagedAttention SparsePagedAttention",
     "build the model with GroupQueryAttention, which is the default of onnxruntime-genai"},
    {"com.microsoft", "EPContext", "this holds another runtime's compiled engine; use the model that it was made from"},
    {"com.microsoft", "MurmurHash3 Tokenizer", TEXT_ADVICE},
    {"com.microsoft", NULL,
     "Kiln lacks this one of ONNX Runtime's own operators; use the model from before its optimiser, or supply a "
     "plugin"},
    {"com.microsoft.nchwc", NULL,
     "ONNX Runtime arranged these weights for the processor that saved the model; save it with ORT_ENABLE_EXTENDED "
     "instead"},
    {"com.ms.internal.nhwc", NULL,
     "ONNX Runtime arranged this for one of its providers; save the model with ORT_ENABLE_BASIC instead"},
    {"trt", "TRT_FP4DynamicQuantize TRT_FP4QDQ TRT_MXFP8DequantizeLinear TRT_MXFP8DynamicQuantize",
     "Kiln has no NVFP4 or MXFP8; quantise the model to FP8, INT8 or INT4"},
    {NULL, NULL, "a plugin can supply it"},
};

static bool has_word(const char *words, const char *word) {
    for (const char *at = words; *at; at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        if (length == strlen(word) && !memcmp(at, word, length))
            return true;
        at += length;
    }
    return false;
}

const char *onnx_advice(const OnnxNode *node) {
    int i = 0;
    while ((rows[i].domain && strcmp(rows[i].domain, node->domain) != 0) ||
           (rows[i].op_types && !has_word(rows[i].op_types, node->op_type)))
        i++;
    return rows[i].advice;
}
