"""Every kind of layer compiles for every architecture, with the real NVRTC and no GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, build_ahead, kiln, make_model, node, noise
from onnx import TensorProto
from tiny_decoders import write_encoder_decoder

GENERIC_ONLY = ["--disable", "gemm.wgmma,gemm.mma,gemm.gemv,depthwise,conv.squeeze_excite"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    nodes = [
        node("Conv", "image filters", "convolved", pads=[1] * 4),
        node("Conv", "convolved depthwise", "filtered", group=16),
        node("MaxPool", "filtered", "pooled", kernel_shape=[2, 2]),
        node("LayerNormalization", "x scale", "normal"),
        node("MatMul", "normal w", "product"),
        node("Gelu", "product", "activated"),
        node("Attention", "heads heads heads", "attended", is_causal=1),
        node("LSTM", "x gates gates", "states", hidden_size=32),
        node("TopK", "x three", "largest places"),
        node("CumSum", "x two", "sums"),
        node("ScatterElements", "x places largest", "scattered", axis=2, reduction="add"),
        node("NonMaxSuppression", "boxes scores three", "kept"),
    ]
    inputs = {
        "image": (1, 16, 12, 12),
        "x": (4, 6, 32),
        "heads": (1, 2, 40, 32),
        "boxes": (1, 9, 4),
        "scores": (1, 1, 9),
    }
    constants = {
        "filters": noise(16, 16, 3, 3),
        "depthwise": noise(16, 1, 3, 3),
        "scale": noise(32),
        "w": noise(32, 64),
        "gates": noise(1, 128, 32),
        "two": np.int64(2),
        "three": np.array([3]),
    }
    path = tmp_path_factory.mktemp("model") / "layers.onnx"
    path.write_bytes(make_model(nodes, inputs, "pooled activated attended states sums scattered kept", constants, 23))
    return path


@pytest.fixture(scope="module")
def nvrtc_12(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvrtc")
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "nvidia-cuda-nvrtc-cu12"]
    if subprocess.run(command, check=False).returncode:
        pytest.skip("NVRTC 12 could not be installed")
    return folder / "nvidia/cuda_nvrtc/lib"


@pytest.mark.slow
@pytest.mark.parametrize("options", [GENERIC_ONLY, ["--precision", "fp16"]], ids=["generic", "fp16"])
@pytest.mark.parametrize("sm", ["61", "70", "72", "87", "90a", "100", "120"])
def test_kernels_compile_with_nvrtc_12(model, nvrtc_12, tmp_path, sm, options):
    environment = os.environ | {"KILN_CUDA_LIBRARIES": str(nvrtc_12)}
    build = kiln("build", model, "-o", tmp_path / "e", "--arch", f"sm_{sm}", "--verbose", *options, env=environment)
    assert "does not compile" not in build.stderr
    assert f"any sm_{sm} GPU" in build.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "precision"), [("61", "fp32"), ("70", "fp16")])
@pytest.mark.parametrize("path", sorted((ROOT / "tests/cases").rglob("model.onnx")), ids=lambda path: path.parent.name)
def test_every_case_compiles_for_pascal_and_volta(nvrtc_12, path, sm, precision):
    environment = os.environ | {"KILN_CUDA_LIBRARIES": str(nvrtc_12)}
    report = kiln("inspect", path, "--arch", f"sm_{sm}", "--precision", precision, "--verbose", env=environment)
    assert "does not compile" not in report.stderr
    assert f"any sm_{sm} GPU" in report.stdout


@pytest.mark.slow
@pytest.mark.parametrize("tactic", ["attention.flash_mma", "attention.flash_split"])
def test_float32_attention_compiles_for_a_batch_without_limit(tmp_path, monkeypatch, tactic):
    """Its indices have 64 bits, and its epilogue reads a transposed input."""
    encoder = write_encoder_decoder(tmp_path, takes_features=True) / "encoder_model.onnx"
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0")
    assert tactic in str(build_ahead(encoder, arch="sm_90a").describe())


@pytest.mark.slow
def test_many_wide_reductions_fit_in_shared_memory(nvrtc_12, tmp_path):
    nodes = [node("Cast", "x", "t0", to=TensorProto.FLOAT)]
    for i in range(7):
        nodes += [node("ReduceMean", f"t{i} first", f"mean{i}"), node("Max", f"t{i} mean{i}", f"t{i + 1}")]
    frames = {"x": (np.uint8, (200, 480 * 640))}
    (tmp_path / "m.onnx").write_bytes(make_model(nodes, frames, "mean6", {"first": np.array([0])}))
    environment = os.environ | {"KILN_CUDA_LIBRARIES": str(nvrtc_12)}
    build = kiln("build", tmp_path / "m.onnx", "-o", tmp_path / "e", "--arch", "sm_80", "--verbose", env=environment)
    assert "does not compile" not in build.stderr
