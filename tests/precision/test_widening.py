"""A build finds the tensors that would overflow float16, and keeps those in float32."""

import numpy as np
import pytest
from helpers import check_model, make_model, node, noise

import kilnrt

EYE = np.eye(16, dtype=np.float32)
FEEDS = {"x": noise(4, 16)}


def through(gain):
    """A harmless layer, one that multiplies by `gain`, one that undoes that, and another harmless one."""
    nodes, weights = [], {}
    for i, (name, factor) in enumerate({"first": 1, "up": gain, "down": 1 / gain, "last": 1}.items()):
        weights[f"w{i}"] = noise(16, 16, seed=i) * np.float32(factor / 4)
        nodes += [node("MatMul", f"x{i or ''} w{i}", f"p{i}", name=name), node("LeakyRelu", f"p{i}", f"x{i + 1}")]
    return make_model(nodes, {"x": ("n", 16)}, constants=weights)


def precisions(engine):
    return [layer["precision"] for layer in engine.describe()["layers"] if layer["kind"] == "matmul"]


@pytest.mark.parametrize("gain", [5e4, 1e7], ids=["activations", "weights"])
def test_only_what_overflows_is_widened(device, gain):
    engine = check_model(through(gain), FEEDS, device, 5e-3, precision="fp16", disable="chains")
    assert precisions(engine)[0] == precisions(engine)[-1] == "float16" != precisions(engine)[2]
    np.testing.assert_array_equal(kilnrt.load(engine.serialize(), device).run(FEEDS)["x4"], engine.run(FEEDS)["x4"])


def test_a_model_that_fits_is_left_alone(device):
    assert set(precisions(kilnrt.build(through(10), device, "fp16", disable="chains"))) == {"float16"}


def test_samples_show_what_made_up_inputs_do_not(device):
    model, large = through(100), {"x": 1e3 * FEEDS["x"]}
    with pytest.raises(kilnrt.Error, match="overflows float16"):
        kilnrt.build(model, device, "fp16").run(large)
    check_model(model, large, device, 5e-3, precision="fp16", calibration=[FEEDS] * 40 + [large])


def test_tokens_are_made_up_within_their_table(device):
    table = noise(50, 16)
    table[2:] *= 1e3
    nodes = [
        node("Gather", "table ids", "e"),
        node("MatMul", "e up", "a"),
        node("Abs", "a", "b"),
        node("MatMul", "b down"),
    ]
    feeds = {"ids": np.arange(50).reshape(2, 25)}
    model = make_model(nodes, {"ids": (np.int64, ("n", "t"))}, constants={"table": table, "up": 100 * EYE, "down": EYE})
    check_model(model, feeds, device, 5e-3, precision="fp16")


def test_a_large_constant_beside_activations(device):
    nodes = [node("MatMul", "x eye", "a"), node("Concat", "token a", "b", axis=0), node("MatMul", "b eye")]
    model = make_model(nodes, FEEDS, constants={"eye": EYE, "token": 1e6 * noise(1, 16)})
    check_model(model, FEEDS, device, 5e-3, precision="fp16")


def test_a_precision_that_was_asked_for_stays():
    engine = kilnrt.build(through(5e4), "cpu", "fp32", layer_precision={"*": "fp16"})
    with pytest.raises(kilnrt.Error, match="overflows float16"):
        engine.run(FEEDS)


def test_an_endless_series_of_overflows_makes_the_whole_engine_wide(caplog):
    nodes = [node("MatMul", "x big", "x0")]
    nodes += [n for i in range(80) for n in (node("Abs", f"x{i}", f"a{i}"), node("MatMul", f"a{i} eye", f"x{i + 1}"))]
    model = make_model(nodes, FEEDS, constants={"big": 5e4 * EYE, "eye": EYE})
    check_model(model, FEEDS, "cpu", precision="fp16")
    assert "the whole engine is tf32" in caplog.text
