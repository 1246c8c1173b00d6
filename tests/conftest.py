"""Finds the build, keeps the tests out of the user's cache, and chooses the devices that they run on."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BUILD", Path(__file__).resolve().parent.parent / "build")).resolve()

sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")]))
os.environ |= {"KILN_PYTHON": sys.executable, "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
os.environ["USE_TF"] = "0"  # optimum's transformers would import TensorFlow, and refuse its Keras
pytest.register_assert_rewrite("helpers", "single_node")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are slow or have heavy dependencies")
    parser.addoption("--double", action="store_true", help='run the "cuda" tests on the test double of the driver')


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    if "KILN_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="kiln-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["KILN_CACHE_DIR"] = cache.name
    if config.getoption("--double"):
        os.environ["KILN_CUDA_LIBRARIES"] = str(BUILD / "double")


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.extra_keyword_matches.add("cuda")  # so that `-k cuda` finds it
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: runs with --slow, as in `make test-full`"))
        if item.get_closest_marker("gpu") and (config.getoption("--double") or not has_gpu()):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def cuda(request):
    """The device "cuda": a GPU, or the test double."""
    if not request.config.getoption("--double") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU, or --double")
    return "cuda"


@pytest.fixture
def hopper(cuda):
    from helpers import make_model, node

    import kilnrt

    if "sm_90" not in str(kilnrt.build(make_model([node("Neg", "x")], {"x": (1,)}), device=cuda).describe()):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["gemm.wgmma", pytest.param("gemm.mma", marks=pytest.mark.slow)])
def gemm_family(hopper, monkeypatch, request):
    """Forces one family of products: the older one as on an A100."""
    first = ":0,map.generic:0,reduce.generic:0" if request.config.getoption("--double") else ""
    monkeypatch.setenv("KILN_TACTIC", request.param + first)
    if request.param == "gemm.mma":
        monkeypatch.setenv("KILN_CUDA_AS", "sm_80")
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """A device for a host that the test double cannot serve."""
    return request.param


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An installed copy of Kiln, which has been moved since."""
    folder = tmp_path_factory.mktemp("installed")
    command = ["cmake", "--install", BUILD, "--prefix", folder / "first", "--strip"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (folder / "first").rename(folder / "moved")
