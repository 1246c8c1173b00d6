"""LSTM, GRU and RNN on both back ends, with every way that a GPU can hold their weights."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

slow = pytest.mark.slow
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3, "bf16": 2e-2}
FEATURES = 8


def layer(op, hidden, steps, batch, *, states=False, lengths=False, peepholes=False, **attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op] * hidden
    constants = {
        "w": noise(directions, rows, FEATURES) / 3,
        "r": noise(directions, rows, hidden, seed=1) / np.float32(np.sqrt(hidden) * 2),
        "b": noise(directions, 2 * rows) / 3,
    } | ({"p": noise(directions, 3 * hidden) / 3} if peepholes else {})
    inputs = {"x": (np.float32, (steps, batch, FEATURES))}
    inputs |= {"lengths": (np.int32, (batch,))} if lengths else {}
    inputs |= dict.fromkeys("hc"[: states * (1 + (op == "LSTM"))], (np.float32, (directions, batch, hidden)))
    names = ["x", "w", "r", "b", "lengths", "h", "c", "p"][: 8 if op == "LSTM" else 6]
    operands = [name if name in inputs or name in constants else "" for name in names]
    results = "y last_h last_c" if op == "LSTM" else "y last_h"
    return make_model(
        [node(op, operands, results, hidden_size=hidden, **attributes)], inputs, constants=constants
    ), inputs


def feeds_for(inputs, **sizes):
    shapes = {name: [sizes.get(size, size) for size in shape] for name, (_, shape) in inputs.items()}
    feeds = {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    if "lengths" in feeds:
        feeds["lengths"] = np.random.default_rng(0).integers(1, shapes["x"][0] + 1, shapes["lengths"], np.int32)
    return feeds


def force(monkeypatch, tactic):
    """The input's product is not under test, so it gets one kernel and no contest."""
    monkeypatch.setenv("KILN_TACTIC", f"{tactic},gemm.simt:0")


def check(device, precision, model, inputs):
    feeds = feeds_for(inputs)
    engine = kilnrt.build(model, device=device, precision=precision)
    assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds), TOLERANCES[precision])


BOTH = {"direction": "bidirectional"}
EVERYTHING = {"states": True, "lengths": True} | BOTH
LAYERS = {
    "lstm": layer("LSTM", 88, 6, 1),
    "lstm_options": layer("LSTM", 42, 5, 11, peepholes=True, clip=1.5, **EVERYTHING),
    "lstm_coupled": layer("LSTM", 17, 4, 3, input_forget=1, direction="reverse"),
    "lstm_wide": layer("LSTM", 256, 3, 9, **BOTH),
    "gru": layer("GRU", 40, 5, 9, **EVERYTHING),
    "gru_linear_before_reset": layer("GRU", 64, 4, 20, linear_before_reset=1, **EVERYTHING),
    "rnn": layer("RNN", 100, 7, 2, activations=["Relu", "Softsign"], **EVERYTHING),
}


@pytest.mark.parametrize(("name", "precision"), [("lstm", "fp32"), ("lstm_options", "fp16"), ("gru", "fp16")])
def test_best_guess(device, name, precision, monkeypatch):
    force(monkeypatch, "rnn.resident:0")
    check(device, precision, *LAYERS[name])


@slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", LAYERS)
def test_every_candidate(device, name, precision, monkeypatch):
    force(monkeypatch, "rnn.resident")
    check(device, precision, *LAYERS[name])


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "hidden", "batch", "precision"),
    [("LSTM", 1024, 70, "fp16"), ("LSTM", 1000, 5, "fp32"), ("GRU", 512, 200, "bf16"), ("LSTM", 2048, 9, "fp16")],
)
def test_large_layers(cuda, op, hidden, batch, precision, monkeypatch):
    force(monkeypatch, "rnn.resident")
    check(cuda, precision, *layer(op, hidden, 6, batch, **EVERYTHING))


@pytest.mark.parametrize("candidate", [pytest.param(0, marks=slow), pytest.param(6, marks=slow), 17])
def test_one_engine_takes_any_steps_and_batch(device, candidate, monkeypatch):
    force(monkeypatch, f"rnn.resident:{candidate}")
    model, inputs = layer("LSTM", 32, "steps", "batch", **EVERYTHING)
    engine = kilnrt.build(model, device=device, shapes={"x": ((1, 1, FEATURES), (3, 4, FEATURES), (99, 99, FEATURES))})
    for steps, batch in [(1, 1), (6, 3), (2, 37)]:
        feeds = feeds_for(inputs, steps=steps, batch=batch)
        assert_outputs_match(engine.run(feeds, check=True), reference(model, feeds))


@pytest.mark.parametrize("tactic", ["rnn.stepwise", "rnn.resident:0"])
def test_lengths_out_of_range_are_clamped_as_on_the_cpu(cuda, tactic, monkeypatch):
    force(monkeypatch, tactic)
    model, inputs = layer("LSTM", 16, 3, 4, **EVERYTHING)
    feeds = feeds_for(inputs) | {"lengths": np.array([0, -5, 1000, 2], np.int32)}
    expected = kilnrt.build(model, device="cpu").run(feeds)
    assert_outputs_match(kilnrt.build(model, device=cuda).run(feeds, check=True), expected)
