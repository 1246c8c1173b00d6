"""A short program is run whole with the candidates that nearly won."""

import numpy as np
import pytest
from helpers import assert_outputs_match, kiln, make_model, node, noise, reference

import kilnrt

WIDTH = 256


@pytest.fixture
def model(tmp_path):
    nodes, constants = [], {}
    for i in range(3):
        constants[f"w{i}"] = noise(WIDTH, WIDTH, seed=i) / np.float32(np.sqrt(WIDTH))
        nodes += [node("MatMul", f"x{i} w{i}", f"p{i}"), node("LayerNormalization", f"p{i} gain", f"x{i + 1}")]
    (tmp_path / "m.onnx").write_bytes(
        make_model(nodes, {"x0": (96, WIDTH)}, constants=constants | {"gain": noise(WIDTH)})
    )
    return tmp_path / "m.onnx"


def configs(engine):
    return [(layer["tactic"], layer["config"]) for layer in engine.describe()["layers"]]


@pytest.mark.gpu
def test_what_it_chooses_is_right_saved_and_cached(cuda, model, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    build = ("build", model, "--device", cuda, "--precision", "fp16", "--verbose", "-o", tmp_path / "engine")
    assert "the rehearsal changed" in kiln(*build).stderr
    engine = kilnrt.load(tmp_path / "engine", cuda, exact=True)
    feeds = {"x0": noise(96, WIDTH)}
    assert_outputs_match(engine.run(feeds), reference(model.read_bytes(), feeds), 5e-3)
    assert "the rehearsal changed" not in kiln(*build).stderr
    assert configs(kilnrt.load(tmp_path / "engine", cuda, exact=True)) == configs(engine)
    assert "the rehearsal changed" not in kiln(*build, "--disable", "rehearsal").stderr
