"""Frozen graphs and SavedModels."""

import importlib.util
import subprocess
import sys

import pytest
from helpers import ROOT, kiln, noise, relative_error

import kilnrt

HAS_EXTRA = all(map(importlib.util.find_spec, ["tensorflow", "tf2onnx"]))
needs_extra = pytest.mark.skipif(not HAS_EXTRA, reason='needs the extra "tensorflow"')
PAN, COLOR = noise(1, 136, 240, 1), noise(1, 136, 240, 3)
CHANNELS_FIRST = {"pan": PAN.transpose(0, 3, 1, 2), "color": COLOR.transpose(0, 3, 1, 2)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with frozen.pb and saved/, and what TensorFlow computes."""
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")

    def colorize(pan, color):
        hidden = tf.nn.relu(tf.nn.conv2d(tf.concat([pan, color], 3), noise(3, 3, 4, 8) / 6, 1, "SAME"))
        return tf.tanh(tf.nn.conv2d(hidden, noise(3, 3, 8, 3) / 8, 1, "SAME"), name="image")

    folder = tmp_path_factory.mktemp("tensorflow")
    specs = [tf.TensorSpec([None, 136, 240, channels], name=name) for name, channels in [("pan", 1), ("color", 3)]]
    with tf.Graph().as_default() as graph:
        colorize(*(tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs))
    (folder / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    module = tf.Module()
    module.call = tf.function(lambda pan, color: {"image": colorize(pan, color)}, input_signature=specs)
    tf.saved_model.save(module, str(folder / "saved"), signatures=module.call)
    return folder, colorize(PAN, COLOR).numpy()


@pytest.mark.slow
@needs_extra
def test_a_frozen_graph_with_two_inputs_in_fp16(models, device, tmp_path):
    folder, expected = models
    names = ["--tf-inputs", "pan,color", "--tf-outputs", "image", "--channels-first", "pan,color"]
    kiln("build", folder / "frozen.pb", *names, "--precision", "fp16", "--device", device, "-o", tmp_path / "e")
    assert relative_error(kilnrt.load(tmp_path / "e", device).run(CHANNELS_FIRST)["image"], expected) < 2e-3


@pytest.mark.slow
@needs_extra
@pytest.mark.parametrize("name", ["frozen.pb", "saved"])
def test_names_are_found(models, name):
    folder, expected = models
    assert (
        relative_error(kilnrt.build(folder / name, "cpu").run({"pan": PAN, "color": COLOR})["image"], expected) < 1e-5
    )


@pytest.mark.slow
@needs_extra
def test_a_wrong_name(models):
    assert 'did you mean "image"' in kiln("run", models[0] / "frozen.pb", "--tf-outputs", "imag", status=1).stderr


@pytest.mark.slow
@needs_extra
def test_the_example(models):
    command = [sys.executable, ROOT / "examples/frozen_graph.py", models[0] / "frozen.pb"]
    assert subprocess.check_output(command, text=True) == "(1, 136, 240, 3)\n"


@pytest.mark.skipif(HAS_EXTRA, reason='needs the extra "tensorflow" to be absent')
def test_without_the_extra(tmp_path):
    (tmp_path / "m.pb").write_bytes(b"\x0a\x03\x0a\x01x")
    assert "pip install '.[tensorflow]'" in kiln("run", tmp_path / "m.pb", status=1).stderr
