// cuBLASLt by its documented meaning, in plain loops. It says that it is there only while KILN_DOUBLE_CUBLASLT is set,
// or it would win over the kernels that tests are after.
#include "double.h"

#include "base/scalar.h"

#include <stdlib.h>
#include <string.h>

enum { VERSION = 130000, ALGORITHMS = 2, WORKSPACE_BYTES = 1024, WORKSPACE_ALIGNMENT = 256, PREFERENCES = 16 };

struct cublasLtMatmulDesc {
    cudaDataType scale_type;
    int32_t a_operation, b_operation;
    uint32_t epilogue;
    const void *bias;
};

struct cublasLtMatrixLayout {
    cudaDataType type;
    int64_t rows, columns, column_stride, batch_stride;
    int32_t batch;
};

struct cublasLtMatmulPreference {
    uint64_t values[PREFERENCES];
};

typedef struct cublasLtMatrixLayout Layout;

size_t cublasLtGetVersion(void) { return getenv("KILN_DOUBLE_CUBLASLT") ? VERSION : 0; }
const char *cublasLtGetStatusName(cublasStatus_t status) { return status ? "a refusal" : "success"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    *handle = (cublasLtHandle_t)&settings;
    return CUBLAS_STATUS_SUCCESS;
}

// ---- Descriptors ----

static cublasStatus_t destroy(void *descriptor) {
    free(descriptor);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(operation); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy(preference); }

static cublasStatus_t set(void *member, size_t member_size, const void *value, size_t size) {
    if (size != member_size)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    memcpy(member, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

#define SET(member) set((void *)&(member), sizeof(member), value, size)

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation, cublasComputeType_t compute_type,
                                        cudaDataType scale_type) {
    (void)compute_type;
    *operation = allocate_zeroed(sizeof **operation);
    (*operation)->scale_type = scale_type;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t size) {
    switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return SET(operation->a_operation);
    case CUBLASLT_MATMUL_DESC_TRANSB: return SET(operation->b_operation);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return SET(operation->epilogue);
    default: return SET(operation->bias);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t column_stride) {
    *layout = allocate_zeroed(sizeof **layout);
    **layout = (Layout){type, (int64_t)rows, (int64_t)columns, column_stride, .batch = 1};
    return column_stride >= (int64_t)rows ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void *value,
                                                size_t size) {
    return attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? SET(layout->batch) : SET(layout->batch_stride);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    *preference = allocate_zeroed(sizeof **preference);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void *value,
                                                    size_t size) {
    const bool is_wide = attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
    return set(&preference->values[attribute], is_wide ? sizeof(uint64_t) : sizeof(uint32_t), value, size);
}

// ---- Multiplying ----

// The first algorithm takes only the shape that it was chosen for, and the second needs a workspace.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int room,
                                              cublasLtMatmulHeuristicResult_t *results, int *count) {
    (void)handle, (void)operation, (void)c;
    if (room < ALGORITHMS || a->type != b->type || a->type == CUDA_R_8F_E4M3)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    results[0] = (cublasLtMatmulHeuristicResult_t){{{(uint64_t)d->columns}}};
    results[1] = (cublasLtMatmulHeuristicResult_t){.workspaceSize = WORKSPACE_BYTES};
    *count = preference->values[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] >= WORKSPACE_BYTES ? ALGORITHMS : 1;
    return CUBLAS_STATUS_SUCCESS;
}

static double load(cudaDataType type, const void *data, int64_t index) {
    switch (type) {
    case CUDA_R_64F: return ((const double *)data)[index];
    case CUDA_R_32F: return ((const float *)data)[index];
    case CUDA_R_32I: return ((const int32_t *)data)[index];
    case CUDA_R_8I: return ((const int8_t *)data)[index];
    case CUDA_R_16BF: return bfloat_decode(((const uint16_t *)data)[index]);
    default: return minifloat_decode(((const uint16_t *)data)[index], FORMAT_FLOAT16);
    }
}

static void store(cudaDataType type, void *data, int64_t index, double value) {
    switch (type) {
    case CUDA_R_64F: ((double *)data)[index] = value; break;
    case CUDA_R_32F: ((float *)data)[index] = (float)value; break;
    case CUDA_R_32I: ((int32_t *)data)[index] = (int32_t)value; break;
    case CUDA_R_16BF: ((uint16_t *)data)[index] = bfloat_encode((float)value); break;
    default: ((uint16_t *)data)[index] = minifloat_encode((float)value, FORMAT_FLOAT16);
    }
}

typedef struct {
    Layout layout;
    void *data;
    bool is_transposed;
} Matrix;

typedef struct {
    struct cublasLtMatmulDesc operation;
    double alpha, beta;
    Matrix a, b, c, d;
} Gemm;

static int64_t rows_of(const Matrix *matrix) {
    return matrix->is_transposed ? matrix->layout.columns : matrix->layout.rows;
}
static int64_t columns_of(const Matrix *matrix) {
    return matrix->is_transposed ? matrix->layout.rows : matrix->layout.columns;
}

static int64_t place(const Matrix *matrix, int64_t batch, int64_t row, int64_t column) {
    const int64_t stride = matrix->layout.column_stride;
    return batch * matrix->layout.batch_stride +
           (matrix->is_transposed ? row * stride + column : column * stride + row);
}

static double element(const Matrix *matrix, int64_t batch, int64_t row, int64_t column) {
    return load(matrix->layout.type, matrix->data, place(matrix, batch, row, column));
}

static double result_at(const Gemm *product, int64_t batch, int64_t row, int64_t column) {
    double sum = 0;
    for (int64_t i = 0; i < columns_of(&product->a); i++)
        sum += element(&product->a, batch, row, i) * element(&product->b, batch, i, column);
    sum *= product->alpha;
    if (product->beta != 0)
        sum += product->beta * element(&product->c, batch, row, column);
    const uint32_t epilogue = product->operation.epilogue;
    if (epilogue & CUBLASLT_EPILOGUE_BIAS)
        sum += load(product->d.layout.type, product->operation.bias, row);
    if (epilogue & CUBLASLT_EPILOGUE_GELU)
        return map_gelu_tanh_f64(sum);
    return sum;
}

static void multiply(const void *argument) {
    const Gemm *product = argument;
    const Matrix *d = &product->d;
    for (int64_t batch = 0; batch < d->layout.batch; batch++)
        for (int64_t column = 0; column < columns_of(d); column++)
            for (int64_t row = 0; row < rows_of(d); row++)
                store(d->layout.type, d->data, place(d, batch, row, column), result_at(product, batch, row, column));
}

static CUresult queue(const Gemm *product, CUstream stream) {
    BEGIN_CALL(NEEDS_CONTEXT);
    REQUIRE(rows_of(&product->a) == rows_of(&product->d) && columns_of(&product->b) == columns_of(&product->d));
    REQUIRE(columns_of(&product->a) == rows_of(&product->b));
    return stream_add_function(stream, multiply, product, sizeof *product);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha, const void *a,
                              cublasLtMatrixLayout_t a_layout, const void *b, cublasLtMatrixLayout_t b_layout,
                              const void *beta, const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_size, CUstream stream) {
    (void)handle;
    const bool needs_workspace = algorithm && algorithm->data[0] == 0;
    if (needs_workspace ? workspace_size < WORKSPACE_BYTES || (uintptr_t)workspace % WORKSPACE_ALIGNMENT ||
                              cuMemsetD8Async((uintptr_t)workspace, 0, WORKSPACE_BYTES, stream)
                        : algorithm && algorithm->data[0] != (uint64_t)d_layout->columns)
        return CUBLAS_STATUS_NOT_SUPPORTED;
    const Gemm product = {*operation,
                          load(operation->scale_type, alpha, 0),
                          load(operation->scale_type, beta, 0),
                          {*a_layout, (void *)a, operation->a_operation == CUBLAS_OP_T},
                          {*b_layout, (void *)b, operation->b_operation == CUBLAS_OP_T},
                          {*c_layout, (void *)c},
                          {*d_layout, d}};
    return queue(&product, stream) ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}
