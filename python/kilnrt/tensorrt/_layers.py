"""Tensors and layers. What a layer computes is written once, for C++ too, in integrations/tensorrt."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._native import TensorRTObject
from . import _enums as enums
from ._enums import DataType
from ._object import Object, Property, _Descriptor, or_false, to_native
from ._types import Dims, DimsHW, Permutation, Weights

if TYPE_CHECKING:
    from ._network import INetworkDefinition


class _Part(Object):
    name = Property(str)

    def __init__(self, network: "INetworkDefinition", handle: TensorRTObject) -> None:
        self._network, self._handle, self._logger = network, handle, network._logger

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Part) and self._handle.address() == other._handle.address()

    def __hash__(self) -> int:
        return self._handle.address()

    def __dir__(self) -> list[str]:
        """Polygraphy prints all of these."""
        return [name for name in super().__dir__() if not name.startswith("_")]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class ITensor(_Part):
    shape = Property(Dims)
    dtype = Property(DataType)
    dynamic_range: Property[tuple[float, ...] | None] = Property(tuple)
    allowed_formats = Property(int)
    location = Property(enums.TensorLocation)
    broadcast_across_batch = Property(bool)
    is_network_input, is_network_output = Property(bool), Property(bool)
    is_shape_tensor, is_execution_tensor = Property(bool), Property(bool)

    @or_false
    def set_dynamic_range(self, min: float, max: float) -> None:
        self.dynamic_range = (min, max)

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None

    def get_dimension_name(self, index: int) -> str | None:
        name: str | None = self._handle.get("dimension_name", None, index)
        return name

    def set_dimension_name(self, index: int, name: str) -> None:
        self._handle.set("dimension_name", name, None, index)


class ILayer(_Part):
    type: Property[Any] = Property(enums.LayerType)
    metadata = Property(str)
    num_inputs, num_outputs = Property(int), Property(int)
    _precision = Property(DataType, "precision")

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, dtype: DataType) -> None:
        self._precision = dtype

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def get_input(self, index: int) -> ITensor:
        return self._network._tensor(self._handle.get("input", None, index))

    def set_input(self, index: int, tensor: ITensor) -> None:
        self._handle.set("input", tensor._handle, None, index)

    def get_output(self, index: int) -> ITensor:
        return self._network._tensor(self._handle.get("output", None, index))

    def get_output_type(self, index: int) -> DataType:
        asked = self._handle.get("output_type", None, index)
        return self.get_output(index).dtype if asked is None else DataType(asked)

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._handle.set("output_type", to_native(DataType, dtype), None, index)

    def output_type_is_set(self, index: int) -> bool:
        return self._handle.get("output_type", None, index) is not None

    def reset_output_type(self, index: int) -> None:
        self._handle.set("output_type", None, None, index)


class _Weights(_Descriptor[NDArray[Any]]):
    """The library holds weights by reference, so the network keeps them alive."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _get(self, layer: Any) -> NDArray[Any]:
        dtype, address, count = layer._handle.get(self._name) or (DataType.FLOAT, 0, 0)
        kept: Weights | None = layer._network._weights.get((address, count, DataType(dtype)))
        return Weights(DataType(dtype), address, count).numpy().copy() if kept is None else kept.numpy()

    def __set__(self, layer: ILayer, value: Any) -> None:
        weights = value if isinstance(value, Weights) else Weights(value)
        if weights._array is not None:
            layer._network._weights[weights._address, weights.size, weights.dtype] = weights
        layer._handle.set_weights(self._name, int(weights.dtype), weights._address, weights.size)


class _WindowLayer(ILayer):
    stride_nd, padding_nd = Property(Dims), Property(Dims)
    pre_padding, post_padding = Property(Dims), Property(Dims)
    padding_mode = Property(enums.PaddingMode)
    # Here and below, a property of two sizes is version 8's.
    stride, padding = Property(DimsHW, "stride_nd"), Property(DimsHW, "padding_nd")


class _KernelLayer(_WindowLayer):
    num_output_maps, num_groups = Property(int), Property(int)
    kernel_size_nd, dilation_nd = Property(Dims), Property(Dims)
    kernel, bias = _Weights(), _Weights()
    kernel_size, dilation = Property(DimsHW, "kernel_size_nd"), Property(DimsHW, "dilation_nd")


class IConvolutionLayer(_KernelLayer):
    pass


class IDeconvolutionLayer(_KernelLayer):
    pass


class IFullyConnectedLayer(ILayer):
    num_output_channels = Property(int)
    kernel, bias = _Weights(), _Weights()


class IPoolingLayer(_WindowLayer):
    type = Property(enums.PoolingType, "pooling_type")
    window_size_nd = Property(Dims)
    blend_factor = Property(float)
    average_count_excludes_padding = Property(bool)
    window_size = Property(DimsHW, "window_size_nd")


class IActivationLayer(ILayer):
    type = Property(enums.ActivationType, "activation_type")
    alpha, beta = Property(float), Property(float)


class ICastLayer(ILayer):
    to_type = Property(DataType)


class IConcatenationLayer(ILayer):
    axis = Property(int)


class IConstantLayer(ILayer):
    shape = Property(Dims)
    weights = _Weights()


class ICumulativeLayer(ILayer):
    op = Property(enums.CumulativeOperation)
    exclusive, reverse = Property(bool), Property(bool)


class IDequantizeLayer(ILayer):
    axis = Property(int)
    to_type = Property(DataType)


class IEinsumLayer(ILayer):
    equation = Property(str)


class IElementWiseLayer(ILayer):
    op = Property(enums.ElementWiseOperation)


class _FillParameter(_Descriptor[float]):
    """An integer is kept exactly."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def _get(self, layer: Any) -> float:
        exact: int | None = layer._handle.get(f"{self._name}_int64")
        return float(layer._handle.get(self._name)) if exact is None else exact

    def __set__(self, layer: ILayer, value: float) -> None:
        layer._handle.set(self._name, float(value))
        layer._handle.set(f"{self._name}_int64", int(value) if isinstance(value, int | np.integer) else None)


class IFillLayer(ILayer):
    shape = Property(Dims)
    operation = Property(enums.FillOperation)
    to_type = Property(DataType)
    alpha, beta = _FillParameter(), _FillParameter()

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self.alpha, int) and isinstance(self.beta, int)


class IGatherLayer(ILayer):
    axis, num_elementwise_dims = Property(int), Property(int)
    mode = Property(enums.GatherMode)


class IGridSampleLayer(ILayer):
    interpolation_mode = Property(enums.InterpolationMode)
    sample_mode = Property(enums.SampleMode)
    align_corners = Property(bool)


class IIdentityLayer(ILayer):
    pass


class ILRNLayer(ILayer):
    window_size = Property(int)
    alpha, beta, k = Property(float), Property(float), Property(float)


class IMatrixMultiplyLayer(ILayer):
    op0, op1 = Property(enums.MatrixOperation), Property(enums.MatrixOperation)


class INMSLayer(ILayer):
    indices_type = Property(DataType)
    bounding_box_format = Property(enums.BoundingBoxFormat)
    topk_box_limit = Property(int)


class INonZeroLayer(ILayer):
    indices_type = Property(DataType)


class INormalizationLayer(ILayer):
    epsilon = Property(float)
    axes, num_groups = Property(int), Property(int)
    compute_precision = Property(DataType)


class IOneHotLayer(ILayer):
    axis = Property(int)


class IPaddingLayer(ILayer):
    pre_padding_nd, post_padding_nd = Property(Dims), Property(Dims)
    pre_padding, post_padding = Property(DimsHW, "pre_padding_nd"), Property(DimsHW, "post_padding_nd")


class IParametricReLULayer(ILayer):
    pass


class IQuantizeLayer(ILayer):
    axis = Property(int)
    to_type = Property(DataType)


class IRaggedSoftMaxLayer(ILayer):
    pass


class IReduceLayer(ILayer):
    op = Property(enums.ReduceOperation)
    axes = Property(int)
    keep_dims = Property(bool)


class IResizeLayer(ILayer):
    shape = Property(Dims)
    scales: Property[list[float]] = Property(list)
    resize_mode = Property(enums.InterpolationMode)
    coordinate_transformation = Property(enums.ResizeCoordinateTransformation)
    selector_for_single_pixel = Property(enums.ResizeSelector)
    nearest_rounding = Property(enums.ResizeRoundMode)
    cubic_coeff = Property(float)
    exclude_outside = Property(bool)

    @property
    def align_corners(self) -> bool:
        return self.coordinate_transformation == enums.ResizeCoordinateTransformation.ALIGN_CORNERS

    @align_corners.setter
    def align_corners(self, aligns: bool) -> None:
        choices = enums.ResizeCoordinateTransformation
        self.coordinate_transformation = choices.ALIGN_CORNERS if aligns else choices.ASYMMETRIC


class IReverseSequenceLayer(ILayer):
    batch_axis, sequence_axis = Property(int), Property(int)


class IScaleLayer(ILayer):
    mode = Property(enums.ScaleMode)
    channel_axis = Property(int)
    shift, scale, power = _Weights(), _Weights(), _Weights()


class IScatterLayer(ILayer):
    mode = Property(enums.ScatterMode)
    axis = Property(int)


class ISelectLayer(ILayer):
    pass


class IShapeLayer(ILayer):
    pass


class IShuffleLayer(ILayer):
    first_transpose, second_transpose = Property(Permutation), Property(Permutation)
    reshape_dims = Property(Dims)
    zero_is_placeholder = Property(bool)


class ISliceLayer(ILayer):
    start, shape, stride, axes = Property(Dims), Property(Dims), Property(Dims), Property(Dims)
    mode = Property(enums.SampleMode)


class ISoftMaxLayer(ILayer):
    axes = Property(int)


class ISqueezeLayer(ILayer):
    pass


class ITopKLayer(ILayer):
    indices_type = Property(DataType)
    op = Property(enums.TopKOperation)
    k, axes = Property(int), Property(int)


class IUnaryLayer(ILayer):
    op = Property(enums.UnaryOperation)


class IUnsqueezeLayer(ILayer):
    pass


# Programs test a layer's attributes against these. No network has one.


class ILoop:
    pass


class IIfConditional:
    pass
