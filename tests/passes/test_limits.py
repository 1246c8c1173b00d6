"""Folding constants and the cache on disk are bounded."""

import os
import time

import numpy as np
import pytest
from helpers import BUILD, build_watched, kiln, make_model, node, noise

import kilnrt


def sum_of_range(count):
    nodes = [node("Range", "zero count one", "r"), node("Mul", "r r", "squares"), node("ReduceSum", "squares")]
    return make_model(nodes, {}, constants={"zero": 0, "count": count, "one": 1})


def test_work_out_of_proportion_is_left_to_the_run():
    engine = kilnrt.build(sum_of_range(10**12), "cpu")
    with pytest.raises(kilnrt.Error, match="time limit"):
        engine.run({}, time_limit=0.05)


def test_a_huge_product_of_constants_is_left_to_the_run():
    nodes = [node("Expand", "row size", "m"), node("MatMul", "m m", "p"), node("ReduceSum", "p")]
    engine = kilnrt.build(make_model(nodes, {}, constants={"row": noise(4096), "size": [4096, 4096]}), "cpu")
    assert "matmul" in [layer["kind"] for layer in engine.describe()["layers"]]


def test_ordinary_work_is_folded():
    engine = kilnrt.build(sum_of_range(10**5), "cpu")
    assert [layer["kind"] for layer in engine.describe()["layers"]] == ["map"]
    assert engine.run({})["y"] == np.sum(np.arange(10**5) ** 2)


def test_folding_can_be_cancelled(tmp_path):
    (tmp_path / "m.onnx").write_bytes(sum_of_range(10**7))
    assert "cancelled" in build_watched(tmp_path / "m.onnx", lambda phase: phase == "folding constants")


@pytest.mark.skipif(not (BUILD / "double/libcuda.so.1").exists(), reason="the test double is not built")
def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    (tmp_path / "m.onnx").write_bytes(make_model([node("Neg", "x")], {"x": (4,)}))
    kernels = tmp_path / "cache/kernel"
    kernels.mkdir(parents=True)
    names = [f"{age:032x}" for age in range(1, 5)] + ["notes.txt"]
    for age, name in enumerate(names, 1):
        (kernels / name).write_bytes(bytes(1 << 20))
        os.utime(kernels / name, (time.time() - 100 * age,) * 2)
    variables = {"KILN_CUDA_LIBRARIES": f"{BUILD}/double", "KILN_CACHE_DIR": f"{tmp_path}/cache"}
    kiln("inspect", tmp_path / "m.onnx", "--device", "cuda", env=os.environ | variables | {"KILN_CACHE_SIZE": "3M"})
    assert [name for name in names if (kernels / name).exists()] == [*names[:2], "notes.txt"]
    assert len(list(kernels.iterdir())) > 3


def test_a_cache_size_must_be_a_size(monkeypatch):
    monkeypatch.setenv("KILN_CACHE_SIZE", "large")
    with pytest.raises(kilnrt.Error, match="KILN_CACHE_SIZE must be a size"):
        kilnrt.build(sum_of_range(3), "cpu")
