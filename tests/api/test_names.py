"""Names that users and exporters write: of passes, tactics, devices and axes, and files of other formats."""

import gzip
import lzma
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ROOT, check_model, make_model, node, noise

import kilnrt

NEGATION = make_model([node("Neg", "x")], {"x": ("n", 3)})


@pytest.mark.parametrize("names", ["winograde", "fuse,winograde", "layout, winograde"])
def test_a_mistyped_switch_is_refused(names):
    with pytest.raises(kilnrt.Error, match=r'"winograde".*did you mean "winograd"'):
        kilnrt.build(NEGATION, "cpu", disable=names)


def test_every_switch_in_the_sources_may_be_named_on_any_device():
    sources = "".join(path.read_text() for path in (ROOT / "src").rglob("*.c"))
    names = set(re.findall(r'name_is_listed\([^"()]*"([^"]+)"\)', sources))
    assert "fuse" in names
    kilnrt.build(NEGATION, "cpu", disable=[*names, "layout", "fold-requantization", "cublaslt", "gemm.wgmma"])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("gemm.pakced", 'did you mean "gemm.packed"'),
        ("winograd,gemm.packed:x", "number must follow"),
        ("layout", "no such tactic"),
    ],
)
def test_a_mistyped_forced_tactic_is_refused(monkeypatch, value, words):
    monkeypatch.setenv("KILN_TACTIC", value)
    with pytest.raises(kilnrt.Error, match=f"KILN_TACTIC.*{words}"):
        kilnrt.build(NEGATION, "cpu")


def test_a_saved_engine_keeps_its_tactics_disabled_under_their_new_names():
    """Kiln 0.1.0 built this from one MatMul with weights of 0.5, with disable="panels,loops,product_hopper,halo"."""
    engine = kilnrt.load(ROOT / "tests/fixtures/renamed-tactics.engine", "cpu")
    description = engine.describe()
    assert description["options"]["disable"] == "gemm.packed,loops,gemm.wgmma,conv.direct"
    assert [layer["tactic"] for layer in description["layers"]] == ["loop_nest.generic"]
    np.testing.assert_array_equal(engine.run({"x": np.ones((8, 16), np.float32)})["y"], np.full((8, 16), 8))


def test_every_name_in_the_changelog_exists():
    table = (ROOT / "CHANGELOG.md").read_text().partition("### Tactics' names")[2].partition("\n#")[0]
    names = re.findall(r"`([^`]+)` \|$", table, re.MULTILINE)
    assert len(names) == 30
    kilnrt.build(NEGATION, "cpu", disable=names)


def test_a_device_may_be_in_upper_case(device):
    assert kilnrt.build(NEGATION, device.upper()).device.startswith(device)


@pytest.mark.parametrize("name", ["?", "-1", "None", "none", "*", "unk", "Unknown", "dynamic", "0"])
def test_a_placeholder_does_not_tie_axes_together(name):
    model = make_model([node("Concat", "a b", axis=0)], {"a": (name, name), "b": (name, name)})
    check_model(model, {"a": noise(2, 3), "b": noise(5, 3)})


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf\r\n"])
@pytest.mark.parametrize(("form", "words"), [("json", "is JSON"), ("textproto", "is text"), ("onnxtxt", "is text")])
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_a_model_as_text_is_named(tmp_path, form, words, start):
    onnx.save(onnx.load_from_string(NEGATION), tmp_path / "model", format=form)
    with pytest.raises(kilnrt.Error, match=f"{words}.*convert it with onnx.save"):
        kilnrt.build(start + (tmp_path / "model").read_bytes(), "cpu")


@pytest.mark.parametrize("module", [gzip, lzma])
def test_a_compressed_model_is_named(module):
    with pytest.raises(kilnrt.Error, match="is compressed with"):
        kilnrt.build(module.compress(NEGATION), "cpu")


def test_onnx_runtimes_format_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    onnxruntime.InferenceSession(NEGATION, options, providers=["CPUExecutionProvider"])
    with pytest.raises(kilnrt.Error, match=r"ONNX Runtime's own format"):
        kilnrt.build(tmp_path / "model.ort", "cpu")
