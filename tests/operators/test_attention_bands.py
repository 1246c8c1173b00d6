"""Causality and windows are found in masks as exporters spell them, for any length and beside padding."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

HEADS, DEPTH, WINDOW, LONGEST = 2, 16, 37, 300
LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    **{name: np.int64(value) for name, value in [("none", 0), ("one", 1), ("two", 2), ("width", WINDOW)]},
    **{name: np.float32(value) for name, value in [("zero", 0), ("quarter", 0.25), ("lowest", LOWEST)]},
    "axis_1": np.array([1]),
    "axes_1_2": np.array([1, 2]),
    "origin": np.array([0, 0]),
    "triangle": np.tri(LONGEST, dtype=bool),
}
POSITIONS = [
    node("Shape", "q", "shape"),
    node("Gather", "shape two", "length"),
    node("Range", "none length one", "key"),
    node("Unsqueeze", "key axis_1", "query"),
    node("LessOrEqual", "key query", "causal"),
    node("Sub", "query width", "too_early"),
    node("Greater", "key too_early", "recent"),
    node("Cast", "tokens", "present", to=9),
    node("Unsqueeze", "present axes_1_2", "unpadded"),
]
ADDED = [node("Where", "visible zero lowest", "mask"), node("Add", "scores mask", "masked")]
SELECTED = [node("Where", "visible scores lowest", "masked")]
PADDED_WINDOW = [node("And", "causal recent", "band"), node("And", "band unpadded", "visible")]

# The steps from "scores" to "masked".
MASKS = {
    "padded": [node("And", "causal unpadded", "visible"), *ADDED],
    "padded and selected": [node("And", "causal unpadded", "visible"), *SELECTED],
    "padded for every query": [
        node("GreaterOrEqual", "query none", "every"),
        node("Gather", "unpadded key", "of_keys", axis=3),
        node("And", "every of_keys", "visible"),
        *ADDED,
    ],
    "window": [node("And", "causal recent", "visible"), *ADDED],
    "padded window": [*PADDED_WINDOW, *ADDED],
    "both ways": [
        node("Sub", "key query", "distance"),
        node("Abs", "distance", "far"),
        node("Less", "far width", "visible"),
        *SELECTED,
    ],
    "cut from a buffer": [
        node("Shape", "scores", "ends", start=2),
        node("Slice", "triangle origin ends", "visible"),
        *SELECTED,
    ],
    "arithmetic": [
        node("Cast", "causal", "seen", to=1),
        node("Where", "causal zero lowest", "filled"),
        node("Cast", "unpadded", "real", to=1),
        node("Add", "filled real", "sum"),
        node("Equal", "sum zero", "padding"),
        node("Where", "padding lowest filled", "mask"),
        node("Add", "scores mask", "masked"),
    ],
}


def attention(mask, length, **constants):
    nodes = [
        *POSITIONS,
        node("Transpose", "k", "keys_last", perm=[0, 1, 3, 2]),
        node("MatMul", "q keys_last", "product"),
        node("Mul", "product quarter", "scores"),
        *mask,
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights v"),
    ]
    inputs = dict.fromkeys("qkv", (3, HEADS, length, DEPTH)) | {"tokens": (3, length)}
    return make_model(nodes, inputs, constants=CONSTANTS | constants)


def feeds_of(length):
    """One sequence is whole, one is padded in front and one behind."""
    feeds = {name: noise(3, HEADS, length, DEPTH, seed=seed) for seed, name in enumerate("qkv")}
    places = np.arange(length)
    return feeds | {"tokens": np.float32([places >= 0, places >= length // 2, places < length // 3])}


KERNELS = [
    ("attention.simt", "fp32"),
    ("attention.flash_mma", "fp16"),
    ("attention.flash_wgmma", "fp16"),
    ("attention.flash_split", "fp32"),
]


@pytest.fixture(
    params=[("attention.flash", "fp32"), *(pytest.param(kernel, marks=pytest.mark.slow) for kernel in KERNELS)],
    ids=lambda kernel: kernel[0],
)
def check(request, monkeypatch):
    """Holds a model against the reference, and returns the shapes of what its attention reads besides q, k and v."""
    tactic, precision = request.param
    device = request.getfixturevalue("cuda") if request.param in KERNELS else "cpu"
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0")

    def run(model, runs):
        engine = kilnrt.build(model, device=device, precision=precision)
        for feeds in runs:
            assert_outputs_match(engine.run(feeds), reference(model, feeds), 1e-4 if precision == "fp32" else 3e-3)
        (layer,) = (layer for layer in engine.describe()["layers"] if layer["kind"] == "attention")
        return [tensor["shape"] for tensor in layer["inputs"][3:]]

    return run


@pytest.mark.parametrize("length", [150, "length"])
@pytest.mark.parametrize("name", MASKS)
def test_no_mask_is_left_but_padding(name, length, check):
    runs = [feeds_of(n) for n in ([length] if length == 150 else [1, 33, 270])]
    rest = check(attention(MASKS[name], length), runs)
    assert len(rest) == (name.startswith("padded") or name == "arithmetic")
    assert all(shape.count(length) == 1 for shape in rest)


def test_padded_rows_see_what_is_not_finite(check):
    runs = [feeds_of(100) for _ in range(3)]
    runs[0]["v"][1, 0, 99, 2], runs[1]["k"][1, 0, 99, 2], runs[2]["k"][2, 1, 0, 0] = np.inf, np.nan, np.nan
    check(attention(MASKS["padded window"], 100), runs)


def test_slopes_and_a_mask_in_one_constant(check):
    slopes = np.float32([0.125, 0.03125]).reshape(HEADS, 1, 1) * np.arange(90, dtype=np.float32)
    model = attention(
        [node("Add", "scores alibi", "masked")], 90, alibi=np.where(np.tri(90, dtype=bool), slopes, LOWEST)
    )
    assert [np.prod(shape) for shape in check(model, [feeds_of(90)])] == [HEADS * 90]


@pytest.mark.parametrize("attributes", [{"is_causal": 1}, {"softcap": 2.0}], ids=str)
def test_window_in_the_mask_of_an_attention_operator(attributes, check):
    feeds = {name: noise(1, HEADS, 140, DEPTH, seed=seed) for seed, name in enumerate("qkv")}
    band = np.tri(140, k=5, dtype=bool) & ~np.tri(140, k=-30, dtype=bool)
    model = make_model([node("Attention", "q k v band", **attributes)], feeds, constants={"band": band}, opset=23)
    assert check(model, [feeds]) == []


def random_condition(random, nodes, constants, depth):
    """Adds the nodes for a condition on distances and padding, and returns its name."""
    name = f"condition{len(nodes)}_{depth}"
    if depth:
        operands = [random_condition(random, nodes, constants, depth - 1) for _ in range(2)]
        nodes.append(node(random.choice(["And", "And", "Or", "Xor"]), operands, name))
        return name
    constants[f"{name}_by"] = np.int64(random.integers(-25, 25))
    moved = node("Add", ["query", f"{name}_by"], f"{name}_moved")
    comparison = random.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
    forms = [
        [moved, node(comparison, ["key", f"{name}_moved"], name)],
        [moved, node(comparison, [f"{name}_moved", "key"], name)],
        [node("Sub", "query key", f"{name}_apart"), node("Abs", f"{name}_apart", f"{name}_far")],
        [node("Identity", "unpadded", name)],
    ]
    forms[2].append(node(comparison, random.permutation([f"{name}_far", f"{name}_by"]).tolist(), name))
    nodes += forms[random.integers(len(forms))]
    return name


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 300))])
def test_random_masks(seed):
    random, nodes, constants = np.random.default_rng(seed), [], {}
    condition = random_condition(random, nodes, constants, seed % 3)
    nodes += [node("And", ["causal", condition], "visible"), *[ADDED, SELECTED][seed // 3 % 2]]
    model = attention(nodes, ["length", 40][seed // 6 % 2], **constants)
    assert_outputs_match(kilnrt.build(model, device="cpu").run(feeds_of(40)), reference(model, feeds_of(40)), 1e-4)
