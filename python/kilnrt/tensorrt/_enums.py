"""TensorRT's enumerations, with the numbers of version 10."""

import enum
import functools

from .._arrays import numpy_dtype


@functools.total_ordering
class _Enum(enum.Enum):
    """A member converts to its number, but does not equal it: clients tell the enumerations apart."""

    _value_: int

    def __index__(self) -> int:
        return self._value_

    def __lt__(self, other: "_Enum") -> bool:
        return self._value_ < int(other)

    def __rlshift__(self, number: int) -> int:
        return number << self._value_


# ---- Tensors ----


class DataType(_Enum):
    FLOAT, HALF, INT8, INT32, BOOL, UINT8, FP8, BF16, INT64, INT4, FP4, E8M0 = range(12)

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self._numpy_name).itemsize

    @property
    def _numpy_name(self) -> str:
        return _NUMPY_NAMES.get(self.name, self.name.lower())


_NUMPY_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}


class TensorFormat(_Enum):
    LINEAR, CHW2, HWC8, CHW4, CHW16, CHW32, DHWC8, CDHW32, HWC, DLA_LINEAR, DLA_HWC4, HWC16, DHWC = range(13)


class TensorIOMode(_Enum):
    NONE, INPUT, OUTPUT = range(3)


class WeightsRole(_Enum):
    KERNEL, BIAS, SHIFT, SCALE, CONSTANT, ANY = range(6)


class TensorLocation(_Enum):
    DEVICE, HOST = range(2)


# ---- Layers ----


class LayerType(_Enum):
    CONVOLUTION, CAST, ACTIVATION, POOLING, LRN, SCALE, SOFTMAX, DECONVOLUTION, CONCATENATION, ELEMENTWISE = range(10)
    PLUGIN, UNARY, PADDING, SHUFFLE, REDUCE, TOPK, GATHER, MATRIX_MULTIPLY, RAGGED_SOFTMAX, CONSTANT = range(10, 20)
    IDENTITY, PLUGIN_V2, SLICE, SHAPE, PARAMETRIC_RELU, RESIZE, TRIP_LIMIT, RECURRENCE, ITERATOR = range(20, 29)
    LOOP_OUTPUT, SELECT, FILL, QUANTIZE, DEQUANTIZE, CONDITION, CONDITIONAL_INPUT, CONDITIONAL_OUTPUT = range(29, 37)
    SCATTER, EINSUM, ASSERTION, ONE_HOT, NON_ZERO, GRID_SAMPLE, NMS, REVERSE_SEQUENCE, NORMALIZATION = range(37, 46)
    PLUGIN_V3, SQUEEZE, UNSQUEEZE, CUMULATIVE, DYNAMIC_QUANTIZE = range(46, 51)
    FULLY_CONNECTED = 100  # of version 8
    ONNX_NODE = 101  # a parsed node that is like no layer


class ActivationType(_Enum):
    RELU, SIGMOID, TANH, LEAKY_RELU, ELU, SELU, SOFTSIGN, SOFTPLUS, CLIP, HARD_SIGMOID, SCALED_TANH = range(11)
    THRESHOLDED_RELU, GELU_ERF, GELU_TANH = range(11, 14)


class BoundingBoxFormat(_Enum):
    CORNER_PAIRS, CENTER_SIZES = range(2)


class CumulativeOperation(_Enum):
    SUM = 0


class ElementWiseOperation(_Enum):
    SUM, PROD, MAX, MIN, SUB, DIV, POW, FLOOR_DIV, AND, OR, XOR, EQUAL, GREATER, LESS = range(14)


class FillOperation(_Enum):
    LINSPACE, RANDOM_UNIFORM, RANDOM_NORMAL = range(3)


class GatherMode(_Enum):
    DEFAULT, ELEMENT, ND = range(3)


class InterpolationMode(_Enum):
    NEAREST, LINEAR, CUBIC = range(3)


class MatrixOperation(_Enum):
    NONE, TRANSPOSE, VECTOR = range(3)


class PaddingMode(_Enum):
    EXPLICIT_ROUND_DOWN, EXPLICIT_ROUND_UP, SAME_UPPER, SAME_LOWER, CAFFE_ROUND_DOWN, CAFFE_ROUND_UP = range(6)


class PoolingType(_Enum):
    MAX, AVERAGE, MAX_AVERAGE_BLEND = range(3)


class ReduceOperation(_Enum):
    SUM, PROD, MAX, MIN, AVG = range(5)


class ResizeCoordinateTransformation(_Enum):
    ALIGN_CORNERS, ASYMMETRIC, HALF_PIXEL = range(3)


class ResizeRoundMode(_Enum):
    HALF_UP, HALF_DOWN, FLOOR, CEIL = range(4)


class ResizeSelector(_Enum):
    FORMULA, UPPER = range(2)


class SampleMode(_Enum):
    STRICT_BOUNDS, WRAP, CLAMP, FILL, REFLECT = range(5)
    DEFAULT = STRICT_BOUNDS


class ScaleMode(_Enum):
    UNIFORM, CHANNEL, ELEMENTWISE = range(3)


class ScatterMode(_Enum):
    ELEMENT, ND = range(2)


class TopKOperation(_Enum):
    MAX, MIN = range(2)


class UnaryOperation(_Enum):
    EXP, LOG, SQRT, RECIP, ABS, NEG, SIN, COS, TAN, SINH, COSH, ASIN, ACOS, ATAN, ASINH, ACOSH, ATANH = range(17)
    CEIL, FLOOR, ERF, NOT, SIGN, ROUND, ISINF, ISNAN = range(17, 25)


ResizeMode, SliceMode = InterpolationMode, SampleMode  # their names in version 8

# ---- Building ----


class NetworkDefinitionCreationFlag(_Enum):
    EXPLICIT_BATCH, STRONGLY_TYPED, PREFER_JIT_PYTHON_PLUGINS, PREFER_AOT_PYTHON_PLUGINS = range(4)


class OnnxParserFlag(_Enum):
    NATIVE_INSTANCENORM, ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA = range(2)


class ErrorCode(_Enum):
    """Of the parser."""

    SUCCESS, INTERNAL_ERROR, MEM_ALLOC_FAILED, MODEL_DESERIALIZE_FAILED, INVALID_VALUE, INVALID_GRAPH = range(6)
    INVALID_NODE, UNSUPPORTED_GRAPH, UNSUPPORTED_NODE, UNSUPPORTED_NODE_ATTR, UNSUPPORTED_NODE_INPUT = range(6, 11)
    UNSUPPORTED_NODE_DATATYPE, UNSUPPORTED_NODE_DYNAMIC, UNSUPPORTED_NODE_SHAPE, REFIT_FAILED = range(11, 15)


class BuilderFlag(_Enum):
    FP16, INT8, DEBUG, GPU_FALLBACK, REFIT, DISABLE_TIMING_CACHE, TF32, SPARSE_WEIGHTS, SAFETY_SCOPE = range(9)
    OBEY_PRECISION_CONSTRAINTS, PREFER_PRECISION_CONSTRAINTS, DIRECT_IO, REJECT_EMPTY_ALGORITHMS = range(9, 13)
    VERSION_COMPATIBLE, EXCLUDE_LEAN_RUNTIME, FP8, ERROR_ON_TIMING_CACHE_MISS, BF16 = range(13, 18)
    DISABLE_COMPILATION_CACHE, STRIP_PLAN, REFIT_IDENTICAL, WEIGHT_STREAMING, INT4, REFIT_INDIVIDUAL = range(18, 24)
    STRICT_NANS, MONITOR_MEMORY, FP4, EDITABLE_TIMING_CACHE, DISTRIBUTIVE_INDEPENDENCE = range(24, 29)
    WEIGHTLESS = STRIP_PLAN
    STRICT_TYPES, ENABLE_TACTIC_HEURISTIC = range(29, 31)  # of version 8


class CalibrationAlgoType(_Enum):
    LEGACY_CALIBRATION, ENTROPY_CALIBRATION, ENTROPY_CALIBRATION_2, MINMAX_CALIBRATION = range(4)


class DeviceType(_Enum):
    GPU, DLA = range(2)


class EngineCapability(_Enum):
    STANDARD, SAFETY, DLA_STANDALONE = range(3)
    DEFAULT = STANDARD


class HardwareCompatibilityLevel(_Enum):
    NONE, AMPERE_PLUS, SAME_COMPUTE_CAPABILITY = range(3)


class MemoryPoolType(_Enum):
    WORKSPACE, DLA_MANAGED_SRAM, DLA_LOCAL_DRAM, DLA_GLOBAL_DRAM, TACTIC_DRAM, TACTIC_SHARED_MEMORY = range(6)


class PreviewFeature(_Enum):
    PROFILE_SHARING_0806, ALIASED_PLUGIN_IO_10_03, RUNTIME_ACTIVATION_RESIZE_10_10 = range(3)
    FASTER_DYNAMIC_SHAPES_0805, DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805 = range(3, 5)  # of version 8


class ProfilingVerbosity(_Enum):
    LAYER_NAMES_ONLY, NONE, DETAILED = range(3)
    DEFAULT, VERBOSE = LAYER_NAMES_ONLY, DETAILED


class QuantizationFlag(_Enum):
    CALIBRATE_BEFORE_FUSION = 0


class RuntimePlatform(_Enum):
    SAME_AS_BUILD, WINDOWS_AMD64 = range(2)


class TacticSource(_Enum):
    CUBLAS, CUBLAS_LT, CUDNN, EDGE_MASK_CONVOLUTIONS, JIT_CONVOLUTIONS = range(5)


class TilingOptimizationLevel(_Enum):
    NONE, FAST, MODERATE, FULL = range(4)


# ---- Running ----


class ExecutionContextAllocationStrategy(_Enum):
    STATIC, ON_PROFILE_CHANGE, USER_MANAGED = range(3)


class LayerInformationFormat(_Enum):
    ONELINE, JSON = range(2)


class SeekPosition(_Enum):
    SET, CUR, END = range(3)


class SerializationFlag(_Enum):
    EXCLUDE_WEIGHTS, EXCLUDE_LEAN_RUNTIME = range(2)


class TempfileControlFlag(_Enum):
    ALLOW_IN_MEMORY_FILES, ALLOW_TEMPORARY_FILES = range(2)
