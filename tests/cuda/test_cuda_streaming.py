"""The GPU's products on weights that lie as in the model, plain or packed, with every candidate checked."""

import numpy as np
import pytest
from helpers import build_ahead, make_model, noise, relative_error, skip_without_tensor_cores
from tiny_decoders import Net

import kilnrt

TOLERANCES = {"fp16": 2e-3, "bf16": 2e-2, "fp32": 1e-5}


def product(net, x, depth, columns, bits=16, block=32, zeros=None):
    """Adds a product to the net, and returns its name and the weights that it stands for."""
    seed = len(net.nodes)
    if bits == 16:
        weights = noise(depth, columns, seed=seed) / np.float32(depth**0.5)
        return net.MatMul(x, weights), weights
    random, blocks = np.random.default_rng(seed), -(-depth // block)

    def pack(codes):
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2 * (bits == 4))])
        return (codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes).astype(np.uint8)

    codes = random.integers(1 << bits, size=(columns, blocks, block))
    scales = (random.uniform(-4, 4, (columns, blocks)) / 2**bits / depth**0.5).astype(np.float16).astype(np.float32)
    points = {
        None: np.full(scales.shape, 1 << bits - 1),
        "codes": random.integers(1 << bits, size=scales.shape),
        "floats": random.uniform(0, 1 << bits, scales.shape).astype(np.float16).astype(np.float32),
    }[zeros]
    given = [] if not zeros else [pack(points) if zeros == "codes" else points]
    name = net.MatMulNBits(
        x, pack(codes), scales, *given, K=depth, N=columns, bits=bits, block_size=block, domain="com.microsoft"
    )
    return name, ((codes - points[..., None]) * scales[..., None]).reshape(columns, -1)[:, :depth].T


@pytest.fixture
def check(cuda, monkeypatch):
    def build_and_compare(net, depth, rows, expected, tactic="gemm.streaming", precision="fp16"):
        monkeypatch.setenv("KILN_TACTIC", tactic)
        model = make_model(net.nodes, {"x": ("rows", depth)}, constants=net.constants, opset=23)
        shapes = {"x": [(min(rows), depth), (rows[0], depth), (max(rows), depth)]}
        engine = kilnrt.build(model, device=cuda, precision=precision, shapes=shapes)
        for count in rows:
            x = noise(count, depth)
            [y] = engine.run({"x": x}).values()
            assert relative_error(y, expected(x.astype(np.float64))) < TOLERANCES[precision], count
        layers = engine.describe()["layers"]
        skip_without_tensor_cores(engine, precision)
        assert tactic in [layer["tactic"] for layer in layers]
        return engine

    return build_and_compare


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [([1], 576, 40), ([1, 3], 72, 4499), ([2, 5], 1024, 64), ([8, 1, 19], 328, 130), ([32, 7, 33], 1024, 200)],
)
def test_plain_weights(check, rows, depth, columns):
    net = Net()
    y, weights = product(net, "x", depth, columns)
    net.Add(y, noise(columns))
    check(net, depth, rows, lambda x: x @ weights + noise(columns))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("rows", "depth", "bits", "block", "zeros"),
    [
        ([1], 576, 4, 32, None),
        ([2, 5], 1120, 4, 64, "codes"),
        ([3, 9], 1120, 4, 128, "codes"),
        ([16, 17], 512, 4, 64, "floats"),
        ([1, 2], 272, 8, 16, "codes"),
        ([40], 256, 8, 32, None),
    ],
)
def test_packed_weights(check, rows, depth, bits, block, zeros, precision):
    net = Net()
    _, weights = product(net, "x", depth, 75, bits, block, zeros)
    check(net, depth, rows, lambda x: x @ weights, precision=precision)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("norm", ["RMSNormalization", "LayerNormalization"])
@pytest.mark.parametrize(("rows", "depth", "bits"), [([1], 576, 16), ([2, 3], 1056, 4), ([12, 1, 20], 128, 8)])
def test_a_norm_and_a_gated_pair_are_one_kernel(check, norm, rows, depth, bits):
    net = Net()
    normed = getattr(net, norm)("x", noise(depth))
    (gate, gates), (up, ups) = (product(net, normed, depth, 90, bits) for _ in range(2))
    net.Mul(net.Mul(gate, net.Sigmoid(gate)), up)

    def expected(x):
        x = rms_norm(x - x.mean(-1, keepdims=True) * (norm == "LayerNormalization")) * noise(depth)
        return x @ gates / (1 + np.exp(-x @ gates)) * (x @ ups)

    assert len(check(net, depth, rows, expected).describe()["layers"]) == 1


def test_products_that_meet_at_other_elements_stay_apart(check):
    net = Net()
    (first, firsts), (second, seconds) = (product(net, "x", 512, 16) for _ in range(2))
    net.Mul(net.Transpose(net.Tanh(first)), second)
    engine = check(net, 512, [16], lambda x: np.tanh(x @ firsts).T * (x @ seconds))
    assert sum(layer["tactic"] == "gemm.streaming" for layer in engine.describe()["layers"]) == 2


def test_a_norm_that_overflows_on_chip_is_reported(cuda, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", "gemm.streaming")
    net = Net()
    product(net, net.RMSNormalization("x", np.full(256, 3e4, np.float32)), 256, 32)
    model = make_model(net.nodes, {"x": (1, 256)}, constants=net.constants, opset=23)
    engine = kilnrt.build(
        model, device=cuda, precision="fp16", disable=["fp16-fallback", "overflow-probe", "fold-affine"]
    )
    with pytest.raises(kilnrt.Error, match="overflows float16"):
        engine.run({"x": np.eye(1, 256, dtype=np.float32)})


@pytest.mark.parametrize(
    ("depth", "bits", "block", "zeros", "precision"),
    [
        (256, 4, 32, None, "fp16"),
        (200, 4, 16, "codes", "fp16"),
        (131, 8, 32, "floats", "bf16"),
        (96, 4, 32, None, "fp32"),
    ],
)
def test_many_rows_expand_the_weights_for_one_layer_at_a_time(check, depth, bits, block, zeros, precision):
    net = Net()
    _, weights = product(net, "x", depth, 136, bits, block, zeros)
    engine = check(net, depth, [150, 1, 257], lambda x: x @ weights, "gemm.expanding", precision)
    assert engine.describe()["memory"]["weight_bytes"] < weights.size * (bits / 8 + 0.5)


@pytest.mark.parametrize(("most", "streams"), [(8, True), (4096, False)])
def test_rows_that_may_be_many_get_another_tactic(most, streams):
    net = Net()
    product(net, "x", 1024, 1024)
    model = make_model(net.nodes, {"x": ("rows", 1024)}, constants=net.constants)
    shapes = {"x": [(1, 1024), (8, 1024), (most, 1024)]}
    engine = build_ahead(model, "sm_80", precision="fp16", shapes=shapes)
    assert ("gemm.streaming" in [layer["tactic"] for layer in engine.describe()["layers"]]) == streams


def test_an_engine_built_ahead_streams_its_packed_weights():
    net = Net()
    product(net, "x", 1024, 16384, 4)
    model = make_model(net.nodes, {"x": (1, 1024)}, constants=net.constants)
    engine = build_ahead(model, "sm_89", precision="fp16")
    assert engine.describe()["layers"][-1]["tactic"] == "gemm.streaming"
