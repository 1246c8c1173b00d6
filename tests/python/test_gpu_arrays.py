"""Arrays of PyTorch, CuPy and JAX on the GPU: no copies, and the right order on the caller's stream."""

import numpy as np
import pytest
from helpers import make_model, node, noise

import kilnrt

pytestmark = pytest.mark.gpu
SIZE = 1 << 16
BUSY_CYCLES = 50_000_000


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def double():
    return kilnrt.build(make_model([node("Add", "x x")], {"x": ["n"]}), "cuda")


def test_in_and_out_without_copies(torch, double):
    x = torch.randn(SIZE, device="cuda", requires_grad=True)
    result = double.run({"x": x})["y"]
    y = torch.from_dlpack(result)
    assert y.data_ptr() == torch.from_dlpack(result).data_ptr()
    np.testing.assert_array_equal(result, 2 * x.detach().cpu())
    del result
    assert torch.equal(y, 2 * x)
    assert double.run({"x": x}, outputs={"y": y.zero_()})["y"] is y
    assert torch.equal(y, 2 * x)


def test_run_waits_for_the_producer(torch, double):
    x = torch.zeros(SIZE, device="cuda")
    y = torch.zeros_like(x)
    double.run({"x": x}, {"y": y})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        double.run({"x": x.fill_(3)}, {"y": y})
        assert (y == 6).all()


def test_enqueue_keeps_the_order_of_a_stream(torch, double):
    context, stream = kilnrt.Context(double), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, y = torch.zeros(2, SIZE, device="cuda")
        for value in range(1, 4):
            torch.cuda._sleep(BUSY_CYCLES)
            context.enqueue({"x": x.fill_(value)}, {"y": y}, stream)
            assert (y == 2 * value).all()
    context.synchronize()


def test_enqueue_inside_a_capture(torch, double):
    context, graph = kilnrt.Context(double), torch.cuda.CUDAGraph()
    x, y = torch.zeros(2, SIZE, device="cuda")
    context.run({"x": x}, {"y": y})
    with torch.cuda.graph(graph):
        context.enqueue({"x": x + 1}, {"y": y}, torch.cuda.current_stream())
        z = y + 1
    for value in range(3):
        x.fill_(value)
        graph.replay()
        assert (z == 2 * (value + 1) + 1).all()


def test_wrong_arrays(torch, double):
    x = torch.zeros(8, device="cuda")
    for wrong, words in [(x[::2], "not contiguous"), (x.half(), "is float16")]:
        with pytest.raises(kilnrt.Error, match=words):
            double.run({"x": wrong})
    with pytest.raises(kilnrt.Error, match="on cuda:0, but the engine is on cpu"):
        kilnrt.build(make_model([node("Abs", "x")], {"x": [8]}), "cpu").run({"x": x})


@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_other_libraries(name, double, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of the GPU's memory
    library = pytest.importorskip(name)
    y = library.from_dlpack(double.run({"x": library.asarray(noise(SIZE))})["y"])
    assert (y == library.asarray(2 * noise(SIZE))).all()


def test_dlpack_copies_when_asked_to(torch, double):
    result = double.run({"x": torch.ones(8, device="cuda")})["y"]
    shared, copied = (torch.from_dlpack(result.__dlpack__(copy=copy)) for copy in (None, True))
    copied += 1
    assert (shared.tolist(), copied.tolist()) == ([2] * 8, [3] * 8)
    assert torch.from_dlpack(result.__dlpack__(dl_device=(1, 0))).device.type == "cpu"
    with pytest.raises(BufferError):
        result.__dlpack__(dl_device=(1, 0), copy=False)
