"""Cancelling, faults and random numbers, across runs that are queued, replayed or made from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_model, node, noise

import kilnrt

LOOKUP = make_model([node("Gather", "table i", name="look")], {"i": (np.int64, [1])}, constants={"table": noise(10, 4)})
DRAW = make_model([node("RandomUniformLike", "x")], {"x": (8,)})
X = {"x": noise(8)}


def enqueue_lookup(context, index):
    buffers = {"i": np.array([index])}, {"y": np.zeros((1, 4), np.float32)}
    context.enqueue(*buffers)
    return buffers


def test_a_queued_runs_fault_is_not_blamed_on_the_next(device, caplog):
    context = kilnrt.Context(kilnrt.build(LOOKUP, device))
    _buffers = enqueue_lookup(context, 99)
    np.testing.assert_array_equal(context.run({"i": np.array([2])})["y"][0], noise(10, 4)[2])
    assert 'an earlier run, which was queued, gave wrong results: node "look"' in caplog.text


def test_a_wait_reports_the_fault_of_any_queued_run(device):
    context = kilnrt.Context(kilnrt.build(LOOKUP, device))
    _buffers = [enqueue_lookup(context, index) for index in (1, 99, 2, 3)]
    with pytest.raises(kilnrt.Error, match="out of range"):
        context.synchronize()
    context.synchronize()


def test_a_later_enqueue_does_not_erase_a_cancellation(device):
    context = kilnrt.Context(kilnrt.build(LOOKUP, device))
    _buffers = enqueue_lookup(context, 1)
    context.cancel()
    _, later = enqueue_lookup(context, 2)
    with pytest.raises(kilnrt.Error, match="cancelled"):
        context.synchronize()
    np.testing.assert_array_equal(later["y"][0], noise(10, 4)[2])


@pytest.mark.parametrize("how", ["time limit", "cancel"])
@pytest.mark.parametrize("rows", ["tuned", "larger"])
def test_a_long_run_stops_between_layers(request, cuda, monkeypatch, how, rows):
    """The last layer is the only one to write the output, so an untouched output shows that it never ran."""
    size, layers = (128, 400) if request.config.getoption("--double") else (4096, 300)
    nodes = [node("MatMul", f"x{i} w", f"x{i + 1}") for i in range(layers)]
    model = make_model(nodes, {"x0": ("n", size)}, constants={"w": np.eye(size, dtype=np.float32)})
    shapes = {"x0": ((1, size), (size if rows == "tuned" else size // 4, size), (size, size))}
    context = kilnrt.Context(
        kilnrt.build(model, cuda, shapes=shapes, disable="chains"), time_limit=0.02 if how == "time limit" else None
    )
    y = np.full((size, size), 7, np.float32)
    if how == "cancel":
        threading.Timer(0.1, context.cancel).start()
    with pytest.raises(kilnrt.Error, match="cancelled"):
        context.run({"x0": np.ones_like(y)}, {f"x{layers}": y})
    assert (y == 7).all()


@pytest.mark.parametrize("options", [{}, {"time_limit": 10}, {"check": True}])
def test_each_run_draws_new_numbers(device, options):
    engine = kilnrt.build(DRAW, device)
    assert len({engine.run(X, **options)["y"].tobytes() for _ in range(5)}) == 5


def test_both_back_ends_draw_the_same_series(cuda):
    on_cpu, on_gpu = (kilnrt.build(DRAW, device) for device in ("cpu", cuda))
    for _ in range(5):
        np.testing.assert_array_equal(on_gpu.run(X)["y"], on_cpu.run(X)["y"])


def test_an_engines_contexts_draw_different_numbers():
    engine = kilnrt.build(DRAW, "cpu")
    assert (engine.run(X)["y"] != engine.run(X, check=True)["y"]).any()


@pytest.mark.gpu
def test_a_captured_graph_draws_new_numbers():
    torch = pytest.importorskip("torch")
    context, graph = kilnrt.Context(kilnrt.build(DRAW, "cuda")), torch.cuda.CUDAGraph()
    x, y = torch.zeros(2, 8, device="cuda")
    with torch.cuda.graph(graph):
        context.enqueue({"x": x}, {"y": y}, torch.cuda.current_stream())
    draws = set()
    for _ in range(5):
        graph.replay()
        draws.add(tuple(y.tolist()))
    assert len(draws) == 5


def test_threads_that_share_a_context_take_turns():
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "r"), node("NonZero", "r")]
    engine = kilnrt.build(make_model(nodes, {"x": ("n", 8, "h", 29)}, constants={"w": noise(8, 8, 3, 3)}), "cpu")
    context = kilnrt.Context(engine)

    def work(number):
        feeds = {"x": noise(1 + number, 8, 25 + number, 29)}
        wanted = engine.run(feeds)["y"]
        return all(np.array_equal(context.run(feeds)["y"], wanted) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
