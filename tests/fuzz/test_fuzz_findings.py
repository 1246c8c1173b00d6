"""Replays what the fuzzers have found, and their seeds, through the harnesses in tests/fuzz."""

import subprocess

import pytest
from fuzz import SEEDS, harness_of, write_seeds
from helpers import BUILD, ROOT


def replay(name, *arguments):
    command = [BUILD / "tests/fuzz" / harness_of(name), *arguments]
    process = subprocess.run(command, capture_output=True, timeout=900, check=False)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-4000:]


@pytest.mark.parametrize("name", [name for name in SEEDS if name != "domains"])
def test_findings_stay_fixed(name, tmp_path):
    # The models' seeds are the conformance cases, which take minutes under the sanitizers.
    if name != "model":
        write_seeds(name, tmp_path / "seeds")
    files = sorted([*(ROOT / "tests/fuzz/findings").glob(f"{name}-*"), *tmp_path.glob("seeds/*")])
    assert files
    replay(name, *files)


@pytest.mark.parametrize("failures", [8, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["network", "generator", "engine", "calibration"])
def test_any_allocation_may_fail(name, failures, tmp_path):
    write_seeds(name, tmp_path / "seeds")
    replay(name, "--fail-allocations", str(failures), *sorted(tmp_path.glob("seeds/*")))
