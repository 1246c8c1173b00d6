"""Without a profile, a layer has kernels for several sizes, which share its weights."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt


def two_layers(width):
    constants = {name: noise(width, width, seed=i) / np.float32(np.sqrt(width)) for i, name in enumerate("vw")}
    nodes = [node("MatMul", "x v", "a"), node("Relu", "a", "b"), node("MatMul", "b w", "c"), node("Softmax", "c")]
    return make_model(nodes, {"x": ["batch", 40, width]}, constants=constants)


def configs(engine):
    return [layer["config"] for layer in engine.describe()["layers"]]


def test_every_size_is_right_and_is_saved(cuda, tmp_path):
    model = two_layers(48)
    engine = kilnrt.build(model, cuda, "fp16")
    engine.save(tmp_path / "engine")
    loaded = kilnrt.load(tmp_path / "engine", cuda, exact=True)
    assert configs(loaded) == configs(engine)
    for batch in (1, 2, 3, 8, 22, 23, 30):
        feeds = {"x": noise(batch, 40, 48)}
        result = engine.run(feeds)
        assert_outputs_match(result, reference(model, feeds), 3e-3)
        np.testing.assert_array_equal(loaded.run(feeds)["y"], result["y"])


@pytest.mark.gpu
def test_the_classes_cost_no_weights(cuda):
    model = two_layers(1024)
    engine = kilnrt.build(model, cuda, "fp16")
    single = kilnrt.build(model, cuda, "fp16", disable=["size-classes"])
    profiled = kilnrt.build(model, cuda, "fp16", shapes={"x": ((1, 40, 1024), (8, 40, 1024), (64, 40, 1024))})
    assert "for larger sizes" in str(configs(engine))
    assert "sizes" not in str(configs(single) + configs(profiled))
    assert engine.describe()["memory"]["weight_bytes"] == single.describe()["memory"]["weight_bytes"]
    for batch in (1, 8, 64):
        feeds = {"x": noise(batch, 40, 1024)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds), 3e-3)
