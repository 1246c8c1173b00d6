"""Each pass leaves the results as they are, and the engine with the layers that it is there to bring about."""

import math
from collections import Counter

import numpy as np
import pytest
from helpers import assert_outputs_match, check_model, make_model, node, noise, reference

import kilnrt


def kinds(engine):
    return Counter(layer["kind"] for layer in engine.describe()["layers"])


def layers_of(model):
    """The layers on the CPU, with no chains to hide how many products there are."""
    return kilnrt.build(model, device="cpu", disable="chains").describe()["layers"]


def count(model, kind):
    return sum(layer["kind"] == kind for layer in layers_of(model))


def conv(x, w, y, **attributes):
    return node("Conv", [x, w], y, pads=[1] * 4, **attributes)


def test_transposes_cancel_between_convolutions(device):
    x = noise(2, 6, 5, 8)
    nodes = [
        node("Transpose", "x", "first", perm=[0, 3, 1, 2]),
        conv("first", "w", "a"),
        node("BatchNormalization", "a gain shift shift variance", "normed"),
        node("Relu", "normed", "active"),
        conv("active", "w2", "b"),
        node("Add", "b active", "sum"),
        node("Flatten", "sum", "flat"),
        node("MatMul", "flat dense"),
    ]
    constants = {
        "w": noise(8, 8, 3, 3),
        "w2": noise(8, 8, 3, 3, seed=1),
        "gain": noise(8),
        "shift": noise(8, seed=1),
        "variance": 1 + noise(8) ** 2,
        "dense": noise(240, 4),
    }
    model = make_model(nodes, {"x": ["n", 6, 5, 8]}, constants=constants)
    check_model(model, {"x": x}, device)
    layers = layers_of(model)
    assert [layer["kind"] for layer in layers] == ["conv", "conv", "matmul"]
    assert [port["role"] for port in layers[0]["inputs"]].count("constant") == 2, "the weights and one bias"


def test_a_tensor_that_grows_layer_by_layer_is_never_copied(device):
    layers, width = 12, 16
    nodes, constants, pieces = [conv("x", "w", "c0")], {"w": noise(width, 8, 3, 3)}, ["c0"]
    for i in range(1, layers + 1):
        constants[f"w{i}"] = noise(width, i * width, 3, 3) / np.float32(12 * i**0.5)
        nodes += [node("Concat", pieces, f"all{i}", axis=1), node("Relu", f"all{i}", f"r{i}")]
        nodes.append(conv(f"r{i}", f"w{i}", f"c{i}"))
        pieces = [*pieces, f"c{i}"]
    nodes.insert(0, node("Transpose", "input", "x", perm=[0, 3, 1, 2]))
    model = make_model(nodes, {"input": ["n", 5, 6, 8]}, constants=constants)
    check_model(model, {"input": noise(2, 5, 6, 8)}, device)
    maps = [layer for layer in layers_of(model) if layer["kind"] == "map"]
    assert len(maps) <= layers, "only the activations"
    assert all(len(layer["inputs"]) == 1 for layer in maps)


def test_halves_that_are_joined_again_stay_where_they_are(device):
    nodes = [
        node("Transpose", "input", "x", perm=[0, 3, 1, 2]),
        conv("x", "w", "a"),
        node("Split", "a", "left right", axis=1, num_outputs=2),
        conv("right", "w2", "b"),
        node("Add", "b right", "sum"),
        node("Concat", "left right sum", "joined", axis=1),
        conv("joined", "w3", "y"),
    ]
    constants = {"w": noise(32, 8, 3, 3), "w2": noise(16, 16, 3, 3), "w3": noise(8, 48, 3, 3)}
    model = make_model(nodes, {"input": ["n", 5, 6, 8]}, constants=constants)
    check_model(model, {"input": noise(2, 5, 6, 8)}, device)
    assert [layer["kind"] for layer in layers_of(model)] == ["conv"] * 3


def test_attention_in_windows_reads_the_product_in_place(device):
    nodes = [
        node("LayerNormalization", "x gain", "normed"),
        node("Transpose", "normed", "windows", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "windows flat", "tokens"),
        node("MatMul", "tokens w", "all"),
        node("Split", "all", "q k v", axis=2, num_outputs=3),
        node("Attention", "q k v", q_num_heads=2, kv_num_heads=2),
    ]
    constants = {"gain": noise(32), "flat": np.array([6, 20, 32]), "w": noise(32, 96) / 8}
    feeds = {"x": noise(2, 4, 3, 5, 32)}
    model = make_model(nodes, feeds, constants=constants, opset=23)
    check_model(model, feeds, device)
    assert [layer["kind"] for layer in layers_of(model)] == ["reduce", "matmul", "attention"]


@pytest.mark.parametrize(
    ("size", "dilation", "stride", "taps"), [(6, 6, 1, 1), (7, 6, 1, 3), (2, 1, 1, 3), (3, 1, 1, 5), (5, 5, 2, 1)]
)
def test_taps_that_only_meet_padding_are_dropped(device, size, dilation, stride, taps):
    nodes = [node("Conv", "x w", dilations=[dilation], strides=[stride], pads=[3 * dilation] * 2)]
    feeds = {"x": noise(2, 8, size)}
    model = make_model(nodes, feeds, constants={"w": noise(8, 8, 7)})
    check_model(model, feeds, device)
    (layer,) = (layer for layer in layers_of(model) if layer["kind"] == "conv")
    assert layer["inputs"][1]["shape"] == [8, taps, 8]


def test_explicit_padding_joins_the_window(device):
    nodes = [node("Pad", "x pads", "padded"), node("Conv", "padded w", strides=[2])]
    nodes.insert(0, node("Transpose", "input", "x", perm=[0, 2, 1]))
    nodes.append(node("Transpose", "y", "output", perm=[0, 2, 1]))
    model = make_model(nodes, {"input": [2, 9, 4]}, constants={"pads": [0, 0, 1, 0, 0, 2], "w": noise(4, 4, 3)})
    check_model(model, {"input": noise(2, 9, 4)}, device)
    assert len(layers_of(model)) == 1


@pytest.mark.parametrize("activations, products", [(("Relu", "Relu"), 1), (("Relu", "Tanh"), 2)])
def test_products_of_one_input_merge_if_their_epilogues_do(device, activations, products):
    nodes = [
        node("MatMul", "x w", "a"),
        node("Add", "a bias", "biased"),
        node(activations[0], "biased", "p"),
        node("MatMul", "x w2", "b"),
        node(activations[1], "b", "q"),
        node("ReduceMax", "p last", "y"),
        node("ReduceSum", "q last", "z"),
    ]
    constants = {"w": noise(8, 32), "w2": noise(8, 16), "bias": noise(32), "last": [-1]}
    model = make_model(nodes, {"x": ["n", 8]}, "y z", constants)
    check_model(model, {"x": noise(5, 8)}, device)
    assert count(model, "matmul") == products


def branches(windows, weight=1.0, outputs="y", **shared):
    """The sum of x and of some convolutions of it, each of which has a window's size, padding and dilation."""
    nodes, constants, total = [], {}, "x"
    for i, (size, pads, dilation) in enumerate(windows):
        constants |= {f"w{i}": weight * noise(8, 8 // shared.get("group", 1), *size, seed=i), f"b{i}": noise(8, seed=i)}
        nodes.append(node("Conv", f"x w{i} b{i}", f"c{i}", pads=pads, dilations=[dilation] * 2, **shared))
        nodes.append(node("Add", [total, f"c{i}"], total := f"sum{i}"))
    return make_model([*nodes, node("Relu", total)], {"x": ["n", 8, "h", "w"]}, outputs, constants)


POINT, SQUARE = ((1, 1), [0] * 4, 1), ((3, 3), [1] * 4, 1)
ACROSS, DOWN = ((1, 3), [0, 1, 0, 1], 1), ((3, 1), [1, 0, 1, 0], 1)
DILATED = ((3, 3), [2] * 4, 2)


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize(
    ("windows", "convolutions"),
    [
        ([POINT, SQUARE, SQUARE], 1),
        ([ACROSS, DOWN, SQUARE], 1),
        ([DILATED, POINT], 1),
        ([((2, 2), [0, 1, 1, 0], 1), SQUARE], 1),
        ([ACROSS, DOWN], 2),
        ([DILATED, SQUARE], 2),
    ],
)
def test_branches_merge_if_one_window_holds_the_others(device, windows, convolutions, group):
    model, x = branches(windows, group=group), noise(2, 8, 9, 7)
    check_model(model, {"x": x}, device)
    assert count(model, "conv") == convolutions


def test_a_branch_stays_apart_if_it_is_read_elsewhere_or_its_weights_are_large():
    assert count(branches([POINT, SQUARE], outputs="y c0"), "conv") == 2
    assert count(branches([POINT, SQUARE], weight=2e4), "conv") == 2


def test_rows_that_are_sliced_away_are_not_computed(device):
    nodes = [
        node("MatMul", "x w", "a"),
        node("LayerNormalization", "a gain", "normed"),
        node("Gather", "normed last", axis=1),
    ]
    constants = {"w": noise(8, 16), "gain": noise(16), "last": np.int64(-1)}
    check_model(make_model(nodes, {"x": ["n", "t", 8]}, constants=constants), {"x": noise(3, 7, 8)}, device)
    (product,) = (
        layer
        for layer in layers_of(make_model(nodes, {"x": [3, 7, 8]}, constants=constants))
        if layer["kind"] == "matmul"
    )
    assert math.prod(product["outputs"][0]["shape"]) == 3 * 16


@pytest.mark.parametrize("cubic", [0.044715, 0.05])
def test_gelu_and_what_only_looks_like_it(device, cubic):
    nodes = [
        node("Pow", "x three", "cube"),
        node("Mul", "cube cubic", "term"),
        node("Add", "x term", "inner"),
        node("Mul", "root inner", "argument"),
        node("Tanh", "argument", "gate"),
        node("Add", "gate one", "open"),
        node("Mul", "x half", "halved"),
        node("Mul", "halved open"),
    ]
    values = {"three": 3, "cubic": cubic, "root": math.sqrt(2 / math.pi), "one": 1, "half": 0.5}
    model = make_model(nodes, {"x": [99]}, constants={name: np.float32(value) for name, value in values.items()})
    check_model(model, {"x": 2 * noise(99)}, device)


# ---- Attention ----

LOWEST = np.finfo(np.float32).min
MASKS = {
    "none": [node("Identity", "scores", "masked")],
    "added": [node("Where", "keep zero lowest", "bias"), node("Add", "bias scores", "masked")],
    "filled": [node("Where", "keep scores billion", "masked")],
    "constant causal": [node("Add", "scores triangle", "masked")],
    "computed causal": [
        node("Shape", "scores", "sizes", start=-1),
        node("Squeeze", "sizes", "length"),
        node("Range", "origin length step", "keys"),
        node("Unsqueeze", "keys second", "queries"),
        node("Greater", "keys queries", "future"),
        node("Where", "future lowest scores", "masked"),
    ],
    "causal with padding": [
        node("Where", "lower scores lowest", "past"),
        node("Where", "keep zero lowest", "bias"),
        node("Add", "past bias", "masked"),
    ],
}


def attention_model(mask, *, length=6, guard=False, shared_heads=False):
    nodes = []
    for name in "kv":
        if shared_heads:
            nodes += [node("Unsqueeze", f"{name} third", f"{name}1"), node("Expand", f"{name}1 pairs", f"{name}2")]
        nodes.append(node("Reshape", f"{name}{2 if shared_heads else ''} heads", f"{name}_all"))
    nodes += [
        node("Transpose", "k_all", "keys_last", perm=[0, 1, 3, 2]),
        node("Mul", "keys_last scale", "scaled"),
        node("MatMul", "q scaled", "products"),
        node("Div", "products scale2", "scores"),
        *mask,
        node("Softmax", "masked", "weights"),
    ]
    if guard:
        nodes += [node("IsNaN", "weights", "bad"), node("Where", "bad zero weights", "guarded")]
    nodes.append(node("MatMul", ["guarded" if guard else "weights", "v_all"]))
    lower = np.tri(6, dtype=bool)
    constants = {
        **{
            name: np.float32(value)
            for name, value in {
                "zero": 0,
                "lowest": LOWEST,
                "billion": -1e9,
                "infinity": -np.inf,
                "scale": 0.7,
                "scale2": 3,
            }.items()
        },
        "lower": lower,
        "triangle": np.where(lower, 0, -np.inf).astype(np.float32),
        "origin": np.int64(0),
        "step": np.int64(1),
        "second": [1],
        "third": [2],
        "pairs": [1, 1, 2, 1, 1],
        "heads": [2, 4, -1, 8],
    }
    key_heads = 2 if shared_heads else 4
    keep = np.array([[False] * 6, [False, False, True, True, True, True]]).reshape(2, 1, 1, 6)
    feeds = {
        "q": noise(2, 4, 6, 8),
        "k": noise(2, key_heads, 6, 8, seed=1),
        "v": noise(2, key_heads, 6, 8, seed=2),
        "keep": keep,
    }
    inputs = {name: [2, feeds[name].shape[1], length, 8] for name in "qkv"} | {"keep": (bool, [2, 1, 1, length])}
    return make_model(nodes, inputs, constants=constants), feeds


@pytest.mark.parametrize("mask", MASKS)
def test_attention_is_raised_with_its_mask(device, mask):
    model, feeds = attention_model(MASKS[mask], length="t" if mask == "computed causal" else 6)
    check_model(model, feeds, device)
    (layer,) = (layer for layer in layers_of(model) if layer["kind"] == "attention")
    assert len(layer["inputs"]) == (3 if mask in ("none", "constant causal", "computed causal") else 4)


def test_attention_keeps_the_guard_on_fully_masked_rows(device):
    model, feeds = attention_model([node("Where", "keep scores infinity", "masked")], guard=True)
    engine = check_model(model, feeds, device)
    assert kinds(engine)["attention"] == 1
    assert not engine.run(feeds)["y"][0].any()


@pytest.mark.parametrize("last", [node("Identity", "capped", "masked"), node("Where", "keep capped lowest", "masked")])
def test_attention_is_raised_with_its_soft_cap(device, last):
    model, feeds = attention_model([node("Tanh", "scores", "bent"), node("Mul", "bent scale2", "capped"), last])
    engine = check_model(model, feeds, device)
    assert kinds(engine)["attention"] == 1


def test_attention_reads_repeated_heads_once(device):
    model, feeds = attention_model(MASKS["none"], shared_heads=True)
    assert kinds(check_model(model, feeds, device)) == {"attention": 1}


@pytest.mark.parametrize("name", ["simplify", "raise-attention", "layout", "narrow-slices", "passes"])
def test_a_pass_can_be_turned_off(name):
    model, feeds = attention_model(MASKS["added"])
    engine = kilnrt.build(model, device="cpu", disable=name)
    assert_outputs_match(engine.run(feeds), kilnrt.build(model, device="cpu").run(feeds))
    assert kinds(engine)["attention"] == (name not in ("raise-attention", "passes"))


def test_an_outer_product_of_positions_is_not_rounded(device):
    rates = 0.7 ** np.arange(32, dtype=np.float32)[:, None]
    nodes = [node("Cast", "positions", "floats", to=1), node("MatMul", "rates floats", "angles"), node("Cos", "angles")]
    feeds = {"positions": np.arange(4090, 4106)[None]}
    engine = kilnrt.build(make_model(nodes, feeds, constants={"rates": rates}), device=device, precision="fp16")
    np.testing.assert_allclose(engine.run(feeds)["y"], np.cos(rates * feeds["positions"]), atol=2e-3)


def test_a_slice_of_a_reduced_axis_leaves_the_reduction_whole(device):
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Div", "rows hundred", "end"),
        node("ReduceSum", "x one", "sums"),
        node("Slice", "sums zero end one"),
    ]
    model = make_model(nodes, {"x": ["n", 4]}, constants={"hundred": [100], "zero": [0], "one": [1]})
    for rows in (3, 100):
        check_model(model, {"x": noise(rows, 4)}, device)


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_filters_take_the_order_of_a_pixel_shuffle(device, mode, is_shared):
    nodes = [
        node("Conv", "x w b", "c", pads=[1] * 4),
        node("PRelu", "c slopes", "r"),
        node("DepthToSpace", "r", "s", blocksize=3, mode=mode),
        node("Conv", "s v", "y", pads=[1] * 4),
    ]
    constants = {"w": noise(72, 8, 3, 3) / 8, "b": noise(72), "slopes": noise(72, 1, 1), "v": noise(4, 8, 3, 3) / 8}
    feeds = {"x": noise(2, 8, 5, 6)}
    model = make_model(nodes, feeds, "y c" if is_shared else "y", constants)
    engine = kilnrt.build(model, device=device)
    assert_outputs_match(engine.run(feeds), reference(model, feeds))
    np.testing.assert_equal(kilnrt.load(engine.serialize(), device).run(feeds), engine.run(feeds))

    # A narrow engine is saved with its weights as the layers read them. DCR has each pixel's channels together already.
    filters = constants["w"].transpose(0, 2, 3, 1).astype(np.float16)
    by_pixel = filters.reshape(8, 9, -1).swapaxes(0, 1)
    for disable in (None, "order-filters"):
        saved = kilnrt.build(model, "cpu", "fp16", disable=disable).serialize()
        is_ordered = mode == "CRD" and not is_shared and not disable
        assert (by_pixel.tobytes() in saved, filters.tobytes() in saved) == (is_ordered, not is_ordered)
