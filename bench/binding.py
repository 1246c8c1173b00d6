"""What the Python binding costs for each tensor: `python bench/binding.py [DEVICE]`.

An engine of N pairs of one-element inputs and outputs is run, less the same run made with the library's own call.
"""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

import kilnrt

PAIRS = 16


class Plain:
    """An array that has only DLPack's Python methods, as those of CuPy and JAX do."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=200, repeat=25)) / 200 * 1e6


def measure(engine: kilnrt.Engine, label: str, make: Callable[[], Any]) -> None:
    inputs, outputs = ({info.name: make() for info in side} for side in (engine.inputs, engine.outputs))
    context = kilnrt.Context(engine)
    context.bind(inputs, outputs)
    context.run()
    floor = microseconds(context._native.run)
    given, bound = microseconds(lambda: context.run(inputs, outputs)), microseconds(context.run)
    print(f"{label:14}{(given - floor) / (2 * PAIRS):8.2f}{(bound - floor) / (2 * PAIRS):8.2f}")


def main(device: str = "cpu") -> None:
    inputs, outputs = (
        [helper.make_tensor_value_info(f"{side}{i}", TensorProto.FLOAT, [1]) for i in range(PAIRS)] for side in "xy"
    )
    nodes = [helper.make_node("Neg", [x.name], [y.name]) for x, y in zip(inputs, outputs)]
    engine = kilnrt.build(helper.make_model(helper.make_graph(nodes, "pairs", inputs, outputs)), device)
    print(f"{'us per tensor':14}{'given':>8}{'bound':>8}")
    measure(engine, "PyTorch", lambda: torch.zeros(1, device=device))
    if device == "cpu":
        measure(engine, "NumPy", lambda: np.zeros(1, np.float32))
        measure(engine, "other DLPack", lambda: Plain(np.zeros(1, np.float32)))
    else:
        import cupy

        measure(engine, "CuPy", lambda: cupy.zeros(1, np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
