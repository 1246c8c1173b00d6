"""What the onnx package's cases leave out: combinations of attributes, dynamic sizes and old opsets."""

import itertools

import numpy as np
import onnx
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import kilnrt

END = np.iinfo(np.int64).max


def check_sizes(model, all_feeds, device, tolerance=1e-5):
    engine = kilnrt.build(model, device=device)
    for feeds in all_feeds:
        assert_outputs_match(engine.run(feeds), reference(model, feeds), tolerance)
    return engine


def check_variants(op, variants, shapes, device, opset=21):
    """One engine with a node for each (constant operands, attributes), run on each shape of its first input."""
    nodes, constants = [], {}
    for i, (operands, attributes) in enumerate(variants):
        names = ["" if operand is None else f"c{i}_{j}" for j, operand in enumerate(operands)]
        constants |= {name: operand for name, operand in zip(names, operands) if name}
        nodes.append(node(op, ["x", *names], [f"{i}: {attributes}"], **attributes))
    declared = [sizes[0] if len(set(sizes)) == 1 else f"size{axis}" for axis, sizes in enumerate(zip(*shapes))]
    model = make_model(nodes, {"x": declared}, [each.output[0] for each in nodes], constants, opset)
    check_sizes(model, [{"x": noise(*shape)} for shape in shapes], device)


def combinations(**choices):
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def test_slice_clamps_to_dynamic_sizes(device):
    bounds = itertools.product([0, 2, -3, END, -END], [0, 3, -1, 2**31 - 1, -END], [1, 2, -1, -3])
    variants = [([[start], [end], [0], [step]], {}) for start, end, step in bounds if step > 0 or end < 2**31 - 1]
    check_variants("Slice", variants, [(0, 2), (1, 2), (4, 2), (7, 2)], device)


def test_pad(device):
    pads = [[2, 1, 1, 2], [0, -1, 1, 1], [-1, 0, -1, 2]]
    variants = [([each], {"mode": mode}) for each in pads for mode in ("constant", "reflect", "edge", "wrap")]
    check_variants("Pad", variants, [(4, 5), (7, 4)], device)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode, device):
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] if mode == "nearest" else ["floor"]
    attributes = combinations(mode=[mode], coordinate_transformation_mode=transforms, nearest_mode=roundings)
    scales = [np.float32([1, 1, 2, 3]), np.float32([1, 1, 0.5, 1.7])]
    check_variants("Resize", [([None, s], a) for s in scales for a in attributes], [(1, 2, 4, 5), (2, 2, 7, 3)], device)


def test_resize_with_antialiasing(device):
    variants = [
        ([None, None, [1, 2, 3, 4]], {"mode": mode, "antialias": 1, "exclude_outside": 1})
        for mode in ("linear", "cubic")
    ]
    check_variants("Resize", variants, [(1, 2, 11, 9), (1, 2, 20, 3)], device)


def test_old_resize(device):
    variants = [
        ([np.float32([1, 1, *scales])], {"mode": mode})
        for scales in ([2, 1.5], [0.6, 0.5])
        for mode in ("nearest", "linear")
    ]
    check_variants("Resize", variants, [(1, 2, 4, 5), (1, 2, 7, 8)], device, opset=10)


PADDINGS = [{"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}]


@pytest.mark.parametrize(
    ("op", "extra"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {"p": 3})],
)
def test_pools(op, extra, device):
    windows = [{"kernel_shape": [3, 2], "strides": [2, 2]} | padding for padding in PADDINGS]
    windows += [
        windows[0] | {"ceil_mode": 1},
        windows[0] | {"dilations": [2, 1]},
        {"kernel_shape": [6, 6], "pads": [2] * 4},
    ]
    check_variants(op, [([], window | extra) for window in windows], [(1, 3, 6, 7), (2, 3, 9, 6)], device)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order, device):
    pool = node("MaxPool", "x", "y at", kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], storage_order=order)
    check_sizes(make_model([pool], {"x": ["n", 3, "h", 5]}), [{"x": noise(2, 3, 6, 5).round()}], device)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolution_padding(op, device):
    variants = [([noise(4, 2, 3, 4), noise(4)], {"strides": [2, 3], "group": 2} | padding) for padding in PADDINGS]
    check_variants(op, variants, [(1, 4, 6, 7), (2, 4, 9, 5)], device)


def test_integer_products_with_zero_points(device):
    random = np.random.default_rng(0)
    constants = {"w": random.integers(0, 256, (6, 2, 3, 3), np.uint8), "m": random.integers(-128, 128, (7, 5), np.int8)}
    constants |= {"zx": np.uint8(131), "zw": np.uint8(7), "zm": np.int8(-3)}
    nodes = [node("ConvInteger", "x w zx zw", "a", group=2, pads=[1, 2, 0, 1]), node("MatMulInteger", "x m zx zm", "b")]
    model = make_model(nodes, {"x": (np.uint8, ["n", 4, 6, 7])}, "a b", constants)
    feeds = {"x": random.integers(0, 256, (2, 4, 6, 7), np.uint8)}
    expected = dict(zip("ab", ReferenceEvaluator(model).run(None, feeds)))
    assert_outputs_match(kilnrt.build(model, device=device).run(feeds), expected)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,kj->ik", [(3, 3, 2), (4, 2)]),
        ("ab,cd->ca", [(2, 3), (4, 5)]),
        ("Ba,aA", [(2, 3), (3, 4)]),
        ("ij,ij->", [(2, 1), (2, 3)]),
    ],
)
def test_einsum(equation, shapes, device):
    feeds = {f"x{i}": noise(*shape, seed=i) for i, shape in enumerate(shapes)}
    engine = kilnrt.build(make_model([node("Einsum", list(feeds), equation=equation)], feeds), device=device)
    assert_outputs_match(engine.run(feeds), {"y": np.asarray(np.einsum(equation, *feeds.values()))})


def test_grid_sample(device):
    attributes = combinations(
        mode=["linear", "nearest", "cubic"], padding_mode=["zeros", "border", "reflection"], align_corners=[0, 1]
    )
    # ONNX Runtime also moves a cubic sample's center inside, which PyTorch and the specification do not.
    spread = [0.3 if (each["mode"], each["padding_mode"]) == ("cubic", "border") else 1.5 for each in attributes]
    variants = [
        ([(noise(2, 3, 4, 2) * width).clip(-3 * width, 3 * width)], each) for each, width in zip(attributes, spread)
    ]
    check_variants("GridSample", variants, [(2, 3, 5, 6), (2, 3, 2, 9)], device)


def test_regions(device):
    regions = np.float32([[0, 0, 9, 7], [2.3, 1.2, 4.1, 12], [-3, -2, 2, 2], [5, 5, 5, 5]])
    images = np.int64([1, 0, 1, 0])
    attributes = combinations(
        sampling_ratio=[0, 2],
        coordinate_transformation_mode=["half_pixel", "output_half_pixel"],
        output_height=[3],
        output_width=[2],
        spatial_scale=[0.75],
    )
    shapes = [(2, 3, 8, 9), (2, 3, 5, 4)]
    check_variants("RoiAlign", [([regions, images], each) for each in attributes], shapes, device)
    numbered = np.column_stack([images, regions]).astype(np.float32)
    check_variants("MaxRoiPool", [([numbered], {"pooled_shape": [3, 2], "spatial_scale": 0.75})], shapes, device)


@pytest.mark.parametrize("length", [1031, 1200, 2**15])
def test_long_fourier_transforms(length, device):
    x = noise(2, length, 1)
    nodes = [node("DFT", "x", "spectrum", onesided=1), node("DFT", "spectrum length", "back", onesided=1, inverse=1)]
    outputs = kilnrt.build(make_model(nodes, {"x": x}, "spectrum back", {"length": length}), device=device).run(
        {"x": x}
    )
    spectrum = np.fft.rfft(x, axis=1)
    expected = np.concatenate([spectrum.real, spectrum.imag], 2).astype(np.float32)
    assert_outputs_match(outputs, {"spectrum": expected, "back": x})


def test_determinants(device):
    x = noise(3, 6, 6)
    x[1, 4] = 0
    check_sizes(make_model([node("Det", "x")], {"x": ["b", "n", "n"]}), [{"x": x}, {"x": noise(1, 1, 1)}], device)


@pytest.mark.parametrize("attributes", combinations(axis=[None, 0, 1], sorted=[0, 1]), ids=str)
def test_unique(attributes, device):
    model = make_model([node("Unique", "x", "y first inverse counts", **attributes)], {"x": ["a", "b"]})
    check_sizes(model, [{"x": np.float32(noise(*shape) > 0.5)} for shape in [(30, 5), (3, 20)]], device)


@pytest.mark.parametrize(
    "code",
    [
        TensorProto.FLOAT16,
        TensorProto.BFLOAT16,
        TensorProto.FLOAT8E4M3FN,
        TensorProto.FLOAT8E5M2FNUZ,
        TensorProto.FLOAT8E8M0,
    ],
)
def test_bitcast_of_narrow_floats(code, device):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    bits = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        bits = bits[~np.isnan(bits.view(dtype))]
    nodes = [
        node("BitCast", "bits", "floats", to=code),
        node("BitCast", "x", to=helper.np_dtype_to_tensor_dtype(bits.dtype)),
    ]
    feeds = {"bits": bits, "x": bits.view(dtype)}
    outputs = kilnrt.build(make_model(nodes, feeds, "floats y", opset=26), device=device).run(feeds)
    np.testing.assert_array_equal(outputs["floats"].view(bits.dtype), bits)
    np.testing.assert_array_equal(outputs["y"], bits)


BLOCK_FORMATS = (
    "q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4"
)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")
@pytest.mark.parametrize("name", BLOCK_FORMATS.split())
def test_block_formats(name, device):
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[f"gguf:{name}"]]
    feeds = {"x": np.random.default_rng(0).integers(0, 256, 40 * size, np.uint8)}
    model = make_model([node("DequantizePacked", "x", format=f"gguf:{name}", shape=[40, elements])], feeds, opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(kilnrt.build(model, device=device).run(feeds)["y"], expected, rtol=1e-6)


def test_shape_arithmetic_through_floats_needs_no_run():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=TensorProto.FLOAT),
        node("Mul", "real scales", "scaled"),
        node("Div", "scaled divisors", "divided"),
        node("Ceil", "divided", "whole"),
        node("Cast", "whole", "sizes", to=TensorProto.INT64),
        node("Resize", ["x", "", "", "sizes"]),
    ]
    constants = {"scales": np.float32([1, 1.5]), "divisors": np.float32([3, 1])}
    engine = check_sizes(make_model(nodes, {"x": ["h", "w"]}, constants=constants), [{"x": noise(7, 5)}], "cpu")
    buffer = np.empty((2, 5), np.float32)  # an output whose size depends on data cannot be given a buffer
    assert engine.run({"x": noise(6, 3)}, {"y": buffer})["y"] is buffer


# ---- Random numbers ----


def test_random_distributions(device):
    count = 20000
    nodes = [
        node("RandomUniform", [], "uniform", shape=[count], low=-1.0, high=3.0),
        node("RandomNormalLike", "x", "normal", mean=2.0, scale=3.0),
        node("Bernoulli", "x", "coins"),
        node("Multinomial", "logits", "classes", sample_size=count),
    ]
    model = make_model(
        nodes, {"x": ["n"]}, "uniform normal coins classes", {"logits": np.float32([[0, -np.inf, np.log(3)]])}
    )
    y = kilnrt.build(model, device=device).run({"x": np.full(count, 0.2, np.float32)})
    assert y["uniform"].min() >= -1 and y["uniform"].max() < 3
    np.testing.assert_allclose(np.histogram(y["uniform"], 4)[0] / count, 0.25, atol=0.015)
    np.testing.assert_allclose([y["normal"].mean(), y["normal"].std()], [2, 3], atol=0.08)
    np.testing.assert_allclose(y["coins"].mean(), 0.2, atol=0.015)
    np.testing.assert_allclose(np.bincount(y["classes"][0]) / count, [0.25, 0, 0.75], atol=0.015)
    assert abs(np.corrcoef(y["uniform"], y["normal"])[0, 1]) < 0.03


def subgraph(nodes, inputs, outputs):
    names = ([helper.make_empty_tensor_value_info(name) for name in each.split()] for each in (inputs, outputs))
    return helper.make_graph(nodes, "body", *names)


def test_random_numbers_change_with_runs_and_iterations_and_follow_the_seed(device):
    def draws(seed, device):
        body = subgraph([node("RandomUniform", [], "draw", shape=[4], seed=seed)], "i go", "go draw")
        context = kilnrt.Context(
            kilnrt.build(make_model([node("Loop", ["n", ""], body=body)], {}, constants={"n": 3}), device)
        )
        return np.stack([context.run({})["y"] for _ in range(3)])

    first = draws(1.0, device)
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(first, draws(1.0, "cpu"))
    assert not np.isin(first, draws(2.0, device)).any()


# ---- Control flow and sequences ----


def test_branches_that_differ_in_rank(device):
    """PyTorch's squeeze of a dynamic axis."""
    then, otherwise = subgraph([node("Squeeze", "x zero", "a")], "", "a"), subgraph([node("Neg", "x", "b")], "", "b")
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Equal", "rows one", "is_one"),
        node("If", "is_one", "either", then_branch=then, else_branch=otherwise),
        node("Softmax", "either", "weights", axis=0),
        node("Flatten", "weights"),
    ]
    model = make_model(nodes, {"x": ["n", 3]}, constants={"zero": [0], "one": [1]})
    check_sizes(model, [{"x": noise(1, 3)}, {"x": noise(4, 3)}], device)
    engine = kilnrt.build(make_model(nodes[:3], {"x": ["n", 3]}, constants={"zero": [0], "one": [1]}), device)
    assert engine.run({"x": noise(2, 3)})["either"].shape == (2, 3)
    with pytest.raises(kilnrt.Error, match="differ in rank"):
        engine.run({"x": noise(1, 3)})


def test_an_invalid_branch_fails_only_the_runs_that_take_it(device):
    then, otherwise = subgraph([node("MatMul", "x x", "a")], "", "a"), subgraph([node("Neg", "x", "b")], "", "b")
    feeds = {"x": noise(2, 3), "which": np.array(False)}
    engine = kilnrt.build(make_model([node("If", "which", then_branch=then, else_branch=otherwise)], feeds), device)
    np.testing.assert_array_equal(engine.run(feeds)["y"], -feeds["x"])
    with pytest.raises(kilnrt.Error, match=r"then branch is invalid.*inner sizes"):
        engine.run(feeds | {"which": np.array(True)})


@pytest.mark.parametrize("split", [None, 2, "sizes"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sequences_of_dynamic_length(split, axis, device):
    nodes = [
        node("SplitToSequence", ["x", "split" if split else ""], "parts", axis=axis),
        node("SequenceAt", "parts last", "tail"),
        node("SequenceInsert", "parts x first", "longer"),
        node("SequenceErase", "longer", "shorter"),
        node("SequenceLength", "shorter", "length"),
        node("ConcatFromSequence", "shorter", axis=axis),
    ]
    constants = {"last": -1, "first": 0} | ({"split": 2} if split == 2 else {})
    extra = {"split": (np.int64, ["parts"])} if split == "sizes" else {}
    model = make_model(nodes, {"x": ["a", "b"]} | extra, "tail length y", constants)
    sizes = {5: [1, 3, 1], 3: [1, 2]}
    check_sizes(model, [{"x": noise(n, n)} | {name: np.int64(sizes[n]) for name in extra} for n in sizes], device)


def test_a_sequence_input_whose_shapes_claim_too_much(device):
    model = onnx.ModelProto.FromString(make_model([node("SequenceAt", "s at")], {}, constants={"at": 0}))
    model.graph.input.append(helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, [None]))
    engine, shapes = kilnrt.build(model, device), np.int64([[3] + [-1] * 15])
    np.testing.assert_array_equal(engine.run({"s": noise(3), "s.shapes": shapes})["y"], noise(3))
    with pytest.raises(kilnrt.Error, match="more elements than its data has"):
        engine.run({"s": noise(2), "s.shapes": shapes})


def test_old_scan_with_lengths(device):
    body = subgraph([node("Add", "sum item", "next"), node("Neg", "next", "each")], "sum item", "next each")
    scan = node("Scan", "lengths first x", "total all", body=body, num_scan_inputs=1, directions=[1])
    feeds = {"lengths": np.int64([3, 1]), "first": noise(2, 4), "x": noise(2, 3, 4)}
    y = kilnrt.build(make_model([scan], feeds, opset=8), device).run(feeds)
    for item, length in enumerate(feeds["lengths"]):
        sums = feeds["first"][item] + feeds["x"][item, :length][::-1].cumsum(0)
        np.testing.assert_allclose(y["total"][item], sums[-1], atol=1e-6)
        np.testing.assert_allclose(y["all"][item], np.pad(-sums, [(0, 3 - length), (0, 0)]), atol=1e-6)


@pytest.mark.parametrize("bounds", ["one end", "one last", "far end"])
def test_a_long_chain_of_slices_of_a_dynamic_axis(bounds, device):
    nodes = [node("Slice", f"x{i} {bounds}", f"x{i + 1}") for i in range(30)]
    model = make_model(nodes, {"x0": ["n"]}, constants={"one": [1], "last": [-1], "far": [-50], "end": [END]})
    check_sizes(model, [{"x0": noise(n)} for n in (100, 7, 61)], device)


def test_repeated_differences_along_a_dynamic_axis(device):
    nodes = []
    for i in range(8):
        later, earlier = node("Slice", f"x{i} one end", f"later{i}"), node("Slice", f"x{i} zero last", f"earlier{i}")
        nodes += [later, earlier, node("Sub", f"later{i} earlier{i}", f"x{i + 1}")]
    model = make_model(nodes, {"x0": ["n"]}, constants={"zero": [0], "one": [1], "last": [-1], "end": [END]})
    check_sizes(model, [{"x0": noise(n)} for n in (20, 3, 9)], device)


def test_a_size_may_grow_past_64_bits_as_a_float(device):
    nodes = [node("Shape", "x", "size"), node("Cast", "size", "f0", to=TensorProto.FLOAT)]
    nodes += [node("Mul", f"f{i} million", f"f{i + 1}") for i in range(4)]
    model = make_model([*nodes, node("Less", "million f4")], {"x": ["n"]}, constants={"million": np.float32(1e6)})
    check_sizes(model, [{"x": noise(n)} for n in (0, 3)], device)


@pytest.mark.parametrize(
    ("operator", "x"),
    [
        (node("ReduceMean", "x"), np.int32([2**30 + 5, 2**30 + 7])),
        (node("LpNormalization", "x"), np.float32([[1, np.nan, 2], [0, 0, 0]])),
        (node("Pad", ["x", "none", "", "none"]), np.float32([1, 2])),
    ],
    ids=["a mean whose sum wraps", "a norm of NaN", "no axes to pad"],
)
def test_edge_values(operator, x, device):
    check_sizes(make_model([operator], {"x": x}, constants={"none": np.int64([])}), [{"x": x}], device)


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        (node("MatMul", "x bytes"), "one type, but they are int32 and int8"),
        (node("ScatterElements", "x x bytes"), "one type, but they are int32 and int8"),
        (node("Gather", "x yes"), "indices must be integers, but are bool"),
        (node("Cast", "x"), 'attribute "to" is missing'),
        (node("SplitToSequence", "x one"), "the sum of the parts"),
        (node("Tile", "x huge"), "a size overflows"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_an_invalid_node_is_refused_by_name(operator, words):
    constants = {"bytes": np.ones((2, 2), np.int8), "yes": [True], "one": [1], "huge": [END, END]}
    with pytest.raises(kilnrt.Error, match=rf'^node "y" \({operator.op_type}\): .*{words}'):
        kilnrt.build(make_model([operator], {"x": (np.int32, [2, 2])}, constants=constants), "cpu")
