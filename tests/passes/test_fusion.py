"""Maps, views and reductions fuse into few layers, and stay right however their kernels are tiled."""

import math

import numpy as np
import pytest
from helpers import assert_outputs_match, check_model, make_model, node, noise, reference
from onnx import TensorProto

import kilnrt


def layer_count(engine):
    return len(engine.describe()["layers"])


def ints(*values):
    return np.array(values, np.int64)


@pytest.fixture(autouse=True)
def check_every_candidate(monkeypatch, device):
    if device == "cuda":
        monkeypatch.setenv("KILN_TACTIC", "map.generic,reduce.generic")


@pytest.mark.parametrize("shape", [(2, 3, 40, 24), (1, 32, 12, 20), (3, 5, 17, 19)])
def test_a_transpose_and_its_maps_are_one_layer(device, shape):
    nodes = [node("Add", "x b", "s"), node("Transpose", "s", "t", perm=[0, 2, 3, 1]), node("Tanh", "t")]
    feeds = {"x": noise(*shape)}
    engine = check_model(make_model(nodes, feeds, constants={"b": noise(shape[1], 1, 1)}), feeds, device)
    assert layer_count(engine) == 1


def test_padding_pooling_and_concatenation_are_index_arithmetic(device):
    nodes = [
        node("Pad", "x pads", "p"),
        node("Concat", "p z", "c", axis=1),
        node("MaxPool", "c", "m", kernel_shape=[2, 2], strides=[2, 2], pads=[1, 0, 0, 1]),
        node("Neg", "m"),
    ]
    model = make_model(
        nodes, {"x": ["n", 8, "h", 6], "z": ["n", 4, 24, 9]}, constants={"pads": ints(0, 0, 1, 2, 0, 0, 2, 1)}
    )
    engine = kilnrt.build(model, device=device)
    for batch in (1, 7):
        feeds = {"x": noise(batch, 8, 21, 6), "z": noise(batch, 4, 24, 9)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds))
    assert layer_count(engine) == (3 if device == "cpu" else 1), "the CPU stores a large concatenation"


@pytest.mark.parametrize("doubles", [False, True])
def test_a_long_chain_of_rolls_is_cut_before_it_multiplies(doubles):
    rolls, nodes = 40, []
    for i in range(rolls):
        if doubles:
            nodes += [node("Concat", [f"x{i}"] * 2, f"a{i}", axis=0), node("Slice", f"a{i} one last", f"x{i + 1}")]
        else:
            nodes += [node("Slice", f"x{i} one end", f"a{i}"), node("Slice", f"x{i} zero one", f"b{i}")]
            nodes.append(node("Concat", f"a{i} b{i}", f"x{i + 1}", axis=0))
    constants = {"zero": ints(0), "one": ints(1), "last": ints(8), "end": ints(2**62)}
    engine = kilnrt.build(make_model(nodes, {"x0": [7 if doubles else "n"]}, constants=constants), device="cpu")
    (y,) = engine.run({"x0": noise(7)}).values()
    np.testing.assert_array_equal(y, np.roll(noise(7), -rolls))
    assert 1 < layer_count(engine) <= rolls


@pytest.mark.parametrize("shape", [(9, 768), (130, 50), (2, 40000)])
def test_a_residual_and_its_norm_are_one_layer(device, shape):
    nodes = [node("Add", "x r", "s"), node("LayerNormalization", "s g b")]
    feeds = {"x": noise(*shape), "r": noise(*shape, seed=1)}
    model = make_model(nodes, feeds, constants={"g": noise(shape[1]), "b": noise(shape[1], seed=1)})
    assert layer_count(check_model(model, feeds, device)) == 1


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
def test_reductions_over_the_same_axes_share_a_layer(device, axes):
    nodes = [
        node("ReduceMax", "x axes", "top"),
        node("ReduceMean", "x axes", "mean"),
        node("Sub", "x mean", "centred"),
        node("Div", "centred top"),
    ]
    feeds = {"x": noise(6, 300, 12)}
    model = make_model(nodes, feeds, "y top", {"axes": ints(*axes)})
    assert layer_count(check_model(model, feeds, device)) == 1


def test_softmax_takes_any_row_length(device):
    model = make_model([node("Softmax", "x")], {"x": ["rows", "columns"]})
    engine = kilnrt.build(model, device=device)
    for shape in [(1, 1), (5, 33), (2, 3000), (0, 4)]:
        feeds = {"x": noise(*shape)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds))


def test_a_reduction_read_across_rows_is_not_fused_into_its_own_kernel(device):
    nodes = [node("ReduceSum", "x axes", "s"), node("Transpose", "s", "t"), node("Mul", "x t")]
    feeds = {"x": noise(16, 16)}
    assert layer_count(check_model(make_model(nodes, feeds, constants={"axes": ints(1)}), feeds, device)) == 2


def test_the_pieces_of_a_concatenation_are_written_in_place(device):
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "p b", "q"), node("Concat", "p q", axis=1)]
    feeds = {"x": noise(5, 8)}
    model = make_model(nodes, feeds, constants={"a": noise(8, 16), "b": noise(16, 24)})
    assert layer_count(check_model(model, feeds, device)) == 2


def test_a_long_run_of_maps_is_cut_into_bounded_layers(device):
    nodes = [node("Sin" if i % 2 else "Softsign", f"t{i}", f"t{i + 1}") for i in range(400)]
    feeds = {"t0": noise(7)}
    assert 1 < layer_count(check_model(make_model(nodes, feeds), feeds, device)) < 40


@pytest.mark.parametrize(
    "decision",
    [
        node("Cast", "scaled", to=TensorProto.UINT8),
        node("GreaterOrEqual", "scaled top"),
        node("Mod", "scaled top", fmod=1),
    ],
    ids=lambda decision: decision.op_type,
)
def test_a_half_precision_quotient_is_exact_where_it_decides(device, decision):
    nodes = [node("Div", "x z", "ratio"), node("Mul", "ratio top", "scaled"), decision]
    feeds = {name: np.arange(1, 201, dtype=np.float16) for name in "xz"}
    check_model(make_model(nodes, feeds, constants={"top": np.float16(255)}), feeds, device, precision="fp16")


def test_a_half_precision_model_keeps_exact_functions_at_the_default_precision(device):
    x = np.linspace(-4, -2, 64).astype(np.float16)
    (y,) = kilnrt.build(make_model([node("Gelu", "x")], {"x": x}), device).run({"x": x}).values()
    np.testing.assert_allclose(y, [value / 2 * math.erfc(-value / 2**0.5) for value in x.tolist()], rtol=3e-3)
