"""The GPU's matmul and convolution kernels, each family forced in turn and held against ONNX Runtime."""

import re

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 2e-3, "bf16": 1.5e-2}
slow = pytest.mark.slow


def weights(*shape, depth):
    return noise(*shape, seed=1) / np.float32(np.sqrt(depth))


def conv(x, outputs, window, op="Conv", group=1, residual=False, sizes=None, **attributes):
    """A convolution with a bias and a ReLU, as (model, list of feeds). `sizes` has the values of x's symbols."""
    depth = x[1] // group * np.prod(window)
    shape = (outputs, x[1] // group) if op == "Conv" else (x[1], outputs // group)
    constants = {"w": weights(*shape, *window, depth=depth), "b": noise(outputs)}
    nodes = [node(op, "x w b", "c", group=group, **attributes)]
    nodes += [node("Add", "c x", "s"), node("Relu", "s")] if residual else [node("Relu", "c")]
    return make_model(nodes, {"x": x}, constants=constants), feeds_for({"x": x}, sizes)


def dense(rows, columns, depth, activation="Relu", residual=False, sizes=None):
    inputs = {"x": (rows, depth)} | ({"r": (rows, columns)} if residual else {})
    nodes = [node("Gemm", "x w b", "p"), node("Add", "p r", "s") if residual else node("Identity", "p", "s")]
    constants = {"w": weights(depth, columns, depth=depth), "b": noise(columns)}
    return make_model([*nodes, node(activation, "s")], inputs, constants=constants), feeds_for(inputs, sizes)


def batched(a, b, a_order=None, b_order=None, y_order=None, sizes=None):
    """A product of two inputs, each of them and the result perhaps transposed."""

    def order(name, result, permutation):
        return node("Transpose", name, result, perm=permutation) if permutation else node("Identity", name, result)

    nodes = [order("a", "l", a_order), order("b", "r", b_order), node("MatMul", "l r", "p"), order("p", "y", y_order)]
    return make_model(nodes, {"a": a, "b": b}), feeds_for({"a": a, "b": b}, sizes)


def summed(stride, own=24, other=80):
    """The end of a residual block whose shortcut is a convolution too."""
    inputs = {"x": (2, own, 5, 7), "skip": (2, other, 5 * stride, 7 * stride)}
    nodes = [node("Conv", "x w b", "p"), node("Conv", "skip v b", "q", strides=[stride] * 2), node("Add", "p q", "s")]
    constants = {"w": weights(96, own, 1, 1, depth=own), "v": weights(96, other, 1, 1, depth=other), "b": noise(96)}
    return make_model([*nodes, node("Relu", "s")], inputs, constants=constants), feeds_for(inputs, None)


def bottleneck(narrow, wide, tail, shortcut=False, x=(2, 9, 11), sizes=None):
    """A 3x3 layer, a wide 1x1 layer with a residual, and the next block's first 1x1 layer, unless `tail` is 0."""
    inputs = {"x": (x[0], narrow, *x[1:]), "skip": (x[0], narrow if shortcut else wide, *x[1:])}
    constants = {"u": weights(narrow, narrow, 3, 3, depth=9 * narrow), "v": weights(wide, narrow, 1, 1, depth=narrow)}
    constants |= {"a": noise(narrow), "b": noise(wide)}
    nodes = [node("Conv", "x u a", "p", pads=[1] * 4), node("Relu", "p", "h"), node("Conv", "h v b", "q")]
    if shortcut:
        constants["s"] = -constants["v"]
    nodes += [node("Conv", "skip s", "r") if shortcut else node("Neg", "skip", "r")]
    nodes += [node("Add", "q r", "t"), node("Relu", "t", "y")]
    if tail:
        constants["w"] = weights(tail, wide, 1, 1, depth=wide)
        nodes += [node("Conv", "y w", "z")]
    return make_model(nodes, inputs, "y z" if tail else "y", constants), feeds_for(inputs, sizes)


def mlp(rows, narrow, wide, sizes=None):
    constants = {"u": weights(narrow, wide, depth=narrow), "v": weights(wide, narrow, depth=wide), "b": noise(wide)}
    nodes = [node("MatMul", "x u", "p"), node("Add", "p b", "q"), node("Gelu", "q", "h"), node("MatMul", "h v", "r")]
    inputs = {"x": (2, rows, narrow)}
    return make_model([*nodes, node("Add", "r x")], inputs, constants=constants), feeds_for(inputs, sizes)


def upsampled(x, outputs, window, factors, pads, sizes=None):
    """Nearest upsampling, and a convolution."""
    constants = {"w": weights(outputs, x[1], *window, depth=x[1] * np.prod(window)), "b": noise(outputs)}
    constants["factors"] = np.float32([1, 1, *factors])
    nodes = [node("Transpose", "x", "t", perm=[0, len(x) - 1, *range(1, len(x) - 1)])]
    nodes += [node("Resize", ["t", "", "factors"], "u"), node("Conv", "u w b", "c", pads=pads), node("Relu", "c")]
    inputs = {"x": (x[0], *x[2:], x[1])}
    return make_model(nodes, inputs, constants=constants), feeds_for(inputs, sizes)


def requantised(op, x, w, dtype, **attributes):
    """An integer product whose sums are scaled and rounded back to the input's type."""
    limits = np.iinfo(dtype)
    generator = np.random.default_rng(0)
    feeds = {"x": generator.integers(limits.min, limits.max, x, dtype, endpoint=True)}
    constants = {"w": generator.integers(-63, 64, w, np.int8), "scale": np.float32(256), "zero": dtype(0)}
    nodes = [node(op, "x w", "p", **attributes), node("Cast", "p", "f", to=1), node("QuantizeLinear", "f scale zero")]
    return make_model(nodes, feeds, constants=constants), [feeds]


def feeds_for(inputs, sizes):
    return [
        {name: noise(*(values.get(size, size) for size in shape), seed=len(name)) for name, shape in inputs.items()}
        for values in sizes or [{}]
    ]


ROWS = [{"m": 1}, {"m": 200}, {"m": 64}]
IMAGES = [{"n": 1, "h": 3, "w": 20}, {"n": 3, "h": 9, "w": 6}]

# What TMA can load, once the graph is prepared.
ALIGNED = {
    "ragged": lambda: dense(77, 40, 72, residual=True),
    "deep": lambda: dense(30, 48, 1536, "Gelu"),
    "odd_columns": lambda: dense(70, 37, 64),
    "dynamic_rows": lambda: dense("m", 64, 128, residual=True, sizes=ROWS),
    "heads": lambda: batched((2, 50, 3, 32), (2, 41, 3, 32), [0, 2, 1, 3], [0, 2, 3, 1]),
    "batched": lambda: batched((2, 3, 50, 88), (2, 1, 88, 72), y_order=[0, 2, 1, 3]),
    "3x3": lambda: conv((2, 64, 9, 11), 64, (3, 3), residual=True, pads=[1] * 4),
    "strided": lambda: conv((3, 24, 11, 14), 40, (3, 2), strides=[2, 3], pads=[1, 0, 2, 1]),
    "strided_1x1": lambda: conv((2, 32, 9, 10), 32, (1, 1), strides=[2, 2]),
    "summed": lambda: summed(1),
    "summed_strided": lambda: summed(2),
    "dilated_1d": lambda: conv((3, 16, 50), 24, (5,), dilations=[3], pads=[4, 6]),
    "3d": lambda: conv((2, 8, 4, 7, 6), 16, (2, 3, 3), strides=[1, 2, 1], pads=[1, 1, 1, 0, 1, 1]),
    "unpadded": lambda: conv((2, 16, 9, 12), 32, (3, 4)),
    "stem": lambda: conv((2, 3, 23, 30), 32, (7, 7), strides=[2, 2], pads=[3] * 4),
    "patches": lambda: conv((2, 3, 32, 40), 48, (8, 8), strides=[8, 8]),
    "few_channels": lambda: conv((1, 3, 12, 13), 16, (3, 3), pads=[1] * 4),
    "odd_channels": lambda: conv((1, 19, 8, 9), 21, (3, 3), pads=[1] * 4),
    "narrow_groups": lambda: conv((2, 64, 7, 7), 64, (3, 3), group=16, pads=[1] * 4),
    "groups": lambda: conv((1, 120, 8, 8), 72, (3, 3), group=3, pads=[1] * 4),
    "transposed": lambda: conv((2, 16, 5, 6), 8, (4, 3), "ConvTranspose", strides=[2, 3], pads=[1, 1, 1, 0]),
    "transposed_wide": lambda: conv((1, 128, 5, 4), 16, (4, 4), "ConvTranspose", strides=[2, 2], pads=[1] * 4),
    "transposed_dilated": lambda: conv((1, 16, 20), 8, (3,), "ConvTranspose", dilations=[2], pads=[1, 3]),
    "dynamic_images": lambda: conv(("n", 32, "h", "w"), 32, (3, 3), strides=[2, 2], pads=[1] * 4, sizes=IMAGES),
    "dynamic_stem": lambda: conv(("n", 3, "h", "w"), 16, (3, 3), strides=[2, 2], pads=[1] * 4, sizes=IMAGES),
}
UNALIGNED = {
    "odd_depth": lambda: batched((2, 33, 19), (2, 19, 21)),
    "left_across": lambda: batched((40, 48), (40, 24), a_order=[1, 0]),
    "dynamic_depth": lambda: batched((20, "k"), ("k", 24), sizes=[{"k": 1}, {"k": 70}, {"k": 0}]),
    "odd_groups": lambda: conv((1, 134, 6, 5), 10, (3, 3), group=2, pads=[1] * 4),
    "transposed_groups": lambda: conv((1, 16, 5, 6), 12, (3, 3), "ConvTranspose", group=2, strides=[2, 2]),
    "long_stride": lambda: conv((2, 16, 100), 16, (3,), strides=[11]),
}
SKINNY = {
    "one_row": lambda: dense(1, 37, 1000),
    "few_rows": lambda: dense(7, 10, 75, residual=True),
    "one_pixel": lambda: conv((2, 96, 1, 1), 4, (1, 1)),
}
LINES = {
    "bottleneck": lambda: bottleneck(64, 128, 32),
    "shortcut": lambda: bottleneck(24, 200, 40, shortcut=True),
    "no_tail": lambda: bottleneck(48, 160, 0),
    "many_tiles": lambda: bottleneck(32, 128, 32, x=("n", 20, 21), sizes=[{"n": 5}, {"n": 1}]),
    "mlp": lambda: mlp(75, 96, 192),
}
FEW_IMAGES = {"x": ("n", 23, 21), "sizes": [{"n": 3}, {"n": 1}]}
LONG_LINES = {
    "bottleneck": lambda: bottleneck(64, 256, 64, **FEW_IMAGES),
    "shortcut": lambda: bottleneck(24, 200, 40, shortcut=True, **FEW_IMAGES),
    "no_tail": lambda: bottleneck(48, 160, 0, **FEW_IMAGES),
    "mlp": lambda: mlp("m", 96, 192, [{"m": 901}, {"m": 1}]),
}
HALOS = {
    "3x3": ALIGNED["3x3"],
    "dilated_1d": ALIGNED["dilated_1d"],
    "unpadded": ALIGNED["unpadded"],
    "few_channels": ALIGNED["few_channels"],
    "odd_channels": ALIGNED["odd_channels"],
    "transposed_wide": ALIGNED["transposed_wide"],
    "long_line": lambda: conv((1, 32, 700), 32, (11,), dilations=[25], pads=[125, 125], residual=True),
    "dilated": lambda: conv((1, 96, 19, 35), 40, (3, 2), dilations=[2, 3], pads=[2, 0, 1, 4]),
    "three_outputs": lambda: conv((1, 64, 21, 18), 3, (3, 3), pads=[1] * 4),
    "deep": lambda: conv((1, 320, 9, 10), 288, (3, 3), pads=[1] * 4),
    "volume": lambda: conv((2, 16, 3, 10, 9), 16, (3, 3, 3), pads=[1] * 6),
    "dynamic_halo": lambda: conv(("n", 32, "h", "w"), 32, (3, 3), residual=True, pads=[1] * 4, sizes=IMAGES),
}
UPSAMPLED = {
    "twice": lambda: upsampled((1, 16, 23, 25), 24, (3, 3), (2, 2), [1] * 4),
    "uneven": lambda: upsampled((2, 8, 17, 16), 8, (3, 5), (4, 3), [1, 2, 0, 4]),
    "one_axis": lambda: upsampled((1, 16, 23, 25), 16, (3, 3), (1, 2), [1] * 4),
    "line": lambda: upsampled((2, 16, 300), 16, (7,), (4,), [3, 3]),
    "dynamic_upsampled": lambda: upsampled(("n", 8, "h", 6), 8, (3, 3), (2, 2), [1] * 4, IMAGES),
}
# These have more tiles than a GPU has multiprocessors.
LARGE = {
    "gelu": lambda: dense(5000, 1544, 264, "Gelu"),
    "residual": lambda: dense(9000, 768, 520, residual=True),
    "dynamic_rows": lambda: dense("m", 384, 64, sizes=[{"m": 40001}, {"m": 3}]),
    "3x3": lambda: conv((9, 64, 57, 55), 64, (3, 3), residual=True, pads=[1] * 4),
    "stem": lambda: conv((4, 3, 224, 200), 64, (7, 7), strides=[2, 2], pads=[3] * 4),
    "batched": lambda: batched((40, 300, 136), (40, 136, 264)),
}
CASES = ALIGNED | UNALIGNED | SKINNY
QUICK = {"ragged", "strided", "stem", "transposed", "odd_depth", "few_rows", "shortcut", "dilated"}


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=slow) for name in names]


@pytest.fixture
def check(cuda, monkeypatch, request):
    """Forces a family. On a GPU, building also holds each of its candidates against the generic tactic."""

    def run(case, tactic, precision, candidate=0):
        on_double = request.config.getoption("--double")
        monkeypatch.setenv("KILN_TACTIC", f"{tactic}:{candidate},map.generic:0" if on_double else tactic)
        model, all_feeds = case()
        others = [
            name
            for name in (
                "gemm.wgmma",
                "gemm.mma",
                "gemm.streaming",
                "gemm.back_to_back",
                "conv.halo",
                "conv.direct",
                "conv.resident",
            )
            if name != tactic
        ]
        engine = kilnrt.build(model, device=cuda, precision=precision, disable=others)
        assert tactic in str(engine.describe())
        for feeds in all_feeds:
            assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), TOLERANCES[precision])
        return engine

    return run


@pytest.mark.parametrize("name", cases(CASES))
def test_tiled(check, name):
    check(CASES[name], "gemm.simt", "fp32")


@pytest.mark.parametrize("name", cases(SKINNY))
def test_skinny(check, name):
    check(SKINNY[name], "gemm.gemv", "fp32")


@pytest.mark.parametrize("name", cases(CASES))
def test_mma(check, name):
    check(CASES[name], "gemm.mma", "fp16")


@pytest.mark.parametrize("name", cases(ALIGNED))
def test_hopper(hopper, check, name):
    check(CASES[name], "gemm.wgmma", "fp16")


@pytest.mark.parametrize("name", cases(HALOS))
def test_halo(hopper, check, name):
    check(HALOS[name], "conv.halo", "fp16")


@slow
@pytest.mark.parametrize("candidate", range(6))
@pytest.mark.parametrize("channels", [32, 192])
def test_halo_over_many_tiles(hopper, check, channels, candidate):
    check(lambda: conv((3, channels, 150, 161), 32, (3, 3), pads=[1] * 4), "conv.halo", "fp16", candidate)


@slow
@pytest.mark.parametrize("tactic", ["gemm.wgmma", "conv.halo"])
@pytest.mark.parametrize("name", UPSAMPLED)
def test_upsampling_is_left_out(hopper, check, name, tactic):
    engine = check(UPSAMPLED[name], tactic, "fp16")
    assert not any("Resize" in str(layer) for layer in engine.describe()["layers"])


@slow
@pytest.mark.parametrize("name", ["twice", "uneven"])
def test_merged_taps_keep_infinities_and_nans(hopper, check, name):
    engine = check(UPSAMPLED[name], "gemm.wgmma", "fp16")
    model, (feeds,) = UPSAMPLED[name]()
    feeds["x"][0, 0, 0, 3], feeds["x"][0, 9, 7, 1], feeds["x"][0, 15, 15, 2] = np.inf, -np.inf, np.nan
    assert_outputs_match(engine.run(feeds), reference(model, feeds), TOLERANCES["fp16"])


@slow
@pytest.mark.parametrize("is_image", [False, True])
def test_blocks_share_weights(hopper, monkeypatch, request, is_image):
    """The last pair of tiles has one that lies wholly beyond the rows."""
    on_double = request.config.getoption("--double")
    rows = 1100 if on_double else 16500
    image = (1, 128, rows // 20, 20)
    model, (feeds,) = conv(image, 256, (3, 3), pads=[1] * 4) if is_image else dense(rows, 256, 1024, residual=True)
    for candidate in range(4):
        monkeypatch.setenv("KILN_TACTIC", f"gemm.wgmma:{candidate},map.generic:0")
        engine = kilnrt.build(model, "cuda", "fp16", disable=["gemm.mma"])
        if "multicast" in str(engine.describe()):
            return assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), TOLERANCES["fp16"])
    pytest.fail("no candidate shares its weights")


@slow
def test_blocks_share_both_the_depth_and_the_weights(hopper, monkeypatch, request):
    rows, columns = (250, 64) if request.config.getoption("--double") else (500, 1280)
    model, all_feeds = dense("m", columns, 6144, residual=True, sizes=[{"m": rows}, {"m": 3}, {"m": rows + 130}])
    shapes = {name: [(1, size), (rows, size), (rows + 130, size)] for name, size in {"x": 6144, "r": columns}.items()}
    for candidate in range(7):
        monkeypatch.setenv("KILN_TACTIC", f"gemm.wgmma:{candidate},map.generic:0")
        engine = kilnrt.build(model, "cuda", "fp16", shapes=shapes, disable=["gemm.mma"])
        if re.search(r"split-K \d, multicast", str(engine.describe())):
            for feeds in all_feeds:
                assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), TOLERANCES["fp16"])
            return
    pytest.fail("no candidate shares both")


@slow
@pytest.mark.parametrize("rounds", [0.7, 1.1, 2.2])
def test_blocks_share_tiles(hopper, monkeypatch, request, rounds):
    multiprocessors = 8 if request.config.getoption("--double") else 132
    rows = int(128 * multiprocessors * rounds) + 2
    model, all_feeds = dense("m", 256, 3072, residual=True, sizes=[{"m": rows}, {"m": 3}, {"m": 130}])
    shapes = {name: [(1, size), (rows, size), (rows, size)] for name, size in {"x": 3072, "r": 256}.items()}
    for candidate in range(7):
        monkeypatch.setenv("KILN_TACTIC", f"gemm.wgmma:{candidate},map.generic:0")
        engine = kilnrt.build(model, "cuda", "fp16", shapes=shapes, disable=["gemm.mma"])
        if "stream-K" in str(engine.describe()):
            for feeds in all_feeds * 2:
                assert_outputs_match(engine.run(feeds), reference(model, feeds), TOLERANCES["fp16"])
            return
    pytest.fail("no candidate shares its tiles")


# Each has its window, its attributes, and the sizes of its images. It is tuned for the first.
PADDED = {
    "atrous": ((3, 3), {"dilations": [20, 20], "pads": [20] * 4}, [(1, 37, 40), (3, 23, 9), (1, 1, 1), (2, 70, 33)]),
    "strided": ((5, 1), {"dilations": [9, 1], "strides": [2, 1], "pads": [50, 0, 7, 0]}, [(1, 31, 45), (2, 3, 70)]),
    "shallow_volume": ((3, 1, 3), {"pads": [1, 0, 1] * 2}, [(1, 2, 27, 28), (2, 1, 20, 30), (1, 5, 3, 4)]),
}


@slow
@pytest.mark.parametrize("name", PADDED)
def test_taps_in_the_padding_are_skipped(hopper, monkeypatch, name):
    window, attributes, images = PADDED[name]
    axes = "ndhw"[: len(window) + 1]
    sizes = [dict(zip(axes, image, strict=True)) for image in images]
    model, all_feeds = conv((axes[0], 512, *axes[1:]), 128, window, sizes=sizes, **attributes)
    bounds = [np.min(images, 0).tolist(), images[0], np.max(images, 0).tolist()]
    shapes = {"x": [(n, 512, *image) for n, *image in bounds]}
    for candidate in range(7):
        monkeypatch.setenv("KILN_TACTIC", f"gemm.wgmma:{candidate},map.generic:0")
        engine = kilnrt.build(model, "cuda", "fp16", shapes=shapes, disable=["gemm.mma", "conv.halo", "conv.direct"])
        if "skips padding" in str(engine.describe()):
            for feeds in all_feeds:
                assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), TOLERANCES["fp16"])
            return
    pytest.fail("no candidate skips the padding")


@slow
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_mma_blocks_share_a_deep_tile(cuda, monkeypatch, precision):
    monkeypatch.setenv("KILN_CUDA_AS", "sm_80")
    model, all_feeds = dense("m", 40, 9216, residual=True, sizes=[{"m": 30}, {"m": 1}, {"m": 70}])
    shapes = {name: [(1, size), (30, size), (70, size)] for name, size in {"x": 9216, "r": 40}.items()}
    for candidate in range(8):
        monkeypatch.setenv("KILN_TACTIC", f"gemm.mma:{candidate},map.generic:0")
        engine = kilnrt.build(model, cuda, precision, shapes=shapes, disable=["gemm.streaming"])
        if "split-K" in str(engine.describe()):
            for feeds in all_feeds * 2:
                assert_outputs_match(engine.run(feeds), reference(model, feeds), TOLERANCES[precision])
            return
    pytest.fail("no candidate shares its tiles")


@slow
@pytest.mark.parametrize("name", ["ragged", "3x3"])
def test_fp8_as_on_ada(hopper, monkeypatch, name):
    """The CPU rounds to the same codes, so only the sums may differ."""
    monkeypatch.setenv("KILN_CUDA_AS", "sm_89")
    monkeypatch.setenv("KILN_TACTIC", "gemm.mma:0")
    model, (feeds,) = {"ragged": dense(77, 48, 208, residual=True), "3x3": CASES["3x3"]()}[name]
    options = {"calibration": [feeds], "unquantized_precision": "fp32", "disable": ["fp16-fallback"]}
    on_gpu, on_cpu = (kilnrt.build(model, device, "fp8", **options) for device in ("cuda", "cpu"))
    products = [layer for layer in on_gpu.describe()["layers"] if layer["tactic"] == "gemm.mma"]
    assert [layer["inputs"][0]["dtype"] for layer in products] == ["float8_e4m3fn"]
    assert_outputs_match(on_gpu.run(feeds, check=True), on_cpu.run(feeds), 1e-3)


@pytest.mark.parametrize("name", cases(LINES))
def test_line(hopper, check, name):
    check(LINES[name], "gemm.back_to_back", "fp16")


@slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
@pytest.mark.parametrize(("stride", "own", "other"), [(1, 16, 80), (2, 256, 128)])
def test_mma_adds_two_products(check, monkeypatch, stride, own, other, arch):
    monkeypatch.setenv("KILN_CUDA_AS", arch)
    layers = check(lambda: summed(stride, own, other), "gemm.mma", "fp16").describe()["layers"]
    assert [layer["kind"] for layer in layers if layer["tactic"] == "gemm.mma"] == ["chain"]


@slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
@pytest.mark.parametrize(
    "name", ["shortcut", "mlp", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("bottleneck", "no_tail"))]
)
def test_line_of_many_rows(hopper, monkeypatch, request, name, arch):
    """Only with many rows are layers joined on mma.sync, and are the weights resident on wgmma."""
    monkeypatch.setenv("KILN_CUDA_AS", arch)
    on_double = request.config.getoption("--double")
    monkeypatch.setenv("KILN_TACTIC", "gemm.back_to_back" + ":0,map.generic:0,gemm.mma:0" * on_double)
    model, all_feeds = LONG_LINES[name]()
    usual, axis = 4 if on_double else 200, int(name == "mlp")
    shapes = {
        key: [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (1, *[usual * 240**axis] * 2)]
        for key, x in all_feeds[0].items()
    }
    engine = kilnrt.build(model, "cuda", "fp16", shapes=shapes)
    assert "gemm.back_to_back" in [layer["tactic"] for layer in engine.describe()["layers"]]
    for feeds in all_feeds:
        assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), TOLERANCES["fp16"])


@slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
@pytest.mark.parametrize("name", ["ragged", "batched", "3x3", "stem", "odd_depth", "left_across", "dynamic_images"])
def test_mma_as_an_older_gpu(check, monkeypatch, name, arch):
    monkeypatch.setenv("KILN_CUDA_AS", arch)
    check(CASES[name], "gemm.mma", "fp16", candidate=1)


@slow
@pytest.mark.parametrize("tactic", ["gemm.mma", "gemm.wgmma"])
@pytest.mark.parametrize("precision", ["bf16", "tf32"])
@pytest.mark.parametrize("name", ["ragged", "heads", "3x3"])
def test_other_precisions(hopper, check, name, precision, tactic):
    check(CASES[name], tactic, precision, candidate=1)


@slow
@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_halo_in_other_precisions(hopper, check, precision):
    check(HALOS["dilated"], "conv.halo", precision)


@slow
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_halo_is_exact_on_integers(hopper, check, dtype):
    check(lambda: requantised("ConvInteger", (2, 64, 9, 11), (48, 64, 3, 3), dtype, pads=[1] * 4), "conv.halo", "fp32")


@pytest.mark.parametrize("tactic", ["gemm.mma", "gemm.wgmma"])
@pytest.mark.parametrize("dtype", [pytest.param(np.int8, marks=slow), np.uint8])
def test_integers_are_exact(hopper, check, dtype, tactic):
    check(lambda: requantised("MatMulInteger", (70, 208), (208, 128), dtype), tactic, "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["gemm.mma", "gemm.wgmma"])
@pytest.mark.parametrize("name", LARGE)
def test_many_tiles(hopper, check, name, tactic):
    check(LARGE[name], tactic, "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", ["gemm.mma", "gemm.wgmma"])
@pytest.mark.parametrize("offset", [1, 2])
def test_unaligned_buffers(hopper, monkeypatch, tactic, offset):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("KILN_TACTIC", tactic)
    model, (feeds,) = CASES["ragged"]()
    expected = reference(model, feeds)["y"]
    engine = kilnrt.build(model, "cuda", "fp16", types=dict.fromkeys("xry", np.float16))

    def shifted(array):
        flat = np.concatenate([np.zeros(offset), array.ravel()])
        return torch.tensor(flat, dtype=torch.float16, device="cuda")[offset:].view(array.shape)

    y = shifted(0 * expected)
    engine.run({name: shifted(array) for name, array in feeds.items()}, {"y": y})
    assert_outputs_match({"y": y.float().cpu().numpy()}, {"y": expected}, TOLERANCES["fp16"])
