"""What goes into one of Dynamo's graphs and what comes out: the weights, the sizes, and which outputs share memory."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

Order = tuple[int, ...] | None  # axes from the outermost in memory to the innermost; None for row-major
Output = Callable[[Sequence[Any], Sequence[Tensor]], Any]  # from the graph's arguments and the engine's results

CACHED_SIZES = 1024
SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}


class Unsupported(Exception):
    """Says why an engine would not do what the graph does."""


class Result(NamedTuple):
    """A tensor that the engine computes."""

    node: Node
    order: Order
    dtype: torch.dtype
    ndim: int
    device: torch.device


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _hint(size: Any) -> Any:
    """Its value while Dynamo traced, or None. Comparing the symbol itself would add a guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def _expression(size: Any) -> Any:
    """An int, or SymPy's expression."""
    if type(size) not in SYMBOLIC_TYPES:
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def _dense_order(tensor: Tensor) -> list[int] | None:
    """None if the tensor has gaps or repeats in memory, or sizes that depend on data."""
    sizes, strides = [_hint(size) for size in tensor.shape], [_hint(stride) for stride in tensor.stride()]
    if None in sizes + strides:
        return None
    # An axis of one element has no place of its own, so it stays where it is.
    longer = iter(sorted((axis for axis, size in enumerate(sizes) if size != 1), key=lambda axis: -strides[axis]))
    order = [axis if size == 1 else next(longer) for axis, size in enumerate(sizes)]
    elements = 1
    for axis in reversed(order):
        if sizes[axis] != 1 and strides[axis] != elements:
            return None
        elements *= sizes[axis]
    return order


def memory_order(tensor: Tensor) -> Order:
    order = _dense_order(tensor)
    return tuple(order) if order and order != sorted(order) else None


def to_memory_order(tensor: Tensor, order: Order) -> Tensor:
    return tensor.permute(order) if order else tensor


def from_memory_order(tensor: Tensor, order: Order) -> Tensor:
    return tensor.permute([order.index(axis) for axis in range(len(order))]) if order else tensor


def _owner(node: Node) -> Node:
    """The node that brings in the memory of which this one is a view."""
    storage, owner = _value(node).untyped_storage(), node

    def shares(source: Node) -> bool:
        return any(
            isinstance(leaf, Tensor) and leaf.untyped_storage() is storage for leaf in tree_leaves(_value(source))
        )

    while source := next(filter(shares, node.all_input_nodes), None):
        node = source
        owner = source if isinstance(_value(source), Tensor) else owner
    return owner


def _require_plain(value: object) -> None:
    if isinstance(value, torch.SymInt | int):
        return
    if type(value) not in (Tensor, torch.nn.Parameter):
        raise Unsupported(f"it takes a {type(value).__name__}")
    assert isinstance(value, Tensor)
    if value.is_conj() or value.is_neg() or value.is_nested:
        raise Unsupported("it takes a conjugated, negated or nested tensor")


def _is_weight(node: Node, example: object) -> bool:
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})  # a module's buffers are
    return (isinstance(example, torch.nn.Parameter) or is_static) and all(
        isinstance(_expression(size), int) for size in _value(node).shape
    )


def _is_python_float(node: Node) -> bool:
    """Dynamo hands over a float that may change as a tensor."""
    value = _value(node)
    is_scalar = isinstance(value, Tensor) and value.is_cpu and value.ndim == 0 and value.dtype == torch.float64
    return is_scalar and all(user.target == "item" for user in node.users)


def _device(tensors: list[Tensor]) -> torch.device:
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"it has a tensor on {tensor.device} of the layout {tensor.layout}")
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise Unsupported("it uses several GPUs")
    return gpus.pop() if gpus else torch.device("cpu")


class Signature:
    """The arguments are the graph's, followed by the tensors that it holds itself."""

    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any]) -> None:
        for example in examples:
            _require_plain(example)
        self._placeholders = list(graph.graph.find_nodes(op="placeholder"))
        self.held = {**dict(graph.named_parameters()), **dict(graph.named_buffers())}
        values = [*map(_value, self._placeholders), *self.held.values()]
        outputs = graph.graph.output_node().args[0]
        tensors = [value for value in map(_value, outputs) if isinstance(value, Tensor)]
        if any(tensor.requires_grad for tensor in tensors):
            raise Unsupported("its results need gradients; for inference, call it under torch.no_grad()")
        self.device = _device([value for value in values if isinstance(value, Tensor)] + tensors)

        self.weights = [i for i, pair in enumerate(zip(self._placeholders, examples)) if _is_weight(*pair)]
        self.weights += range(len(examples), len(values))
        self.floats = [i for i, node in enumerate(self._placeholders) if _is_python_float(node)]
        # For each tensor, the least and the greatest size of each dynamic axis; -1 for no limit.
        self.ranges = {i: self._ranges(value) for i, value in enumerate(values) if isinstance(value, Tensor)}
        # The integers that are a tensor's size, with that tensor and axis, and the others that the graph uses.
        axes = {_expression(values[i].shape[axis]): (i, axis) for i in self.ranges for axis in self.ranges[i]}
        integers = {i: _expression(values[i]) for i, node in enumerate(self._placeholders) if i not in self.ranges}
        self.sizes = {i: axes[symbol] for i, symbol in integers.items() if symbol in axes}
        self.integers = [
            i
            for i, symbol in integers.items()
            if i not in self.sizes and not isinstance(symbol, int) and self._placeholders[i].users
        ]
        self._sources: dict[Any, tuple[int, int | None]] = {**axes, **{s: (i, None) for i, s in integers.items()}}

        self.results: list[Result] = []
        owners = {node: _owner(node) for node in outputs if isinstance(_value(node), Tensor)}
        sharers = collections.Counter(owners.values())
        self._outputs = [
            self._tensor_output(node, owners[node], sharers[owners[node]] > 1) if node in owners else self._other(node)
            for node in outputs
        ]

    def assemble(self, arguments: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
        """The graph's outputs."""
        return [output(arguments, results) for output in self._outputs]

    @staticmethod
    def _ranges(tensor: Tensor) -> dict[int, tuple[int, int]]:
        ranges = {}
        for axis, size in enumerate(tensor.shape):
            if not isinstance(_expression(size), int):
                bounds = size.node.shape_env.bound_sympy(size.node.expr)
                is_limited = bounds.upper.is_Integer and bounds.upper < 2**31
                ranges[axis] = int(max(bounds.lower, 0)), int(bounds.upper) if is_limited else -1
        return ranges

    def _evaluator(self, sizes: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """Makes a function from the graph's arguments to the values of symbolic `sizes`."""
        kinds = [SYMBOLIC_TYPES.get(type(size), int) for size in sizes]
        expressions = [sympy.sympify(_expression(size)) for size in sizes]
        symbols = list({symbol for expression in expressions for symbol in expression.free_symbols})
        if not all(symbol in self._sources for symbol in symbols):
            raise Unsupported("it returns a number, or a view with a size, that depends on data")
        sources = [self._sources[symbol] for symbol in symbols]

        @functools.lru_cache(CACHED_SIZES)
        def evaluate(*values: int) -> list[Any]:
            known = dict(zip(symbols, map(sympy.Integer, values)))
            return [kind(expression.xreplace(known)) for kind, expression in zip(kinds, expressions)]

        return lambda arguments: evaluate(
            *(arguments[i] if axis is None else arguments[i].size(axis) for i, axis in sources)
        )

    def _other(self, node: object) -> Output:
        value = _value(node)
        if type(value) in SYMBOLIC_TYPES:
            evaluate = self._evaluator([value])
            return lambda arguments, _: evaluate(arguments)[0]
        if not isinstance(value, int | float) and node is not None:
            raise Unsupported(f"it returns a {type(value).__name__}")
        return lambda *_: value

    def _computed(self, node: Node) -> Output:
        nodes, value = [result.node for result in self.results], _value(node)
        if node not in nodes:
            nodes.append(node)
            self.results.append(Result(node, memory_order(value), value.dtype, value.ndim, value.device))
        index = nodes.index(node)
        return lambda _, results: results[index]

    def _tensor_output(self, node: Node, owner: Node, is_shared: bool) -> Output:
        """An output that shares memory with an input or another output must do so again: either may be written."""
        base: Output
        if owner.op == "placeholder":
            index = self._placeholders.index(owner)
            base = lambda arguments, _: arguments[index]  # noqa: E731
        elif owner.op == "get_attr":
            raise Unsupported("it returns a view of a tensor that it holds")
        elif is_shared:
            base = self._computed(owner)
        else:
            return self._computed(node)
        view, whole = _value(node), _value(owner)
        if view is whole:
            return base
        if view.dtype != whole.dtype or (owner.op != "placeholder" and _dense_order(whole) is None):
            raise Unsupported("it returns a view of another type than its base, or of a base with gaps")
        rank = view.ndim
        evaluate = self._evaluator([*view.shape, *view.stride(), view.storage_offset() - whole.storage_offset()])

        def make_view(arguments: Sequence[Any], results: Sequence[Tensor]) -> Tensor:
            tensor, sizes = base(arguments, results), evaluate(arguments)
            return tensor.as_strided(sizes[:rank], sizes[rank:-1], tensor.storage_offset() + sizes[-1])

        return make_view
