"""What users see when the driver, NVRTC, the libraries or the GPU are missing, unfit or failing: on the test double."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import BUILD, kiln, make_model, node, noise
from test_cuda_declarations import INCLUDE as CUDA_INCLUDE

pytestmark = pytest.mark.skipif(not (BUILD / "double/libcuda.so.1").exists(), reason="the test double is not built")
X = noise(8, 32)


def on_double(*arguments, status=0, libraries=BUILD / "double", variables=None, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KILN_DOUBLE")}
    environment |= {f"KILN_DOUBLE_{name.upper()}": str(value) for name, value in settings.items()}
    return kiln(
        *arguments, status=status, env=environment | {"KILN_CUDA_LIBRARIES": str(libraries)} | (variables or {})
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "negate.onnx"
    path.write_bytes(make_model([node("Neg", "x", name="the_layer")], {"x": X}))
    return path


@pytest.fixture
def driver_alone(tmp_path):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries/libcuda.so.1").symlink_to(BUILD / "double/libcuda.so.1")
    return tmp_path / "libraries"


def run_and_check(engine, folder, **options):
    np.save(folder / "x.npy", X)
    process = on_double("run", engine, "--input", f"x={folder}/x.npy", "-o", folder / "y.npz", **options)
    np.testing.assert_array_equal(np.load(folder / "y.npz")["y"], -X)
    return process


def compile_library(path, source, *flags):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", *flags, "-o", path], input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus": 0}, "CUDA_VISIBLE_DEVICES"),
        ({"fail": "cuInit:803"}, "reboot"),
        ({"fail": "cuDevicePrimaryCtxRetain:46"}, "exclusive mode"),
        ({"sm": 52}, "needs sm_60 (Pascal) or newer"),
        ({"sm": 70}, "Install NVRTC 12, from the CUDA toolkit or with `pip install nvidia-cuda-nvrtc-cu12`"),
        ({"sm": 121}, "Install NVRTC 12.9 or newer"),
        ({"driver": 12040}, "NVRTC 13 needs a newer driver; libnvrtc.so.12 was not found"),
    ],
)
def test_an_unusable_gpu_is_explained(model, tmp_path, settings, words):
    assert words in on_double("build", model, "-o", tmp_path / "e", "--device", "cuda", status=1, **settings).stderr


def test_auto_warns_and_takes_the_cpu_without_nvrtc(model, tmp_path, driver_alone):
    assert "Install NVRTC" in run_and_check(model, tmp_path, libraries=driver_alone).stderr


def test_an_old_driver_is_named(model, tmp_path):
    compile_library(tmp_path / "libcuda.so.1", "int cuInit(unsigned flags) { return 0; }")
    process = on_double("build", model, "-o", tmp_path / "e", "--device", "cuda", status=1, libraries=tmp_path)
    assert "libcuda.so.1 is too old" in process.stderr


@pytest.mark.parametrize(("package", "is_used"), [("kilnrt", True), ("checkout", False)])
def test_wheels_are_used_only_beside_the_python_package(tmp_path, driver_alone, package, is_used):
    site = tmp_path / "site [{1,2}]"
    for source, folder in [("libkiln.so.0", f"{package}/lib"), ("double/libnvrtc.so.13", "nvidia/cu13/lib")]:
        (site / folder).mkdir(parents=True)
        shutil.copy(BUILD / source, site / folder)
    environment = os.environ | {"KILN_CUDA_LIBRARIES": "", "LD_LIBRARY_PATH": f"{site}/{package}/lib:{driver_alone}"}
    report = subprocess.run([BUILD / "kiln", "doctor"], env=environment, capture_output=True, text=True, check=False)
    assert "Driver" in report.stdout
    assert (f"{site}/nvidia" in report.stdout) == is_used


def test_a_saved_engine_needs_no_compiler(model, tmp_path, driver_alone):
    on_double("build", model, "-o", tmp_path / "e", "--device", "cuda")
    assert run_and_check(tmp_path / "e", tmp_path, libraries=driver_alone).stderr == ""


def test_an_engine_built_ahead_runs_on_its_architecture_and_is_retuned_on_others(model, tmp_path, driver_alone):
    on_double("build", model, "-o", tmp_path / "e", "--arch", "sm_75", gpus=0)
    assert run_and_check(tmp_path / "e", tmp_path, libraries=driver_alone, sm=75).stderr == ""
    assert run_and_check(tmp_path / "e", tmp_path, sm=86).stderr.count("retuned") == 1
    assert run_and_check(tmp_path / "e", tmp_path, gpus=0).stderr.count("retuned") == 1


def test_an_engine_built_ahead_says_which_driver_it_needs(model, tmp_path, driver_alone):
    on_double("build", model, "-o", tmp_path / "e", "--arch", "sm_86", gpus=0)
    process = run_and_check(tmp_path / "e", tmp_path, libraries=driver_alone, sm=86, driver=12040)
    assert "runs on the CPU instead" in process.stderr
    assert "holds code for CUDA 13, and the driver is for CUDA 12" in process.stderr


def test_an_engine_built_ahead_is_checked_once_on_its_gpu(tmp_path):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "r"), node("Conv", "r w")]
    (tmp_path / "m.onnx").write_bytes(
        make_model(nodes, {"x": (2, 16, 8, 8)}, constants={"w": noise(16, 16, 3, 3) / 12})
    )
    on_double("build", tmp_path / "m.onnx", "-o", tmp_path / "e", "--arch", "sm_80", "--precision", "fp16", gpus=0)
    saved = re.findall(r'"tactic": "([^"]+)"', on_double("inspect", tmp_path / "e", "--json", "--arch", "sm_80").stdout)
    for is_first in True, False:
        process = on_double("inspect", tmp_path / "e", "--json", "--verbose", "--device", "cuda", sm=80)
        assert re.findall(r'"tactic": "([^"]+)"', process.stdout) == saved != []
        assert ("checking and timing" in process.stderr) == is_first
        assert "retuned" not in process.stderr


@pytest.mark.parametrize("arch", ["sm_86", "sm_89", "sm_100", "sm_120"])
def test_fp8_runs_on_tensor_cores_or_gives_way(tmp_path, arch):
    nodes = [node("MatMul", "x w")]
    (tmp_path / "m.onnx").write_bytes(make_model(nodes, {"x": (256, 64)}, constants={"w": noise(64, 64)}))
    flags = ["--arch", arch, "--precision", "fp8", "--calibration-method", "placeholder"]
    process = on_double("inspect", tmp_path / "m.onnx", *flags)
    assert ("lacks fp8" in process.stderr) == (arch == "sm_86")
    assert "gemm.mma" in process.stdout


def test_posing_as_an_older_gpu_and_dumping_kernels(model, tmp_path):
    run_and_check(model, tmp_path, variables={"KILN_CUDA_AS": "sm_75", "KILN_CUDA_DUMP": str(tmp_path)})
    assert {".cubin", ".cuh"} <= {path.suffix for path in tmp_path.iterdir()}
    assert "sm_90 or an older" in on_double("run", model, status=1, variables={"KILN_CUDA_AS": "sm_100"}).stderr


def test_missing_and_unfit_libraries_are_logged_once_and_left_out(tmp_path):
    compile_library(tmp_path / "libcublasLt.so.13", "int cublasLtGetVersion(void) { return 1; }")
    nodes = [node("Conv", "x w", "c"), node("Conv", "c w", "d"), node("MatMul", "d m")]
    constants = {"w": noise(4, 4, 2), "m": noise(4, 4)}
    (tmp_path / "m.onnx").write_bytes(make_model(nodes, {"x": (1, 4, 6)}, constants=constants))
    arguments = ["build", tmp_path / "m.onnx", "-o", tmp_path / "e", "--device", "cuda", "--verbose"]
    log = on_double(*arguments, libraries=f"{tmp_path}:{BUILD}/double").stderr
    assert log.count("the tactics of cuDNN are left out: libcudnn.so.9 was not found") == 1
    assert len(re.findall("the tactics of cuBLASLt are left out: .* is too old", log)) == 1


def test_a_fault_points_to_the_memory_test(model, tmp_path):
    on_double("build", model, "-o", tmp_path / "e", "--device", "cuda")
    assert "kiln doctor --memtest" in on_double("run", tmp_path / "e", status=1, fail="cuLaunchKernelEx:700").stderr


PROFILER = r"""
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
static int push(const char *label) { return fprintf(stderr, "<%s", label); }
static int pop(void) { return fprintf(stderr, ">"); }
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    const NvtxExportTableVersionInfo *versions = get_table(NVTX_ETID_VERSIONINFO);
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (versions->struct_size != sizeof *versions || callbacks->struct_size != sizeof *callbacks ||
        !callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) || size != NVTX_CBID_CORE_SIZE)
        return 0;
    *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
"""


@pytest.mark.skipif(not (CUDA_INCLUDE / "nvtx3").exists(), reason="NVTX's headers are not installed")
def test_a_profiler_sees_each_layer(model, tmp_path):
    compile_library(tmp_path / "profiler.so", PROFILER, "-I", CUDA_INCLUDE)
    process = run_and_check(model, tmp_path, variables={"NVTX_INJECTION64_PATH": str(tmp_path / "profiler.so")})
    assert re.fullmatch("<[^<>]*the_layer[^<>]*>", process.stderr)


def test_the_doctor_reports_each_gpu():
    report = on_double("doctor", gpus=2).stdout
    assert report.count("Self-test      passed") == 2
    assert "0 uncorrected errors" in report
    assert "pip install nvidia-cudnn-cu13" in report


def test_the_doctor_needs_no_gpu_unless_asked_for_one():
    assert "engines run on the CPU" in on_double("doctor", gpus=0).stdout
    assert "no GPU" in on_double("doctor", "--device", "cuda", gpus=0, status=1).stderr
    assert "no GPU" in on_double("doctor", "--memtest", gpus=0, status=1).stderr


def test_the_doctor_finds_mismatches_and_ecc_errors():
    assert "pip install nvidia-cuda-nvrtc-cu12" in on_double("doctor", driver=12040, status=1).stderr
    process = on_double("doctor", ecc_errors=3, status=1)
    assert re.search("Retired pages .* 3 for uncorrected", process.stdout)
    assert "ECC could not correct" in process.stderr


def test_the_memory_test_finds_a_stuck_bit():
    assert "passed: 2 MiB" in on_double("doctor", "--memtest", memory_mib=3).stdout
    process = on_double("doctor", "--memtest", memory_mib=3, stuck_bit=8 * 0x100A08 + 41, status=1)
    assert re.findall(r"Bad word +at 0x[0-9a-f]+(...), bit (\d+)", process.stdout) == [("a08", "41")]
    assert "memory is faulty" in process.stderr
