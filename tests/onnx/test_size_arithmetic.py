"""Arithmetic on sizes gives what the same arithmetic on data gives, and sizes that make no sense are refused."""

import numpy as np
import pytest
from helpers import check_model, make_model, node, noise
from onnx import helper

import kilnrt


def cast(x, y, dtype):
    return node("Cast", x, y, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def size_model(nodes, dtype, shape, **constants):
    """The nodes read "n", the first size of x in `dtype`, and constants of that type."""
    first = [node("Shape", "x", "size", end=1), cast("size", "n", dtype)]
    constants = {name: np.array([value]).astype(dtype) for name, value in constants.items()}
    return make_model(first + nodes, {"x": shape}, constants=constants)


def run_for_size(model, size, device="cpu"):
    return kilnrt.build(model, device=device).run({"x": np.zeros((size, 0), np.float32)})["y"]


HASH = [node("Mul", "n a", "product"), node("Add", "product b", "hash"), node("Mod", "hash c", "rest")]


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_a_hash_of_a_size_wraps(device, dtype, is_static):
    size, factor = 70_001, np.iinfo(dtype).max // 3 * 2 + 1
    shape = [size if is_static else "n", 0]
    model = size_model([*HASH, cast("rest", "y", np.int64)], dtype, shape, a=factor, b=11, c=101)
    assert run_for_size(model, size, device) == (np.array([size]).astype(dtype) * dtype(factor) + dtype(11)) % dtype(
        101
    )


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ([node("Mul", "n n", "z")], 70_001**2 - 2**32),
        ([node("Add", "n a", "z")], 70_001 + 2**31 - 1 - 2**32),
        ([node("Add", "n a", "sum"), node("Less", "sum n", "z")], 1),
        ([node("Concat", "n n", "both", axis=0), node("ReduceProd", "both", "z")], 70_001**2 - 2**32),
    ],
)
def test_int32_sizes_wrap_before_they_are_widened(device, nodes, wanted):
    model = size_model([*nodes, cast("z", "y", np.int64)], np.int32, ["n", 0], a=2**31 - 1)
    assert run_for_size(model, 70_001, device) == wanted


def test_a_wrapped_size_can_shape_a_tensor(device):
    nodes = [*HASH, cast("rest", "shape", np.int64), node("ConstantOfShape", "shape")]
    check_model(size_model(nodes, np.int32, ["n"], a=1103515245, b=12345, c=100), {"x": noise(5)}, device)


def test_int32_sizes_stay_on_the_host_and_are_refused_past_their_range():
    nodes = [node("Mul", "n a", "count"), cast("count", "shape", np.int64), node("ConstantOfShape", "shape")]
    engine = kilnrt.build(size_model(nodes, np.int32, ["n", 0], a=4), device="cpu")
    assert [layer["kind"] for layer in engine.describe()["layers"]] == ["map"]
    assert engine.run({"x": np.zeros((3, 0), np.float32)})["y"].shape == (12,)
    with pytest.raises(kilnrt.Error, match=r"\(Mul\).*int32"):
        engine.run({"x": np.zeros((2**30 + 3, 0), np.float32)})


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"), [(np.float32, 1_000_003, 0), (np.float32, 1, 2**24), (np.float16, 1, 0)]
)
def test_float_arithmetic_on_a_size_rounds(device, dtype, factor, offset):
    nodes = [node("Mul", "n a", "product"), node("Add", "product b", "sum"), cast("sum", "y", np.int64)]
    model = size_model(nodes, dtype, ["n", 0], a=factor, b=offset)
    assert run_for_size(model, 4099, device) == int(dtype(4099) * dtype(factor) + dtype(offset))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("size", [0, "n"])
@pytest.mark.parametrize("last", [0, 1])
def test_the_position_of_an_extreme_of_nothing_is_refused(device, op, size, last):
    model = make_model([node(op, "x", axis=1, select_last_index=last)], {"x": [2, size]})
    with pytest.raises(kilnrt.Error, match=f"{op}.*empty axis"):
        kilnrt.build(model, device=device).run({"x": noise(2, 0)})


def test_no_rows_have_no_positions(device):
    check_model(make_model([node("ArgMax", "x", axis=1)], {"x": ["n", "m"]}), {"x": noise(0, 3)}, device)


@pytest.mark.parametrize(
    "first",
    [
        [node("Greater", "n two", "large"), node("Where", "large minus_one n", "first")],
        [node("Greater", "n two", "large"), node("Where", "large zero n", "first")],
        [node("Sub", "four n", "first")],
        [node("Neg", "n", "negated"), node("Max", "negated minus_one", "first")],
        [node("Neg", "n", "negated"), node("Div", "negated n", "first")],
    ],
)
def test_reshape_takes_computed_codes(device, first):
    nodes = [*first, node("Concat", "first two", "shape", axis=0), node("Reshape", "x shape")]
    model = size_model(nodes, np.int64, ["n", 2], minus_one=-1, zero=0, two=2, four=4)
    check_model(model, {"x": noise(5, 2)}, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("limit", [-1, 0, 1])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_range_with_a_step_of_zero_is_refused(device, dtype, limit, is_constant):
    given = {"start": dtype(0), "limit": dtype(limit), "step": dtype(0)}
    feeds = {"limit": given.pop("limit")} | ({} if is_constant else {"step": given.pop("step")})
    model = make_model([node("Range", "start limit step", name="steps")], feeds, constants=given)
    with pytest.raises(kilnrt.Error, match=r"steps.*Range.*step must differ from zero"):
        kilnrt.build(model, device=device).run(feeds)


@pytest.mark.parametrize("limit", [np.inf, np.nan, 1e30])
def test_a_range_without_end_is_refused(device, limit):
    feeds = {"start": np.float32(0), "limit": np.float32(limit), "step": np.float32(1)}
    with pytest.raises(kilnrt.Error, match=r"Range.*finite length"):
        kilnrt.build(make_model([node("Range", "start limit step")], feeds), device=device).run(feeds)


def test_a_range_may_span_more_than_its_type_holds(device):
    feeds = {"start": np.int32(-(2**31)), "limit": np.int32(2**31 - 1), "step": np.int32(2**30)}
    engine = kilnrt.build(make_model([node("Range", "start limit step")], feeds), device=device)
    assert engine.run(feeds)["y"].tolist() == [-(2**31), -(2**30), 0, 2**30]


def test_many_selections_in_a_row(device):
    nodes = [node("Identity", "x", "x0")]
    for i in range(100):
        nodes += [node("Greater", f"x{i} least", f"keep{i}"), node("Compress", f"x{i} keep{i}", f"kept{i}", axis=0)]
        nodes.append(node("Sub", f"kept{i} step", f"x{i + 1}"))
    model = make_model(nodes, {"x": ["n"]}, constants={"least": np.float32(-1), "step": np.float32(1 / 64)})
    check_model(model, {"x": noise(50)}, device)
