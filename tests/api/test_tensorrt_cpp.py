"""<NvInfer.h> and its siblings, as a program finds them with pkg-config."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import DIGITS, ROOT
from installed import ALL_READ, needs, output, pkg_config, without_gpu

pytestmark = needs("pkg-config", "c++")
EXAMPLE = ROOT / "examples/tensorrt_program.cpp"
MODEL = DIGITS / "digits.onnx"


@pytest.fixture(scope="module")
def flags(prefix):
    return ["-std=c++11", *pkg_config(prefix, "kiln-tensorrt")]


@pytest.mark.parametrize("version", [10, pytest.param(8, marks=pytest.mark.slow)])
def test_the_calls(flags, tmp_path, device, version):
    source = ROOT / "tests/api/tensorrt_calls.cpp"
    output("c++", source, f"-DKILN_TENSORRT_MAJOR={version}", *flags, "-o", tmp_path / "calls")
    assert output(tmp_path / "calls", MODEL, env=without_gpu() if device == "cpu" else os.environ) == f"{device}\n"


def test_the_example_on_the_cpu(flags, tmp_path):
    output("c++", EXAMPLE, *flags, "-o", tmp_path / "program")
    assert output(tmp_path / "program", MODEL, env=without_gpu()) == ALL_READ


@pytest.mark.gpu
@needs("nvcc")
def test_the_example_on_a_gpu(flags, tmp_path):
    toolkit = Path(shutil.which("nvcc")).resolve().parent.parent
    runtime = ["-isystem", toolkit / "include", f"-L{toolkit}/lib64", "-lcudart_static", "-ldl", "-lrt", "-pthread"]
    output("c++", EXAMPLE, "-DWITH_CUDA", *flags, *runtime, "-o", tmp_path / "program")
    assert output(tmp_path / "program", MODEL) == ALL_READ
    refused = subprocess.run([tmp_path / "program", MODEL, "--too-small"], text=True, capture_output=True)
    assert refused.returncode == 1
    assert 'output "probabilities" is too small' in refused.stderr


def test_a_program_that_needs_what_is_missing_is_told_so(flags):
    program = """
        #include <NvInfer.h>
        struct Decode : nvinfer1::IPluginV2DynamicExt {};
        void add(nvinfer1::INetworkDefinition &network) { network.addLoop(); }
        void select(nvinfer1::IAlgorithmSelector *selector) { selector->reportAlgorithms(); }
    """
    command = ["c++", "-fsyntax-only", "-x", "c++", "-", *(flag for flag in flags if flag.startswith("-I"))]
    errors = subprocess.run(command, input=program, text=True, capture_output=True).stderr
    for what in ("plugin classes", "loop", "algorithm selector"):
        assert f"Kiln does not have TensorRT's {what}" in errors


@needs("nm")
def test_the_library_exports_only_its_interface(prefix):
    (library,) = prefix.rglob("libkiln_tensorrt.so")
    symbols = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert [name for name in symbols if not name.startswith("kiln_trt_")] == []
