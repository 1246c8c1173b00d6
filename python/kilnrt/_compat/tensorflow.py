"""TensorFlow models, converted by tf2onnx in a process of their own, since TensorFlow claims every GPU that it sees."""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import Error, ErrorCode, unknown_name

OPSET = 17
GRAPH_DEF_START = b"\x0a"  # the tag of its first node; an ONNX model starts with its IR version


def is_tensorflow(path: str) -> bool:
    if os.path.isfile(os.path.join(path, "saved_model.pb")):
        return True
    if not path.endswith(".pb") or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(1) == GRAPH_DEF_START


def convert(path: str, inputs: Sequence[str], outputs: Sequence[str], channels_first: Sequence[str]) -> bytes:
    """The ONNX form of a frozen graph or a SavedModel."""
    if not all(map(importlib.util.find_spec, ["tensorflow", "tf2onnx"])):
        message = f"{path} is a TensorFlow model, which needs an extra; in Kiln's source folder, run: "
        raise Error(message + "pip install '.[tensorflow]'", ErrorCode.UNSUPPORTED)
    flags = {"--inputs": inputs, "--outputs": outputs, "--channels-first": channels_first}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "model.onnx")
        names = [f"{flag}={name}" for flag in flags for name in flags[flag]]
        done = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-m", __name__, *names, "--", path, result],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode != 0:
            reason = done.stdout.strip() or "".join(done.stderr.splitlines()[-1:])
            raise Error(f"{path} could not be converted from TensorFlow: {reason}", ErrorCode.BAD_MODEL)
        return result.read_bytes()


def _tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def _read_frozen(path: str, inputs: list[str], outputs: list[str]) -> tuple[Any, dict[str, str], dict[str, str]]:
    """The graph, and its inputs and outputs: TensorFlow's name for each, and the engine's."""
    import tensorflow as tf

    graph = tf.compat.v1.GraphDef()
    graph.ParseFromString(Path(path).read_bytes())
    nodes = {node.name: node for node in graph.node}
    used = {name.lstrip("^").split(":")[0] for node in graph.node for name in node.input}
    inputs = inputs or [name for name, node in nodes.items() if node.op == "Placeholder" and name in used]
    outputs = outputs or [
        name for name, node in nodes.items() if name not in used and node.op not in ("Const", "NoOp", "Placeholder")
    ]
    for name in inputs + outputs:
        if name.split(":")[0] not in nodes:
            raise unknown_name("node", name, nodes)
    return graph, {_tensor_name(name): name for name in inputs}, {_tensor_name(name): name for name in outputs}


def _read_saved_model(path: str, outputs: list[str]) -> tuple[Any, dict[str, str], dict[str, str]]:
    from tf2onnx import tf_loader

    graph, sources, results, names = tf_loader.from_saved_model(path, None, None, return_tensors_to_rename=True)
    named = {names.get(result, result): result for result in results}
    for name in outputs:
        if name not in named:
            raise unknown_name("output", name, named)
    return (
        graph,
        {source: names.get(source, source) for source in sources},
        {named[name]: name for name in outputs or named},
    )


def _convert_here(options: argparse.Namespace) -> None:
    import tf2onnx

    if os.path.isdir(options.path):
        graph, inputs, outputs = _read_saved_model(options.path, options.outputs)
    else:
        graph, inputs, outputs = _read_frozen(options.path, options.inputs, options.outputs)
    by_name = {name: tensor for tensor, name in inputs.items()}
    for name in options.channels_first:
        if name not in by_name:
            raise unknown_name("input", name, by_name)
    tf2onnx.convert.from_graph_def(
        graph,
        input_names=list(inputs),
        output_names=list(outputs),
        opset=OPSET,
        inputs_as_nchw=[by_name[name] for name in options.channels_first],
        tensors_to_rename=inputs | outputs,
        output_path=options.result,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path")
    parser.add_argument("result")
    for flag in ("--inputs", "--outputs", "--channels-first"):
        parser.add_argument(flag, action="append", default=[])
    try:
        _convert_here(parser.parse_args())
    except Error as error:
        print(error)
        sys.exit(1)
