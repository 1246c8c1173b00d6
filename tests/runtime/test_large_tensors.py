"""Tensors of more than 2^31 elements, and the caller's own kinds of memory, on a real GPU."""

import numpy as np
import pytest
from helpers import make_model, node, noise

import kilnrt

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ROWS, COLUMNS = 2**16 + 3, 2**15 + 1
NEEDED_BYTES = 24 << 30


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if module.cuda.mem_get_info()[0] < NEEDED_BYTES:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield module
    module.cuda.empty_cache()


def run(torch, model, x, y_shape, y_type, **options):
    y = torch.empty(y_shape, dtype=y_type, device="cuda")
    kilnrt.build(model, "cuda", **options).run({"x": x}, {"y": y})
    return y


@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), ("rows", "columns")], ids=["static", "dynamic"])
@pytest.mark.parametrize("operation", ["map", "transpose", "rows", "columns", "everything"])
def test_more_than_2_to_the_31_elements(torch, operation, shape):
    x = torch.randint(0, 100, (ROWS, COLUMNS), dtype=torch.uint8, device="cuda")
    x[-1, -1], x[-2, 5] = 120, 110
    nodes, expected = {
        "map": lambda: ([node("Add", "x x")], x + x),
        "transpose": lambda: ([node("Transpose", "x")], x.T),
        "rows": lambda: ([node("ReduceMax", "x", axes=[1], keepdims=0)], x.amax(1)),
        "columns": lambda: ([node("ReduceMax", "x", axes=[0], keepdims=0)], x.amax(0)),
        "everything": lambda: ([node("ReduceMax", "x", keepdims=0)], x.max()),
    }[operation]()
    y = run(torch, make_model(nodes, {"x": (np.uint8, shape)}, opset=17), x, expected.shape, torch.uint8)
    assert torch.equal(y, expected)


@pytest.mark.parametrize("shape", [(1, 16, 24, 160, 160), (1, 8, 1030, 512, 512)], ids=["24x160x160x16", "over 2^31"])
def test_conv3d(torch, shape):
    channels, depth = shape[1:3]
    weights = (noise(channels, channels, 3, 3, 3) / 16).astype(np.float16)
    model = make_model([node("Conv", "x w", pads=[1] * 6)], {"x": (np.float16, shape)}, constants={"w": weights})
    x = torch.randn(shape, dtype=torch.float16, device="cuda")
    y = run(torch, model, x, shape, torch.float16, precision="fp16")
    for first in (0, depth // 2, depth - 3):
        low, high = max(first - 1, 0), min(first + 4, depth)
        slab = torch.nn.functional.conv3d(x[:, :, low:high].double(), torch.tensor(weights).cuda().double(), padding=1)
        expected = slab[:, :, first - low : first - low + 3]
        assert (y[:, :, first : first + 3] - expected).norm() < 1e-3 * expected.norm()


def test_pinned_memory_is_accepted_as_device_memory_and_pageable_memory_is_not(torch):
    engine = kilnrt.build(make_model([node("Neg", "x")], {"x": (64,)}), "cuda")
    context = kilnrt.Context(engine)._native
    x, y = torch.randn(64).pin_memory(), torch.empty(64).pin_memory()
    context.bind("x", x.data_ptr(), x.nbytes, True)
    context.bind("y", y.data_ptr(), y.nbytes, True)
    context.run()
    assert torch.equal(y, -x)
    with pytest.raises(kilnrt.Error, match=r'output "y".*ordinary host memory'):
        context.bind("y", torch.empty(64).data_ptr(), y.nbytes, True)

    address = engine._native.allocate(y.nbytes)
    with pytest.raises(kilnrt.Error, match=r'output "y".*its allocation ends after'):
        context.bind("y", address, 1 << 30, True)
    context.bind("y", address, y.nbytes, True)
    engine._native.free(address)
    with pytest.raises(kilnrt.Error, match=r'output "y".*has been freed'):
        context.run()
