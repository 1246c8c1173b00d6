"""State: which updates are made in place, its capacity, and what a run that fails leaves behind."""

import numpy as np
import pytest
from cached_attention import ROOM, STATE, Sequences
from helpers import make_model, node, noise, relative_error

import kilnrt

FORMS = ["concat", "group_query", "static"]


def follow(context, sequences, counts, tolerance=1e-5):
    for tokens in counts:
        feeds, expected = sequences.advance(tokens)
        assert relative_error(context.run(feeds)["y"], expected) < tolerance


@pytest.mark.parametrize(("precision", "dtype", "tolerance"), [("fp32", "float32", 1e-5), ("fp16", "float16", 3e-3)])
@pytest.mark.parametrize("form", FORMS)
def test_each_spelling_of_a_cache_is_updated_in_place(form, precision, dtype, tolerance, device):
    sequences = Sequences(form, 2, 4, 2, 16, cap=2.0 * (precision == "fp32"))
    engine = kilnrt.build(sequences.model, device=device, precision=precision, state=STATE)
    assert [(state["in_place"], state["dtype"]) for state in engine.describe()["state"]] == [(True, dtype)] * 2
    context = kilnrt.Context(kilnrt.load(engine.serialize(), device=device))
    follow(context, sequences, [5, 1, 1, 1, 3, 1], tolerance)
    keys = context.read_state("past.key")
    assert keys.shape == (2, 2, ROOM if form == "static" else 12, 16)
    np.testing.assert_array_equal(keys[:, :, :12], sequences.keys[:, :, :12].astype(dtype))


@pytest.mark.parametrize(("form", "window"), [("concat", -1), ("static", -1), ("group_query", 150)])
def test_the_cpus_fast_attention_takes_a_soft_cap(form, window):
    sequences = Sequences(form, 2, 4, 2, 16, cap=1.5, window=window)
    engine = kilnrt.build(sequences.model, device="cpu", state=STATE)
    tactics = {layer["tactic"] for layer in engine.describe()["layers"] if "attention" in layer["tactic"]}
    assert tactics == {"attention.flash"}
    follow(kilnrt.Context(engine), sequences, [290, 1, 1, 7])


@pytest.mark.parametrize("options", [{"disable": ["passes"]}, {"disable": ["steps"]}])
def test_it_needs_no_optimisation(options):
    sequences = Sequences("concat", 1, 2, 1, 8)
    engine = kilnrt.build(sequences.model, device="cpu", state=STATE, **options)
    assert any(layer["step"] for layer in engine.describe()["layers"]) == (options["disable"] != ["steps"])
    follow(kilnrt.Context(engine, check=True), sequences, [3, 1, 1, 2])


@pytest.mark.parametrize("form", FORMS)
def test_passing_the_capacity_changes_nothing(form, device):
    sequences = Sequences(form, 2, 2, 1, 8)
    context = kilnrt.Context(kilnrt.build(sequences.model, device=device, state=STATE), state_capacity=6)
    follow(context, sequences, [4])
    before = context.read_state("past.value")
    feeds = {name: noise(2, heads, 3, 8) for name, heads in zip("qkv", (2, 1, 1))}
    feeds |= {} if form == "concat" else {"ends": np.array([7, ROOM + 1 if form == "static" else 7])}
    with pytest.raises(kilnrt.Error, match="out of range" if form == "static" else "size 7 .* capacity is 6"):
        context.run(feeds)
    np.testing.assert_array_equal(context.read_state("past.value"), before)
    follow(context, sequences, [1, 1])


def test_the_profile_is_the_capacity():
    model = make_model([node("Concat", "log x", "longer", axis=0), node("ReduceSum", "longer")],
                       {"log": ("n",), "x": (2,)}, "y longer")  # fmt: skip
    engine = kilnrt.build(model, device="cpu", state={"log": "longer"}, shapes={"log": [(0,), (2,), (5,)]})
    assert [engine.run({"x": np.ones(2, np.float32)})["y"].item() for _ in range(2)] == [2, 4]
    with pytest.raises(kilnrt.Error, match=r"capacity is 5; .* the engine's profile"):
        engine.run({"x": np.ones(2, np.float32)})


def tally():
    """Adds a table's entry to a sum, and to a log."""
    nodes = [
        node("Gather", "table index", "entry"),
        node("Add", "sum entry", "new_sum"),
        node("Concat", "log entry", "new_log", axis=0),
        node("Neg", "new_sum"),
    ]
    inputs = {"index": (np.int64, (1,)), "sum": (1,), "log": ("n",)}
    return make_model(nodes, inputs, "y new_sum new_log", {"table": np.arange(1, 5, dtype=np.float32)})


def test_a_run_that_fails_is_undone(device):
    context = kilnrt.Context(kilnrt.build(tally(), device=device, state={"sum": "new_sum", "log": "new_log"}))
    for index in [9, 1, 9, 2, 2, 9, 0]:
        if index < 4:
            context.run({"index": np.array([index])})
        else:
            with pytest.raises(kilnrt.Error, match="out of range"):
                context.run({"index": np.array([index])})
    assert context.read_state("log").tolist() == [2, 3, 3, 1]
    assert context.read_state("sum").tolist() == [9]


def test_state_that_a_queued_run_has_spoilt_is_not_used(cuda):
    context = kilnrt.Context(kilnrt.build(tally(), device=cuda, state={"sum": "new_sum", "log": "new_log"}))
    outputs = {"y": np.zeros(1, np.float32)}
    with pytest.raises(kilnrt.Error, match="out of range"):
        for index in (1, 9, 1):
            context.enqueue({"index": np.array([index])}, outputs)
        context.synchronize()
    with pytest.raises(kilnrt.Error, match="spoilt"):
        context.run({"index": np.array([0])})
    context.reset_state()
    assert context.run({"index": np.array([0])})["y"].tolist() == [-1]


def test_a_streaming_convolution_keeps_its_last_frames(device):
    nodes = [
        node("Concat", "tail x", "frames", axis=2),
        node("Conv", "frames w"),
        node("Slice", "frames start end axis", "new_tail"),
    ]
    constants = {"w": noise(1, 1, 3), "start": [-2], "end": [1 << 30], "axis": [2]}
    model = make_model(nodes, {"x": (None, 1, None), "tail": (None, 1, 2)}, "y new_tail", constants)
    context = kilnrt.Context(kilnrt.build(model, device=device, state={"tail": "new_tail"}))
    signal = noise(1, 1, 20)
    context.write_state("tail", np.zeros((1, 1, 2), np.float32))
    pieces = [context.run({"x": piece})["y"] for piece in np.split(signal, [7, 8, 15], 2)]
    whole = np.convolve(signal.ravel(), constants["w"].ravel()[::-1])[:20]
    assert relative_error(np.concatenate(pieces, 2).ravel(), whole) < 1e-6


def test_state_whose_size_depends_on_data(device):
    nodes = [node("Concat", "kept x", "all", axis=0), node("Greater", "all zero", "wanted"),
             node("Compress", "all wanted", "positive"), node("ReduceSum", "positive")]  # fmt: skip
    model = make_model(nodes, {"x": (3,), "kept": ("n",)}, "y positive", {"zero": np.float32(0)})
    context = kilnrt.Context(kilnrt.build(model, device=device, state={"kept": "positive"}))
    for x in [(1, -2, 3), (-1, -1, -1), (4, 5, -6)]:
        context.run({"x": np.array(x, np.float32)})
    assert context.read_state("kept").tolist() == [1, 3, 4, 5]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"su": "new_sum"}, 'names no input.*"sum"'),
        ({"sum": "new_su"}, 'is no output.*"new_sum"'),
        ({"index": "y"}, "cannot be the next value"),
        ({"s*": "new_sum"}, r"one \* on each side"),
        ({"sum": "new_sum", "log": "new_sum"}, "with two inputs"),
        ({"sum": "y", "s*": "new_s*"}, "with both"),
    ],
)
def test_pairs_that_make_no_sense(state, words):
    with pytest.raises(kilnrt.Error, match=words):
        kilnrt.build(tally(), device="cpu", state=state)


def test_the_angles_of_late_positions_are_not_rounded(device):
    nodes = [node("MatMul", "rates positions", "angles"), node("Cos", "angles")]
    rates, positions = np.array([[1], [0.37]], np.float32), np.array([[4099, 17001]], np.float32)
    engine = kilnrt.build(make_model(nodes, {"positions": (1, 2)}, constants={"rates": rates}), device, "fp16")
    np.testing.assert_allclose(engine.run({"positions": positions})["y"], np.cos(rates @ positions), atol=2e-3)
