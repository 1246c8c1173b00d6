"""Saving and loading engines."""

import logging
import os
import struct

import numpy as np
import onnx
import pytest
from helpers import ROOT, assert_outputs_match, make_model, node, noise, reference, relative_error

import kilnrt

FORMAT_OFFSET = 8


def convolution():
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "r"), node("GlobalAveragePool", "r")]
    return make_model(nodes, {"x": ("batch", 3, 8, 8)}, constants={"w": noise(8, 3, 3, 3)})


def heavy():
    """Large enough for its file to be mapped."""
    return make_model([node("Gather", "table i")], {"i": (np.int64, (2,))}, constants={"table": noise(1024, 512)})


FEEDS = {"x": noise(2, 3, 8, 8)}
INDICES = {"i": np.array([3, 1000])}


def test_a_loaded_engine_is_the_same_bit_for_bit(device, tmp_path, caplog):
    shapes = {"x": ((1, 3, 8, 8), (2, 3, 8, 8), (4, 3, 8, 8))}
    built = kilnrt.build(convolution(), device, shapes=shapes, workspace="1M")
    built.save(tmp_path / "model.engine")
    with caplog.at_level(logging.WARNING):
        loaded = kilnrt.load(tmp_path / "model.engine", device, exact=True)
    assert not caplog.records
    assert loaded.profiles == built.profiles
    assert loaded.describe()["layers"] == built.describe()["layers"]
    assert loaded.serialize() == built.serialize()
    assert_outputs_match(loaded.run(FEEDS), built.run(FEEDS), 0)


@pytest.mark.parametrize("to_gpu", [False, True])
def test_an_engine_travels_between_devices_with_one_warning(cuda, to_gpu, caplog):
    source, target = ("cpu", cuda) if to_gpu else (cuda, "cpu")
    saved = kilnrt.build(convolution(), source).serialize()
    with caplog.at_level(logging.WARNING):
        engine = kilnrt.load(saved, target)
    assert ["retuned" in record.message for record in caplog.records] == [True]
    assert_outputs_match(engine.run(FEEDS), reference(convolution(), FEEDS))
    with pytest.raises(kilnrt.Error, match=r"was built for .*, not for .*exact"):
        kilnrt.load(saved, target, exact=True)


def test_external_data_goes_into_the_engine(tmp_path):
    onnx.save(onnx.load_from_string(heavy()), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    kilnrt.build(tmp_path / "model.onnx", "cpu").save(tmp_path / "model.engine")
    (tmp_path / "weights").unlink()
    assert_outputs_match(kilnrt.load(tmp_path / "model.engine", "cpu").run(INDICES), reference(heavy(), INDICES), 0)


def test_an_engine_can_be_saved_over_its_own_file(tmp_path):
    path = tmp_path / "model.engine"
    kilnrt.build(heavy(), "cpu").save(path)
    first = kilnrt.load(path, "cpu")
    first.save(path)
    for engine in (first, kilnrt.load(path, "cpu")):
        assert_outputs_match(engine.run(INDICES), reference(heavy(), INDICES), 0)
    assert os.listdir(tmp_path) == ["model.engine"]


def test_every_damaged_byte_and_every_truncation_is_refused():
    saved = kilnrt.build(convolution(), "cpu").serialize()
    for place in range(len(b"\x89KILN"), len(saved)):
        with pytest.raises(kilnrt.Error, match=r"is damaged|newer version"):
            kilnrt.load(saved[:place] + bytes([saved[place] ^ 0x10]) + saved[place + 1 :], "cpu")
        with pytest.raises(kilnrt.Error, match="is cut short"):
            kilnrt.load(saved[:place], "cpu")
    with pytest.raises(kilnrt.Error, match='checksum of its section "Model"'):
        kilnrt.load(saved[:-1] + b"\xff", "cpu")


def test_a_newer_format_is_refused_by_its_version():
    saved = bytearray(kilnrt.build(convolution(), "cpu").serialize())
    struct.pack_into("<I", saved, FORMAT_OFFSET, 2)
    with pytest.raises(kilnrt.Error, match=r"newer version of Kiln: it has format version 2.*update Kiln"):
        kilnrt.load(saved, "cpu")


def test_an_engine_is_not_a_model():
    with pytest.raises(kilnrt.Error, match="is a Kiln engine already"):
        kilnrt.build(kilnrt.build(convolution(), "cpu").serialize(), "cpu")


def test_the_first_format_still_opens(caplog):
    """The fixture has every kind of section. It computes relu(x @ w) in INT8, with w as below in external data."""
    w = (np.arange(32 * 16).reshape(32, 16) % 7 - 3) / 8
    x = (np.arange(3 * 32).reshape(3, 32) % 11 / 10).astype(np.float32)
    with caplog.at_level(logging.WARNING):
        engine = kilnrt.load(ROOT / "tests/fixtures/format-1.engine", "cpu")
    assert all("retuned" in record.message for record in caplog.records)
    assert engine.profiles == [{"x": ((1, 32),) * 3}, {"x": ((2, 32), (4, 32), (8, 32))}]
    assert engine.describe()["options"] == {"precision": "int8", "workspace": "64M"}
    assert b"\nx: 3c010204\n" in engine.calibration_cache()
    assert engine.outputs[0].dtype == np.float16
    assert relative_error(engine.run({"x": x})["y"], np.maximum(x @ w, 0)) < 0.02
