"""Replays what the fuzzers have found, and their seeds, through the harnesses in tests/fuzz."""

import subprocess

import pytest
from fuzz import SEEDS, write_seeds
from helpers import BUILD, ROOT


@pytest.mark.parametrize("name", SEEDS)
def test_findings_stay_fixed(name, tmp_path):
    # The models' seeds are the conformance cases, which take minutes under the sanitizers.
    if name != "model":
        write_seeds(name, tmp_path / "seeds")
    files = sorted([*(ROOT / "tests/fuzz/findings").glob(f"{name}-*"), *tmp_path.glob("seeds/*")])
    assert files
    process = subprocess.run([BUILD / f"tests/fuzz/fuzz_{name}", *files], capture_output=True, timeout=300, check=False)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-4000:]
