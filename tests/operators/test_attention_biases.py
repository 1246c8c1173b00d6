"""Biases that are made from smaller tensors, which a GPU computes in its attention kernels."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

HEADS, DEPTH = 2, 32
KERNELS = [
    ("attention.simt", "fp32"),
    ("attention.flash_mma", "fp16"),
    ("attention.flash_wgmma", "fp16"),
    ("attention.flash_split", "fp32"),
]


def relative_positions(height, width, batch=2):
    """SAM's: each query has a term for each row of keys, and one for each column."""
    length = height * width
    nodes = [
        node("MatMul", "q for_rows", "by_row"),
        node("MatMul", "q for_columns", "by_column"),
        node("Unsqueeze", "by_row last", "rows"),
        node("Unsqueeze", "by_column before_last", "columns"),
        node("Add", "rows columns", "grid"),
        node("Reshape", "grid flat", "bias"),
    ]
    constants = {
        "for_rows": noise(DEPTH, height) / 4,
        "for_columns": noise(DEPTH, width, seed=1) / 4,
        "last": np.array([4]),
        "before_last": np.array([3]),
        "flat": np.array([0, 0, 0, length]),
    }
    return nodes, constants, batch, length


def shifted_windows(length):
    """Swin's: a table for each head, and a mask for each window of an image."""
    nodes = [
        node("Add", "table shift", "sum"),
        node("Expand", "sum images", "all"),
        node("Reshape", "all flat", "bias"),
    ]
    constants = {
        "table": noise(HEADS, length, length),
        "shift": np.float32(np.where(noise(3, 1, length, length) > 1, -100, 0)),
        "images": np.array([2, 1, 1, 1, 1]),
        "flat": np.array([6, HEADS, length, length]),
    }
    return nodes, constants, 6, length


def table_and_padding(length):
    """BEiT's, with padding."""
    nodes = [node("Add", "table padding", "bias")]
    return nodes, {"table": noise(HEADS, length, length)}, "batch", length


def by_distance(steps, constants, length):
    """Steps from "far", how far apart a query and a key are."""
    nodes = [
        node("Shape", "q", "shape"),
        node("Gather", "shape two", "length"),
        node("Range", "none length one", "key"),
        node("Unsqueeze", "key axis", "query"),
        node("Sub", "key query", "distance"),
        node("Abs", "distance", "far"),
        *steps,
    ]
    constants |= {name: np.int64(value) for value, name in enumerate(["none", "one", "two"])}
    return nodes, constants | {"axis": np.array([1])}, 2, length


def slopes():
    """ALiBi, in both directions."""
    steps = [node("Cast", "far", "steps", to=1), node("Mul", "steps slopes", "bias")]
    return by_distance(steps, {"slopes": np.float32([[[-0.25]], [[-0.01]]])}, "length")


def buckets(length):
    """T5's, as the model computes it."""
    steps = [
        node("Less", "distance none", "is_before"),
        node("Cast", "far", "steps", to=1),
        node("Sqrt", "steps", "root"),
        node("Cast", "root", "after", to=7),
        node("Neg", "after", "before"),
        node("Where", "is_before before after", "bucket"),
        node("Gather", "table bucket", "heads_last"),
        node("Transpose", "heads_last", "bias", perm=[2, 0, 1]),
    ]
    return by_distance(steps, {"table": noise(40, HEADS)}, length)


BIASES = {
    "even windows": relative_positions(14, 14),
    "odd windows": relative_positions(7, 9, "batch"),
    "whole tiles": relative_positions(8, 32, 1),
    "shifted windows": shifted_windows(49),
    "table and padding": table_and_padding(197),
    "slopes": slopes(),
    "buckets": buckets("length"),
    "fixed buckets": buckets(259),
}


def check(name, device, precision):
    steps, constants, batch, length = BIASES[name]
    nodes = [
        *steps,
        node("Transpose", "k", "keys_last", perm=[0, 1, 3, 2]),
    ]
    for layer, (queries, result) in enumerate([("q", "first"), ("first", "y")]):
        nodes += [
            node("MatMul", [queries, "keys_last"], f"product{layer}"),
            node("Mul", f"product{layer} scale", f"scores{layer}"),
            node("Add", f"scores{layer} bias", f"biased{layer}"),
            node("Softmax", f"biased{layer}", f"weights{layer}"),
            node("MatMul", f"weights{layer} v", result),
        ]
    shapes = dict.fromkeys("qkv", (batch, HEADS, length, DEPTH)) | {"padding": (batch, 1, 1, length)}
    model = make_model(nodes, shapes, constants=constants | {"scale": np.float32(DEPTH**-0.5)})
    engine = kilnrt.build(model, device=device, precision=precision)
    for sizes in [{"batch": 1, "length": 5}, {"batch": 3, "length": 141}][not isinstance(length, str) :]:
        feeds = {
            name: noise(*(sizes.get(size, size) for size in shape), seed=seed)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        feeds["padding"][..., 1::4] = np.finfo(np.float32).min
        assert_outputs_match(
            engine.run(feeds, check=True), reference(model, feeds), 1e-5 if precision == "fp32" else 3e-3
        )
    if device == "cpu":
        return
    _, layer = (layer for layer in engine.describe()["layers"] if layer["kind"] == "attention")
    for tensor in layer["inputs"][3:]:
        assert tensor["shape"][-4:] != [batch, HEADS, length, length] and tensor["shape"].count("length") < 2
        assert "buckets" not in name or tensor["shape"].count(length) < 2


@pytest.mark.parametrize("name", BIASES)
def test_on_the_cpu(name):
    check(name, "cpu", "fp32")


def test_best_guess(cuda):
    check("odd windows", cuda, "fp16")


@pytest.mark.slow
@pytest.mark.parametrize(("tactic", "precision"), KERNELS)
@pytest.mark.parametrize("name", BIASES)
def test_no_bias_is_stored(cuda, name, tactic, precision, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0")
    check(name, cuda, precision)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", BIASES)
def test_every_candidate(cuda, name, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", "attention.flash_wgmma")
    check(name, cuda, "fp16")
