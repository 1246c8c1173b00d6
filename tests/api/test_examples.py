"""The programs in examples/, against an installed copy of the library."""

import sys

import numpy as np
import pytest
from helpers import DIGITS, ROOT
from installed import ALL_READ, needs, output, pkg_config, without_gpu
from tiny_decoders import scores_of_each_token

EXAMPLES = ROOT / "examples"
LABELS = (DIGITS / "labels.txt").read_text()
PROGRAMS = {"classify": "It is a 7", "execute_v2": "Read 4096 blank images"}
MEGABYTE = 10**6


@needs("nm")
def test_the_library_is_small_and_exports_only_its_interface(prefix):
    (library,) = prefix.rglob("libkiln.so")
    assert library.stat().st_size < 5 * MEGABYTE
    symbols = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert [name for name in symbols if not name.startswith("kiln_")] == []
    assert output(prefix / "bin/kiln", "--version").startswith("kiln ")


@needs("pkg-config", "c++")
def test_with_pkg_config(prefix, tmp_path):
    flags = [*pkg_config(prefix, "kiln"), f"-Wl,-rpath,{next(prefix.rglob('libkiln.so')).parent}"]
    output("cc", "-std=c11", EXAMPLES / "classify.c", *flags, "-o", tmp_path / "classify")
    output("c++", "-std=c++17", EXAMPLES / "execute_v2.cpp", *flags, "-o", tmp_path / "execute_v2")
    for name, words in PROGRAMS.items():
        assert words in output(tmp_path / name, DIGITS / "digits.onnx")


@needs("c++")
def test_with_cmake(prefix, tmp_path):
    output("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    for name, words in PROGRAMS.items():
        assert words in output(tmp_path / name, DIGITS / "digits.onnx")
    assert output(tmp_path / "tensorrt_program", DIGITS / "digits.onnx", env=without_gpu()) == ALL_READ


@needs("c++")
def test_cpp_handles(prefix, tmp_path):
    (library,) = prefix.rglob("libkiln.so")
    flags = [f"-I{prefix / 'include'}", library, f"-Wl,-rpath,{library.parent}", "-Wall", "-Wextra", "-Werror"]
    output("c++", "-std=c++17", ROOT / "tests/api/cpp_handles.cpp", *flags, "-o", tmp_path / "handles")
    (tmp_path / "counting.onnx").write_bytes(scores_of_each_token(np.roll(np.eye(5), 1, 1)))
    output(tmp_path / "handles", DIGITS / "digits.onnx", tmp_path / "counting.onnx")


def test_classify():
    assert output(sys.executable, EXAMPLES / "classify.py") == LABELS


def test_top_k():
    assert output(sys.executable, EXAMPLES / "top_k.py") == "The same as a stable sort: True\n"


@pytest.mark.slow
def test_tensorrt_script():
    pytest.importorskip("torch")
    assert output(sys.executable, EXAMPLES / "tensorrt_script.py") == LABELS
