"""A network, and the calls that add layers to it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

from .._errors import Error
from .._native import TensorRTObject
from . import _enums as enums
from . import _layers as layers
from ._callbacks import Severity
from ._enums import DataType, LayerType
from ._layers import ILayer, ITensor
from ._object import Fixed, Object, Property, library_log, or_false, or_none, refusal, to_native
from ._types import Dims, Weights

if TYPE_CHECKING:
    from ._builder import Builder

Layer = TypeVar("Layer", bound=ILayer)
Sizes = Iterable[int]
NO_DEBUG_TENSORS = "mark the tensor as an output instead"
PLUGIN_ADVICE = "TensorRT's plugins do not run in Kiln, which has its own; see docs/plugins.md"

# A class's name gives its type, underscores aside.
_TYPES = {f"I{kind.name.replace('_', '')}LAYER": kind for kind in LayerType}


class INetworkDefinition(Object):
    name = Property(str)
    flags, num_inputs, num_outputs, num_layers = Property(int), Property(int), Property(int), Property(int)
    has_implicit_batch_dimension = Property(bool)
    error_recorder = Fixed(None)
    _missing: ClassVar = {
        "plugin": PLUGIN_ADVICE,
        "add_assertion": "check the shapes before the run instead",
        "add_loop": "make an ONNX Loop with kilnrt.Network, and parse that",
        "add_if": "make an ONNX If with kilnrt.Network, and parse that",
        "add_rnn": "make an ONNX LSTM, GRU or RNN with kilnrt.Network, and parse that",
    }

    def __init__(self, builder: "Builder", flags: int) -> None:
        self._builder, self._logger = builder, builder.logger
        self._handle = TensorRTObject.create_network(library_log(self._logger), flags)
        self._tensors = weakref.WeakValueDictionary[int, ITensor]()
        self._weights: dict[tuple[int, int, DataType], Weights] = {}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise self._lacks(name)

    @property
    def builder(self) -> "Builder":
        return self._builder

    def get_flag(self, flag: enums.NetworkDefinitionCreationFlag) -> bool:
        return bool(self.flags & 1 << flag)

    # ---- What it holds. As in TensorRT, an index that is out of range gives None. ----

    def get_input(self, index: int) -> ITensor:
        return self._tensor(self._handle.get("input", None, index))

    def get_output(self, index: int) -> ITensor:
        return self._tensor(self._handle.get("output", None, index))

    def get_layer(self, index: int) -> ILayer:
        """Its `type` is its LayerType. For its other properties, programs assign its `__class__`."""
        handle = self._handle.get("layer", None, index)
        return handle and ILayer(self, handle)

    def __len__(self) -> int:
        return self.num_layers

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> ILayer:
        return self.get_layer(range(len(self))[index])

    def __iter__(self) -> Iterator[ILayer]:
        return map(self.get_layer, range(len(self)))

    def _tensor(self, handle: Any) -> ITensor:
        return handle and self._tensors.setdefault(handle.address(), ITensor(self, handle))

    # ---- Inputs and outputs ----

    @or_none
    def add_input(self, name: str, dtype: DataType, shape: Sizes) -> ITensor:
        return self._tensor(self._handle.add_input(name, to_native(DataType, dtype), tuple(Dims(shape))))

    @or_false
    def mark_output(self, tensor: ITensor) -> None:
        self._own(tensor).is_network_output = True

    @or_false
    def unmark_output(self, tensor: ITensor) -> None:
        self._own(tensor).is_network_output = False

    mark_output_for_shapes, unmark_output_for_shapes = mark_output, unmark_output

    def _own(self, tensor: ITensor) -> ITensor:
        if not isinstance(tensor, ITensor):
            raise TypeError(f"an ITensor is needed, not {type(tensor).__name__}")
        if tensor._network is not self:
            raise Error(f'tensor "{tensor.name}" belongs to another network')
        return tensor

    @or_false
    def mark_debug(self, tensor: ITensor) -> None:
        raise refusal("mark_debug", NO_DEBUG_TENSORS)

    @or_false
    def mark_unfused_tensors_as_debug_tensors(self) -> None:
        raise refusal("mark_unfused_tensors_as_debug_tensors", NO_DEBUG_TENSORS)

    def is_debug_tensor(self, tensor: ITensor) -> bool:
        return False

    unmark_debug = is_debug_tensor

    def unmark_unfused_tensors_as_debug_tensors(self) -> bool:
        return False

    @or_false
    def mark_weights_refittable(self, name: str) -> None:
        self._handle.set("are_weights_marked_refittable", True, name)

    @or_false
    def unmark_weights_refittable(self, name: str) -> None:
        self._handle.set("are_weights_marked_refittable", False, name)

    def are_weights_marked_refittable(self, name: str) -> bool:
        return bool(self._handle.get("are_weights_marked_refittable", name))

    @or_false
    def set_weights_name(self, weights: Any, name: str) -> None:
        """Weights are known by their address, type and count."""
        weights = weights if isinstance(weights, Weights) else Weights(weights)
        if weights._array is not None:
            self._weights.setdefault((weights._address, weights.size, weights.dtype), weights)
        self._handle.set_weights("named_weights", int(weights.dtype), weights._address, weights.size, name)

    # ---- Layers ----

    def _add(self, cls: type[Layer], inputs: Iterable[ITensor], /, **properties: Any) -> Layer:
        """As in TensorRT, a failure goes to the logger, and gives None."""
        try:
            handles = tuple(self._own(tensor)._handle for tensor in inputs)
            layer = cls(self, self._handle.add_layer(int(_TYPES[cls.__name__.upper()]), handles))
            for name, value in properties.items():
                if value is not None:
                    setattr(layer, name, value)
        except Error as error:
            self._logger.log(Severity.ERROR, str(error))
            return None  # type: ignore[return-value]
        return layer

    def add_activation(self, input: ITensor, type: enums.ActivationType) -> layers.IActivationLayer:
        return self._add(layers.IActivationLayer, [input], type=type)

    def add_cast(self, input: ITensor, to_type: DataType) -> layers.ICastLayer:
        return self._add(layers.ICastLayer, [input], to_type=to_type)

    def add_concatenation(self, inputs: Iterable[ITensor]) -> layers.IConcatenationLayer:
        return self._add(layers.IConcatenationLayer, inputs)

    def add_constant(self, shape: Sizes, weights: Any) -> layers.IConstantLayer:
        return self._add(layers.IConstantLayer, [], shape=shape, weights=weights)

    def add_convolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Sizes, kernel: Any, bias: Any = None
    ) -> layers.IConvolutionLayer:
        return self._add(
            layers.IConvolutionLayer,
            [input],
            num_output_maps=num_output_maps,
            kernel_size_nd=kernel_shape,
            kernel=kernel,
            bias=bias,
        )

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: enums.CumulativeOperation, exclusive: bool, reverse: bool
    ) -> layers.ICumulativeLayer:
        return self._add(layers.ICumulativeLayer, [input, axis], op=op, exclusive=exclusive, reverse=reverse)

    def add_deconvolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Sizes, kernel: Any, bias: Any = None
    ) -> layers.IDeconvolutionLayer:
        return self._add(
            layers.IDeconvolutionLayer,
            [input],
            num_output_maps=num_output_maps,
            kernel_size_nd=kernel_shape,
            kernel=kernel,
            bias=bias,
        )

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: DataType | None = None
    ) -> layers.IDequantizeLayer:
        return self._add(layers.IDequantizeLayer, [input, scale], to_type=output_type)

    def add_einsum(self, inputs: Iterable[ITensor], equation: str) -> layers.IEinsumLayer:
        return self._add(layers.IEinsumLayer, inputs, equation=equation)

    def add_elementwise(
        self, input1: ITensor, input2: ITensor, op: enums.ElementWiseOperation
    ) -> layers.IElementWiseLayer:
        return self._add(layers.IElementWiseLayer, [input1, input2], op=op)

    def add_fill(self, shape: Sizes, op: enums.FillOperation, output_type: DataType | None = None) -> layers.IFillLayer:
        return self._add(layers.IFillLayer, [], shape=shape, operation=op, to_type=output_type)

    def add_fully_connected(
        self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None
    ) -> layers.IFullyConnectedLayer:
        return self._add(
            layers.IFullyConnectedLayer, [input], num_output_channels=num_outputs, kernel=kernel, bias=bias
        )

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> layers.IGatherLayer:
        return self._add(layers.IGatherLayer, [input, indices], axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: enums.GatherMode) -> layers.IGatherLayer:
        return self._add(layers.IGatherLayer, [input, indices], mode=mode)

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> layers.IGridSampleLayer:
        return self._add(layers.IGridSampleLayer, [input, grid])

    def add_identity(self, input: ITensor) -> layers.IIdentityLayer:
        return self._add(layers.IIdentityLayer, [input])

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> layers.ILRNLayer:
        return self._add(layers.ILRNLayer, [input], window_size=window, alpha=alpha, beta=beta, k=k)

    def add_matrix_multiply(
        self, input0: ITensor, op0: enums.MatrixOperation, input1: ITensor, op1: enums.MatrixOperation
    ) -> layers.IMatrixMultiplyLayer:
        return self._add(layers.IMatrixMultiplyLayer, [input0, input1], op0=op0, op1=op1)

    def add_nms(
        self, boxes: ITensor, scores: ITensor, max_output_boxes_per_class: ITensor, indices_type: DataType | None = None
    ) -> layers.INMSLayer:
        return self._add(layers.INMSLayer, [boxes, scores, max_output_boxes_per_class], indices_type=indices_type)

    def add_non_zero(self, input: ITensor, indices_type: DataType | None = None) -> layers.INonZeroLayer:
        return self._add(layers.INonZeroLayer, [input], indices_type=indices_type)

    def add_normalization(
        self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int
    ) -> layers.INormalizationLayer:
        return self._add(layers.INormalizationLayer, [input, scale, bias], axes=axesMask)

    def add_one_hot(self, indices: ITensor, values: ITensor, depth: ITensor, axis: int) -> layers.IOneHotLayer:
        return self._add(layers.IOneHotLayer, [indices, values, depth], axis=axis)

    def add_padding_nd(self, input: ITensor, pre_padding: Sizes, post_padding: Sizes) -> layers.IPaddingLayer:
        return self._add(layers.IPaddingLayer, [input], pre_padding_nd=pre_padding, post_padding_nd=post_padding)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> layers.IParametricReLULayer:
        return self._add(layers.IParametricReLULayer, [input, slopes])

    def add_pooling_nd(self, input: ITensor, type: enums.PoolingType, window_size: Sizes) -> layers.IPoolingLayer:
        return self._add(layers.IPoolingLayer, [input], type=type, window_size_nd=window_size)

    def add_quantize(
        self, input: ITensor, scale: ITensor, output_type: DataType | None = None
    ) -> layers.IQuantizeLayer:
        return self._add(layers.IQuantizeLayer, [input, scale], to_type=output_type)

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> layers.IRaggedSoftMaxLayer:
        return self._add(layers.IRaggedSoftMaxLayer, [input, bounds])

    def add_reduce(self, input: ITensor, op: enums.ReduceOperation, axes: int, keep_dims: bool) -> layers.IReduceLayer:
        return self._add(layers.IReduceLayer, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_resize(self, input: ITensor) -> layers.IResizeLayer:
        return self._add(layers.IResizeLayer, [input])

    def add_reverse_sequence(self, input: ITensor, sequence_lens: ITensor) -> layers.IReverseSequenceLayer:
        return self._add(layers.IReverseSequenceLayer, [input, sequence_lens])

    def add_scale_nd(
        self,
        input: ITensor,
        mode: enums.ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int | None = None,
    ) -> layers.IScaleLayer:
        return self._add(
            layers.IScaleLayer, [input], mode=mode, shift=shift, scale=scale, power=power, channel_axis=channel_axis
        )

    def add_scatter(
        self, data: ITensor, indices: ITensor, updates: ITensor, mode: enums.ScatterMode
    ) -> layers.IScatterLayer:
        return self._add(layers.IScatterLayer, [data, indices, updates], mode=mode)

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> layers.ISelectLayer:
        return self._add(layers.ISelectLayer, [condition, then_input, else_input])

    def add_shape(self, input: ITensor) -> layers.IShapeLayer:
        return self._add(layers.IShapeLayer, [input])

    def add_shuffle(self, input: ITensor) -> layers.IShuffleLayer:
        return self._add(layers.IShuffleLayer, [input])

    def add_slice(self, input: ITensor, start: Sizes, shape: Sizes, stride: Sizes) -> layers.ISliceLayer:
        return self._add(layers.ISliceLayer, [input], start=start, shape=shape, stride=stride)

    def add_softmax(self, input: ITensor) -> layers.ISoftMaxLayer:
        return self._add(layers.ISoftMaxLayer, [input])

    def add_squeeze(self, input: ITensor, axes: ITensor) -> layers.ISqueezeLayer:
        return self._add(layers.ISqueezeLayer, [input, axes])

    def add_topk(
        self, input: ITensor, op: enums.TopKOperation, k: int, axes: int, indices_type: DataType | None = None
    ) -> layers.ITopKLayer:
        return self._add(layers.ITopKLayer, [input], op=op, k=k, axes=axes, indices_type=indices_type)

    def add_unary(self, input: ITensor, op: enums.UnaryOperation) -> layers.IUnaryLayer:
        return self._add(layers.IUnaryLayer, [input], op=op)

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> layers.IUnsqueezeLayer:
        return self._add(layers.IUnsqueezeLayer, [input, axes])

    add_scale = add_scale_nd
    # Version 8 had these for two dimensions.
    add_convolution, add_deconvolution = add_convolution_nd, add_deconvolution_nd
    add_pooling, add_padding = add_pooling_nd, add_padding_nd
