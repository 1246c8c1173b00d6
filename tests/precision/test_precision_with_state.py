"""The search for overflow, calibration, budgets and comparison, where some inputs are state."""

import numpy as np
import pytest
import tiny_decoders as tiny
from helpers import kiln, noise, relative_error

import kilnrt

CACHE = {"past_key_values.*": "present.*"}


def large_for_most_tokens():
    """Its scores pass float16's range on the way, but for the tokens 0 and 1."""
    net, table = tiny.Net(), 1e3 * np.roll(np.eye(400, dtype=np.float32), 1, 1)
    table[:2] /= 1e3
    rows = net.Add(net.Gather(table, "input_ids"), net.Gather(np.zeros((99, 400), np.float32), "position_ids"))
    rows = net.Mul(rows, net.Unsqueeze(net.Cast(net.ReduceMax("attention_mask", axes=[1]), to=1), [2]))
    large = net.Abs(net.MatMul(net.Concat("past", rows, axis=1, out="present"), 100 * np.eye(400, dtype=np.float32)))
    net.MatMul(large, np.eye(400, dtype=np.float32) / 100, out="logits")
    inputs = {"past": ("batch", "past", 400), "attention_mask": (np.int64, ("batch", "total"))}
    return net.model(inputs | {"input_ids": tiny.TOKENS, "position_ids": tiny.TOKENS})


@pytest.mark.parametrize("count", [1, 3])
def test_a_generator_finds_what_overflows(count):
    generator = kilnrt.Generator(large_for_most_tokens(), "cpu", "fp16", max_length=60)
    assert generator.generate([[7]] * count, max_tokens=3) == [[8, 9, 10]] * count


@pytest.mark.parametrize("form", tiny.FORMS)
def test_a_generators_made_up_inputs_run_and_widen_nothing(form, capfd):
    kilnrt.Generator(tiny.decoder(form), "cpu", "fp16", max_length=40, verbose=True).generate([[1]] * 3, max_tokens=1)
    log = capfd.readouterr().err
    assert "layers on CPU" in log
    assert "did not run" not in log
    assert "stays in float32" not in log


def test_a_state_that_comes_before_the_inputs():
    feeds = {"input_ids": [[7]], "position_ids": [[0]], "attention_mask": [[1]]}
    engine = kilnrt.build(large_for_most_tokens(), "cpu", "fp16", state={"past": "present"})
    assert engine.run(feeds)["logits"].max() == pytest.approx(1e3, rel=2e-3)


def sample(past):
    ids = np.random.default_rng(past).integers(tiny.WORDS, size=(1, 20))
    feeds = {"input_ids": ids, "attention_mask": np.ones((1, past + 20), np.int64)}
    feeds["position_ids"] = past + np.arange(20)[None]
    return feeds | {name: noise(1, tiny.HEADS, past, tiny.HEAD) for name in tiny.caches() if past}


@pytest.mark.parametrize(("precision", "options", "error"), [("int8", {}, 0.2), ("fp16", {"max_error": 1e-4}, 1e-4)])
def test_samples_with_and_without_their_state(precision, options, error):
    model, samples = tiny.decoder("masked"), [sample(0), sample(5)]
    engine = kilnrt.build(model, "cpu", precision, calibration=samples, state=CACHE, **options)
    exact = kilnrt.build(model, "cpu", state=CACHE)
    assert relative_error(engine.run(samples[0])["logits"], exact.run(samples[0])["logits"]) < error


def test_a_comparison():
    report = kilnrt.compare(tiny.decoder("masked"), [sample(0), sample(5)], "cpu", state=CACHE)
    assert report["passed"]
    assert [output["name"] for output in report["outputs"]] == ["logits"]
    assert 0 < max(layer["error"] for layer in report["layers"]) < 0.01


def test_the_command_compares_from_a_given_state_or_from_zeros(tmp_path):
    (tmp_path / "model.onnx").write_bytes(tiny.decoder("unmasked"))
    arrays = sample(5)
    np.savez(tmp_path / "inputs.npz", input_ids=arrays["input_ids"])
    np.savez(tmp_path / "state.npz", **{name: arrays[name] for name in tiny.caches()})
    np.savez(
        tmp_path / "logits.npz",
        logits=kilnrt.build(tiny.decoder("unmasked"), "cpu").run(
            {name: arrays[name] for name in ["input_ids", *tiny.caches()]}
        )["logits"],
    )
    command = [
        "compare",
        "model.onnx",
        "--device",
        "cpu",
        "--precision",
        "fp16",
        "--state",
        "past_key_values.*=present.*",
    ]
    given = ["--inputs", "inputs.npz", "--reference", "logits.npz"]
    kiln(*command, *given, "--load-state", "state.npz", cwd=tmp_path)
    assert "FAILED" in kiln(*command, *given, cwd=tmp_path, status=1).stdout
    shapes = ["--shape", "input_ids=1x3", "--shape", "past_key_values.0.key=1x2x0x16:1x2x8x16:1x2x20x16"]
    assert "PASSED" in kiln(*command, *shapes, cwd=tmp_path).stdout


def test_a_cache_whose_values_overflow_stays_wide_or_fails_the_run(device):
    net = tiny.Net()
    net.MatMul(net.Concat("past", net.Mul("x", np.float32(1e6)), axis=0, out="present"), noise(8, 8) / 1e3, out="y")
    model, x = net.model({"past": ("past", 8), "x": ("rows", 8)}, "y present"), noise(3, 8)
    with pytest.raises(kilnrt.Error, match="overflows float16"):
        kilnrt.build(model, device, "fp16", state={"past": "present"}, disable=["overflow-probe"]).run({"x": x})
    engine = kilnrt.build(model, device, "fp16", state={"past": "present"})
    assert engine.state[0].dtype == np.float32
    assert relative_error(engine.run({"x": x})["y"], 1e3 * x @ noise(8, 8)) < 2e-3
