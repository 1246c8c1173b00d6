"""Runs the C unit tests, which the target unit_tests builds."""

import subprocess

import pytest
from helpers import BUILD, ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "tests/unit").glob("test_*.c")))
def test_unit(name, tmp_path):
    process = subprocess.run([BUILD / "unit" / name], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
