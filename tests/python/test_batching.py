"""Requests share a batch only where the graph proves that their rows cannot affect each other."""

import asyncio
import importlib
import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import DIGITS, make_model, node, noise, value_info
from onnx import helper

import kilnrt

f32, i64 = np.float32, np.int64
SHAPE = ["n", 4, 6]


@pytest.fixture
def server_part(monkeypatch):
    """Imports a module of kilnrt.ray that works without Ray."""
    package = types.ModuleType("kilnrt.without_ray")
    package.__path__ = [str(Path(kilnrt.__file__).parent / "ray")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return lambda name: importlib.import_module(f"{package.__name__}.{name}")


def ask_together(server_part, engine, requests):
    """The answer or the error of each request, and the sizes of the batches."""
    sizes = []

    async def ask():
        batcher = server_part("_batching").Batcher(engine, 64, None, sizes.append)
        return await asyncio.gather(*map(batcher.run, requests), return_exceptions=True)

    return asyncio.run(ask()), sizes


def obstacle(engine):
    batching = engine.describe()["batching"]
    assert batching["independent_rows"] == (batching["obstacle"] is None)
    return batching["obstacle"]


def body(nodes, inputs, outputs):
    outputs = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    return helper.make_graph(nodes, "body", [value_info(name, like) for name, like in inputs.items()], outputs)


def loop(*step):
    """Three trips, each of which makes "next" of "state"."""
    inputs = {"trip": (i64, []), "on": (bool, []), "state": SHAPE}
    return node("Loop", ["three", "", "x"], body=body([*step], inputs, "on next"))


def branch(condition, *then):
    otherwise = body([node("Neg", "x", "other")], {}, "other")
    return node("If", condition, then_branch=body([*then], {}, "then"), else_branch=otherwise)


def lstm(source, **attributes):
    return [node("LSTM", f"{source} W R", "states", hidden_size=3, **attributes), node("Squeeze", "states a1", "h")]


def attention(source, **attributes):
    return node("Attention", [source] * 3, **attributes)


CONSTANTS = {
    **{f"a{axis}": i64([axis]) for axis in range(4)},
    "zero": i64(0),
    "one": i64(1),
    "three": i64(3),
    "four": i64(4),
    "back": i64([-1]),
    "far": i64([-99]),
    "flat": i64([-1, 6]),
    "rows": i64([-1, 4, 6]),
    "heads": i64([-1, 2, 6]),
    "steps": i64([4, -1, 6]),
    "w": noise(6, 6),
    "filters": noise(4, 4, 3),
    "positions": noise(64, 4, 6),
    "limit": f32(100),
    "end": i64([99]),
    "W": noise(1, 12, 6),
    "R": noise(1, 12, 3),
    "pads": i64([1, 0, 0, -1, 0, 0]),
    "edges": i64([0, 1, 2, 0, 1, 0]),
}
ROWS = [node("Shape", "x", "size", end=1), node("Squeeze", "size", "n"), node("Range", "zero n one", "row")]
SWAP = {"perm": [1, 0, 2]}


def flat_gather(stride, count):
    """x.reshape(-1, 6)[row * stride + arange(count)]"""
    index = [node("Mul", f"row {stride}", "first"), node("Unsqueeze", "first a1", "column")]
    index += [node("Range", f"zero {count} one", "steps_"), node("Add", "column steps_", "index")]
    return [*ROWS, *index, node("Reshape", "x flat", "f"), node("Gather", "f index")]


INDEPENDENT = {
    "norm": [node("Softmax", "x", "s", axis=1), node("LpNormalization", "s")],
    "product": [node("Reshape", "x flat", "f"), node("MatMul", "f w", "p"), node("Reshape", "p rows")],
    "steps first": [
        *[node("Transpose", "x", "t", **SWAP), node("Reshape", "t flat", "f"), node("MatMul", "f w", "p")],
        *[node("Reshape", "p steps", "r"), node("Transpose", "r", **SWAP)],
    ],
    "merged heads": [
        *[node("Reshape", "x heads", "q"), node("Transpose", "q", "k", perm=[0, 2, 1]), node("MatMul", "q k", "s")],
        *[node("Softmax", "s", "p"), node("MatMul", "p q", "o"), node("Reshape", "o rows")],
    ],
    "attention": [attention("x", q_num_heads=2, kv_num_heads=2, is_causal=1)],
    "windows": [node("Conv", "x filters", "c", pads=[1, 1]), node("MaxPool", "c", kernel_shape=[2])],
    "recurrence": [node("Transpose", "x", "t", **SWAP), *lstm("t"), node("Transpose", "h", **SWAP)],
    "scan": [node("CumSum", "x one", reverse=1)],
    "sort": [node("TopK", "x a2", "y places", axis=1)],
    "gather": [node("ArgMax", "x", "best", axis=2), node("GatherElements", "x best", axis=2)],
    "scatter": [
        node("ArgMax", "x", "i", axis=1),
        node("Cast", "i", "u", to=1),
        node("ScatterElements", "x i u", axis=1),
    ],
    "flat gather": flat_gather("four", "three"),
    "pad and join": [node("Pad", "x edges", "p", mode="reflect"), node("Concat", "p p", axis=1)],
    "loop": [loop(node("MatMul", "state w", "p"), node("Tanh", "p", "next"))],
    "branch on a size": [
        *[node("Shape", "x", "size", start=2), node("Greater", "size a3", "wide")],
        branch("wide", node("Abs", "x", "then")),
    ],
}

DEPENDENT = {
    "dynamic quantisation": [node("DynamicQuantizeLinear", "x", "q s z"), node("DequantizeLinear", "q s z")],
    "division by the maximum": [node("ReduceMax", "x", "peak"), node("Div", "x peak")],
    "only for large values": [
        *[node("ReduceMax", "x", "peak"), node("Greater", "peak limit", "raw"), node("Div", "x limit", "scaled")],
        node("Where", "raw scaled x"),
    ],
    "NaN for most values": [node("Log", "x", "l"), node("ReduceMean", "l", "mean"), node("Sub", "l mean")],
    "reverse recurrence": [*lstm("x", direction="reverse"), node("Identity", "h")],
    "reverse scan": [node("CumSum", "x zero", reverse=1)],
    "table of positions": [ROWS[0], node("Slice", "positions a0 size", "p"), node("Add", "x p")],
    "position": [*ROWS, node("Cast", "row", to=1)],
    "size": [*ROWS[:2], node("Cast", "n", "count", to=1), node("Div", "x count")],
    "random": [node("RandomUniformLike", "x", "r", seed=1.0), node("Add", "x r")],
    "softmax": [node("Softmax", "x", axis=0)],
    "flip": [node("Slice", "x back far a0 back")],
    "shift": [node("Pad", "x pads")],
    "roll": [node("Slice", "x a0 a1", "p"), node("Slice", "x a1 end", "q"), node("Concat", "q p", axis=0)],
    "first row": [node("Gather", "x zero", "first"), node("Sub", "x first")],
    "sort": [ROWS[0], node("TopK", "x size", "y places", axis=0)],
    "gather": [node("ArgMin", "x", "i", axis=2), node("Min", "i zero", "j"), node("GatherElements", "x j", axis=0)],
    "scatter": [
        *[node("ArgMax", "x", "i", axis=1), node("Min", "i zero", "j"), node("Cast", "i", "u", to=1)],
        node("ScatterElements", "x j u", axis=0, reduction="add"),
    ],
    "flat gather with another stride": flat_gather("three", "three"),
    "reshape that interleaves": [node("Reshape", "x steps", "r"), node("Transpose", "r", **SWAP)],
    "gram matrix": [node("Flatten", "x", "f"), node("Gemm", "f f", "g", transB=1), node("MatMul", "g f")],
    "convolution": [
        node("Transpose", "x", "t", perm=[2, 1, 0]),
        *[node("Conv", "t filters", "c", pads=[1, 1]), node("Transpose", "c", perm=[2, 1, 0])],
    ],
    "pool": [
        node("Transpose", "x", "t", perm=[2, 1, 0]),
        *[node("MaxPool", "t", "c", kernel_shape=[3], pads=[1, 1]), node("Transpose", "c", perm=[2, 1, 0])],
    ],
    "attention": [
        *[node("Transpose", "x", "t", **SWAP), node("Attention", "t t t", "o", q_num_heads=2, kv_num_heads=2)],
        node("Transpose", "o", **SWAP),
    ],
    "size from the data": [
        *[node("NonZero", "x", "found"), node("Size", "found", "count"), node("Cast", "count", "c", to=1)],
        node("Add", "x c"),
    ],
    "loop": [loop(node("Softmax", "state", "next", axis=0))],
    "branch on the data": [
        *[node("ReduceMax", "x", "peak", keepdims=0), node("Greater", "peak limit", "raw")],
        branch("raw", node("Abs", "x", "then")),
    ],
    "branch on the size": [ROWS[0], node("Greater", "size a1", "many"), branch("many", node("Abs", "x", "then"))],
}


def build(nodes, device, shape=SHAPE, **options):
    model = make_model(nodes, {"x": shape}, "y", CONSTANTS, opset=23)
    return kilnrt.build(model, device, threads=1, **options)


def assert_as_alone(server_part, engine, expected_sizes):
    requests = [{"x": noise(rows, 4, 6, seed=rows) * scale} for rows, scale in [(1, 1), (3, 200), (2, 3)]]
    answers, sizes = ask_together(server_part, engine, requests)
    assert sizes == expected_sizes
    for request, answer in zip(requests, answers):
        np.testing.assert_allclose(answer["y"], engine.run(request)["y"], 1e-4, 1e-4)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_batched(server_part, device, name):
    engine = build(INDEPENDENT[name], device)
    assert obstacle(engine) is None
    assert_as_alone(server_part, engine, [3])
    assert obstacle(build(INDEPENDENT[name], "cpu", disable=["passes"])) is None


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_may_affect_each_other_run_alone(server_part, name):
    engine = build(DEPENDENT[name], "cpu")
    assert obstacle(engine)
    assert obstacle(build(DEPENDENT[name], "cpu", disable=["passes"]))
    if name not in ("size", "branch on the size"):  # which are constants where the size is fixed
        assert obstacle(build(DEPENDENT[name], "cpu", [4, 4, 6]))
    if name != "random":
        assert_as_alone(server_part, engine, [1, 1, 1])


def test_the_obstacle_names_its_node():
    assert "(ReduceMax) works across the rows" in obstacle(build(DEPENDENT["only for large values"], "cpu"))
    assert "uses the size of the batch" in obstacle(build(DEPENDENT["size"], "cpu"))


def test_integer_inputs(server_part):
    nodes = [node("Cast", "x", "f", to=1), node("ReduceMax", "f", "peak"), node("Div", "f peak")]
    engine = kilnrt.build(make_model(nodes, {"x": (np.uint8, ["n", 2])}), "cpu")
    answers, _ = ask_together(server_part, engine, [{"x": np.uint8([[1, 2]])}, {"x": np.uint8([[9, 255]])}])
    np.testing.assert_array_equal(answers[0]["y"], [[0.5, 1]])


def test_a_real_model_and_a_fixed_batch(device):
    for shapes in (None, {"image": (8, 8, 8)}):
        assert obstacle(kilnrt.build(DIGITS / "digits.onnx", device, "fp16", shapes=shapes)) is None


def test_sizes_without_names_are_one_batch():
    model = make_model([node("Add", "a b", "s"), node("Softmax", "s")], {"a": [None, None], "b": [None, None]})
    assert obstacle(kilnrt.build(model, "cpu")) is None
    assert obstacle(kilnrt.build(make_model([node("MatMul", "x x")], {"x": ["n", "n"]}), "cpu"))


def random_steps(random):
    """Moves the batch about in a tensor of rank 3, works along some axes, and brings the batch back to the front."""
    nodes, shapes = [], [i64([-1, 4, 6])]
    for step in range(random.integers(1, 6)):
        x, y, axis = f"t{step}" if step else "x", f"t{step + 1}", int(random.integers(3))
        shapes.append(random.permutation([-1, *random.choice([1, 2, 3, 4], 2)]))
        nodes.append(
            [
                node("Transpose", x, y, perm=random.permutation(3).tolist()),
                node("Reshape", f"{x} shape{step + 1}", y),
                node("Softmax", x, y, axis=axis),
                node("CumSum", f"{x} a{axis}", y),
                node("Slice", f"{x} back far a{axis} back", y),
            ][random.choice(5, p=[0.3, 0.4, 0.1, 0.1, 0.1])]
        )
    constants = CONSTANTS | {f"shape{i}": shape for i, shape in enumerate(shapes)}
    return make_model([*nodes, node("Reshape", f"{y} shape0")], {"x": SHAPE}, constants=constants)


def test_what_is_proven_of_random_graphs_is_true():
    random, x, proven = np.random.default_rng(0), noise(6, 4, 6), 0
    for _ in range(400):
        engine = kilnrt.build(random_steps(random), "cpu", threads=1)
        if obstacle(engine) is None:
            proven += 1
            alone = np.concatenate([engine.run({"x": row[None]})["y"] for row in x])
            np.testing.assert_allclose(engine.run({"x": x})["y"], alone, 1e-4, 1e-5)
    assert 80 < proven < 320


def test_bad_data_fails_only_its_own_request(server_part, device):
    model = make_model([node("Gather", "table i")], {"i": (i64, ["n"])}, constants={"table": f32([5, 6, 7])})
    requests = [{"i": i64(indices)} for indices in ([0], [1, 99], [2, 1], [])]
    answers, sizes = ask_together(server_part, kilnrt.build(model, device), requests)
    assert sizes == [3, 1] and answers.pop(1).code == kilnrt.ErrorCode.BAD_DATA
    assert [answer["y"].tolist() for answer in answers] == [[5], [7, 6], []]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_answers_are_strict_json_that_can_be_sent_back(server_part, monkeypatch, dtype):
    protocol = server_part("_protocol")
    monkeypatch.setattr(protocol, "PIECE", 2)
    values = np.array([[1.5, np.nan, 2], [np.inf, -np.inf, 3], [4, 5, 6]], protocol.numpy_dtype(dtype))
    text, _ = protocol.write_response("m", protocol.Request("mine", {}, {"x": False}), {"x": values})
    message = json.loads(text, parse_constant=pytest.fail)
    assert message["outputs"][0]["data"] == [1.5, "NaN", 2, "Infinity", "-Infinity", 3, 4, 5, 6]
    engine = kilnrt.build(make_model([node("Neg", "x")], {"x": values}), "cpu")
    request = protocol.read_request(json.dumps({"inputs": message["outputs"]}).encode(), None, engine)
    assert request.inputs["x"].tobytes() == values.tobytes()
