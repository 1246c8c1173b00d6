"""The package as pip installs it, away from the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DIGITS, ROOT
from installed import ALL_READ, output, pkg_config, without_gpu

pytestmark = pytest.mark.slow

THROUGH_ONNXRUNTIME = f"""
import numpy, onnxruntime, kilnrt
kilnrt.ort_provider.register()
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
session = onnxruntime.InferenceSession("{DIGITS}/digits.onnx", options, ["KilnExecutionProvider"], enable_fallback=0)
print(*session.run(["digit"], {{"image": numpy.load("{DIGITS}/images.npy")}})[0].ravel())
"""

THROUGH_THE_TOKENIZER = """
import json, pathlib
from kilnrt._chat import Chat
words = {"type": "WordLevel", "vocab": {"?": 0, "clay": 1}, "unk_token": "?"}
pathlib.Path("tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words}))
print(Chat(pathlib.Path()).prompt("clay", None, False))
"""


def install(folder, requirement):
    """Gives a function that runs a program of the new environment, in which nothing points to the checkout."""
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    environment = {
        key: value for key, value in os.environ.items() if key != "PYTHONPATH" and not key.startswith("KILN_")
    }
    environment["KILN_CACHE_DIR"] = str(folder / "cache")

    def run(program, *words):
        return subprocess.check_output([folder / "venv/bin" / program, *words], cwd=folder, env=environment, text=True)

    run("pip", "install", "--quiet", requirement)
    return run


def check_main_job(run):
    labels = (DIGITS / "labels.txt").read_text()
    run("kiln", "build", DIGITS / "digits.onnx", "-o", "digits.engine")
    assert labels.strip() in run("kiln", "run", "digits.engine", "--input", DIGITS / "images.npy")
    assert run("python", ROOT / "examples/classify.py") == labels
    backend = (
        f"{run('python', '-c', 'import kilnrt; print(kilnrt.triton_backend_dir())').strip()}/kiln/libtriton_kiln.so"
    )
    assert re.search(r"libkiln.so => \S*/site-packages/kilnrt/", subprocess.check_output(["ldd", backend], text=True))
    points = "import importlib.metadata as m; print(m.entry_points(group='torch_dynamo_backends')['kiln'].value)"
    assert run("python", "-c", points) == "kilnrt.torch:backend\n"
    run("pip", "install", "--quiet", "onnxruntime")
    assert run("python", "-c", THROUGH_ONNXRUNTIME).split() == labels.split()


def test_from_a_wheel_with_the_extras_cuda_and_generate(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("kilnrt-*-abi3-*.whl")
    run = install(tmp_path, f"{wheel}[cuda,generate]")
    check_main_job(run)
    assert run("python", "-c", THROUGH_THE_TOKENIZER) == "[1]\n"
    flags = pkg_config(Path(run("python", "-c", "import kilnrt; print(kilnrt.__path__[0])").strip()), "kiln-tensorrt")
    output("c++", ROOT / "examples/tensorrt_program.cpp", *flags, "-o", tmp_path / "program")
    assert output(tmp_path / "program", DIGITS / "digits.onnx", env=without_gpu()) == ALL_READ
    script = f"import kilnrt; kilnrt.build('{DIGITS}/digits.onnx', arch='sm_80'); print(open('/proc/self/maps').read())"
    compilers = [line for line in run("python", "-c", script).splitlines() if "libnvrtc" in line]
    assert compilers
    assert all(str(tmp_path) in line for line in compilers)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_from_a_git_url(tmp_path):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    check_main_job(install(tmp_path, f"git+file://{ROOT}@{commit}"))
