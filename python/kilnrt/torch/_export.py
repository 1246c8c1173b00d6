"""From one of Dynamo's graphs to ONNX, through PyTorch's own exporter. The weights stay inputs until a build."""

import contextlib
import copy
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from ._decompositions import DECOMPOSITIONS, is_decomposed
from ._rewrites import CALLS, TRANSLATIONS
from ._signature import Signature, Unsupported, from_memory_order, memory_order, to_memory_order

WEIGHTS_FILE = "weights"
WEIGHT_ALIGNMENT = 64


def input_name(index: int) -> str:
    return f"input{index}"


def _modes(device: str) -> tuple[object, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(device)


def _rewritten(graph: torch.fx.GraphModule, nodes: list[torch.fx.Node]) -> torch.fx.GraphModule:
    """A copy for the exporter, which returns `nodes`."""
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    body = torch.fx.Graph()
    body.graph_copy(graph.graph, copies)
    body.output([copies[node] for node in nodes])
    for node in body.nodes:
        node.target = CALLS.get(node.target, node.target)
    return torch.fx.GraphModule(graph, body)


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """The graph as the engine is to be: on row-major tensors, from which it reads its sizes."""

    def __init__(self, exported: "ExportedGraph", graph: torch.fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        signature = exported.signature
        # In a tuple, the graph is not a submodule, so what it holds is not exported as constants.
        self.parts = (exported, _rewritten(graph, [result.node for result in signature.results]))
        self.constants: list[Any] = [None if isinstance(value, Tensor) else value for value in arguments]
        for index, value in exported.floats.items():
            self.constants[index] = np.float64(value)  # the graph calls its item()
        device = signature.device.type
        self.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def forward(self, *inputs: Any) -> list[Tensor]:
        exported, graph = self.parts
        signature, values = exported.signature, list(self.constants)
        for index, value in zip(exported.inputs, inputs):
            values[index] = from_memory_order(value, exported.orders.get(index))
        for index, (tensor, axis) in signature.sizes.items():
            values[index] = values[tensor].size(axis)
        count = len(values) - len(signature.held)
        # The exporter sees only an autocast that starts inside the model.
        with torch.autocast(*self.autocast) if self.autocast[-1] else contextlib.nullcontext():
            modes = _modes(self.autocast[0])
            results = torch.func.functional_call(
                graph, dict(zip(signature.held, values[count:])), tuple(values[:count])
            )
            if _modes(self.autocast[0]) != modes:
                raise Unsupported("it leaves the grad mode or autocast changed")
        # Where the exporter translates a call as its argument, the output would otherwise take the input's name.
        return [to_memory_order(tensor, result.order).clone() for tensor, result in zip(results, signature.results)]


def _calls(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload))


def _draws_random_numbers(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    parameters = node.target._schema.arguments
    given = {p.name: p.default_value for p in parameters} | dict(zip((p.name for p in parameters), node.args))
    given |= node.kwargs
    if "dropout" in node.target.name() and given.get("p") == 0:
        return False
    return all(given.get(switch, True) not in (False, 0) for switch in ("train", "training", "dropout_p"))


def _refuse_unfaithful_calls(program: ExportedProgram) -> None:
    for node in _calls(program):
        if _draws_random_numbers(node):
            raise Unsupported(f"{node.target} draws from PyTorch's random numbers")
        if "as_strided" in node.target.name():
            raise Unsupported(f"{node.target} depends on how a tensor lies in memory")


class ExportedGraph:
    """Of the signature's floats, those at the indices `floats` are taken as constants, as most operators need them."""

    def __init__(
        self, graph: torch.fx.GraphModule, signature: Signature, arguments: Sequence[Any], floats: Collection[int]
    ) -> None:
        self.signature = signature
        self.floats = {index: arguments[index].item() for index in floats}
        self.orders = {index: memory_order(arguments[index]) for index in signature.ranges if index not in floats}
        self.inputs = sorted([*self.orders, *signature.integers])  # among the arguments
        self.outputs = [f"output{index}" for index in range(len(signature.results))]
        examples = tuple(self.row_major(arguments, i) if i in self.orders else arguments[i] for i in self.inputs)
        dynamic = tuple(
            {self.axis(i, axis): Dim.DYNAMIC for axis in signature.ranges[i]} if i in self.orders else Dim.DYNAMIC
            for i in self.inputs
        )
        wrapper = _Wrapper(self, graph, arguments)
        with (
            warnings.catch_warnings(action="ignore"),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            torch.autocast(signature.device.type, enabled=False),
        ):
            program = torch.export.export(wrapper, examples, dynamic_shapes=(dynamic,) if examples else None)
            _refuse_unfaithful_calls(program)
            if any(is_decomposed(node.target) for node in _calls(program)):  # this traces it all again
                program = program.run_decompositions(dict(DECOMPOSITIONS))
            names = [input_name(index) for index in self.inputs]
            onnx = torch.onnx.export(
                program,
                input_names=names,
                output_names=self.outputs,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
        if onnx.exported_program.graph_signature.user_inputs_to_mutate:
            raise Unsupported("it writes to one of its inputs or buffers")
        self._model = onnx.model_proto

    def changed_floats(self, arguments: Sequence[Any]) -> set[int]:
        # As text, -0.0 differs from 0.0, and a NaN equals itself.
        return {index for index, value in self.floats.items() if arguments[index].item().hex() != value.hex()}

    def axis(self, index: int, axis: int) -> int:
        """Where an argument's axis is in the engine's input."""
        order = self.orders[index]
        return order.index(axis) if order else axis

    def row_major(self, arguments: Sequence[Any], index: int) -> Tensor:
        """An argument as the engine takes it. Only one with gaps or repeats is copied."""
        return to_memory_order(arguments[index].detach(), self.orders[index]).contiguous()

    def save(self, folder: Path, arguments: Sequence[Any], fixed: Collection[int]) -> Path:
        """Writes the model, with the arguments at the indices `fixed` as constants."""
        model = copy.deepcopy(self._model)
        inputs = {value.name: value for value in model.graph.input}
        with open(folder / WEIGHTS_FILE, "wb") as file:
            for index in sorted(self.orders.keys() & fixed):
                declared = inputs.pop(input_name(index))
                weight = self.row_major(arguments, index).to("cpu", copy=True)
                constant = model.graph.initializer.add(name=declared.name, dims=weight.shape)
                constant.data_type, constant.data_location = declared.type.tensor_type.elem_type, constant.EXTERNAL
                for key, value in {"location": WEIGHTS_FILE, "offset": file.tell(), "length": weight.nbytes}.items():
                    constant.external_data.add(key=key, value=str(value))
                file.write(weight.reshape(-1).view(torch.uint8).numpy())
                file.write(bytes(-weight.nbytes % WEIGHT_ALIGNMENT))
        model.graph.ClearField("input")
        model.graph.input.extend(inputs.values())
        path = folder / "model.onnx"
        path.write_bytes(model.SerializeToString())
        return path
