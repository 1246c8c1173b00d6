"""State through the Python package and the command line."""

import json

import numpy as np
import pytest
import tiny_decoders as tiny
from helpers import kiln, make_model, node

import kilnrt

# A running sum, and all the rows so far.
MODEL = make_model(
    [
        node("Add", "sum x", "new_sum"),
        node("Concat", "past.rows x", "present.rows", axis=0),
        node("ReduceMax", "present.rows", "largest", keepdims=0),
        node("Mul", "new_sum largest"),
    ],
    {"x": (1, 2), "sum": (1, 2), "past.rows": ("past", 2)},
    "y new_sum present.rows",
)
STATE = {"sum": "new_sum", "past.*": "present.*"}
FLAGS = ["--state", "sum=new_sum", "--state", "past.*=present.*", "--device", "cpu"]


def step(runner, *x, **options):
    return runner.run({"x": [x]}, **options)["y"].tolist()[0]


def test_a_context_reads_writes_and_resets_its_own_state(device):
    engine = kilnrt.load(kilnrt.build(MODEL, device, state=STATE).serialize(), device)
    assert [[info.name for info in side] for side in (engine.inputs, engine.outputs)] == [["x"], ["y"]]
    assert {info.name: info.shape for info in engine.state} == {"sum": (1, 2), "past.rows": (-1, 2)}
    context, other = kilnrt.Context(engine), kilnrt.Context(engine)
    assert context.read_state("past.rows").shape == (0, 2)
    assert [step(context, 1, 2), step(context, 3, 0), step(other, 1, 1)] == [[2, 4], [12, 6], [1, 1]]
    assert context.read_state("past.rows").tolist() == [[1, 2], [3, 0]]

    for info in engine.state:
        other.write_state(info.name, context.read_state(info.name))
    assert step(other, 1, 1) == step(context, 1, 1) == [15, 9]
    context.write_state("past.rows", [[10, 0]])
    assert step(context, 0, 0) == [50, 30]
    context.reset_state()
    assert step(context, 1, 2) == [2, 4]


def test_the_engines_own_runs_share_one_state():
    engine = kilnrt.build(MODEL, "cpu", state=STATE)
    assert [step(engine, 1, 2), step(engine, 3, 0, check=True), step(engine, 1, 1)] == [[2, 4], [12, 6], [15, 9]]
    engine.context.reset_state()
    assert step(engine, 1, 2) == [2, 4]


def test_what_is_refused_leaves_the_state_as_it_was():
    context = kilnrt.Context(kilnrt.build(MODEL, "cpu", state=STATE), state_capacity=2)
    step(context, 1, 2)
    step(context, 3, 0)
    for call, words in [
        (lambda: step(context, 5, 5), "capacity is 2"),
        (lambda: context.write_state("past.rows", np.ones((3, 2))), "capacity is 2"),
        (lambda: context.write_state("sum", np.ones((1, 3))), '"sum"'),
        (lambda: context.write_state("sum", np.ones((1, 2), bool)), '"sum" is bool'),
        (lambda: context.read_state("summ"), 'did you mean "sum"'),
        (lambda: context.run({"x": [[1, 1]], "sum": [[0, 0]]}), 'no input "sum"'),
    ]:
        with pytest.raises(kilnrt.Error, match=words):
            call()
    assert context.read_state("sum").tolist() == [[4, 2]]
    assert context.read_state("past.rows").tolist() == [[1, 2], [3, 0]]


def test_the_command_carries_state_from_run_to_run(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    kiln("build", "model.onnx", "-o", "model.engine", *FLAGS, cwd=tmp_path)
    assert "State      past.rows: float32 past x 2" in kiln("inspect", "model.engine", cwd=tmp_path).stdout
    run = ["run", "model.engine", "--device", "cpu", "--input", "x.npy"]
    np.save(tmp_path / "x.npy", np.float32([[1, 2]]))
    assert "[2 4]" in kiln(*run, "--save-state", "first.npz", cwd=tmp_path).stdout
    np.save(tmp_path / "x.npy", np.float32([[3, 0]]))
    assert "[12 6]" in kiln(*run, "--load-state", "first.npz", "--save-state", "second.npz", cwd=tmp_path).stdout
    assert np.load(tmp_path / "second.npz")["past.rows"].tolist() == [[1, 2], [3, 0]]
    kiln("bench", *run[1:], "--load-state", "first.npz", "--duration", "0", "-o", "timed.npz", cwd=tmp_path)
    assert np.load(tmp_path / "timed.npz")["y"].tolist() == [[12, 6]]
    np.savez(tmp_path / "wrong.npz", summ=np.zeros((1, 2)))
    assert 'did you mean "sum"' in kiln(*run, "--load-state", "wrong.npz", cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize("form", ["masked", "group_query"])
def test_the_command_times_a_decoder_on_made_up_inputs(tmp_path, form):
    (tmp_path / "model.onnx").write_bytes(tiny.decoder(form))
    shapes = ["--shape", "input_ids=1x1", "--shape", "attention_mask=1x9"]
    shapes += ["--shape", "past_key_values.0.key=1x2x0x16:1x2x8x16:1x2x9x16"]
    flags = ["--state", "past_key_values.*=present.*", "--device", "cpu", "--duration", "0", "--layers", "--json"]
    assert json.loads(kiln("bench", tmp_path / "model.onnx", *shapes, *flags).stdout)["median_ms"] > 0
