"""Replays what the fuzzers have found, and their seeds, through the harnesses in tests/fuzz."""

import subprocess

import pytest
from fuzz import (
    MODEL_SETTINGS,
    SEEDS,
    cache_model,
    harness_of,
    in_every_setting,
    packable_model,
    small_decoders,
    write_seeds,
)
from helpers import BUILD, ROOT

INT4, STATE = 3, 6  # among the settings in model.c


def replay(name, *arguments):
    """Returns how many runs each file led to."""
    command = [BUILD / "tests/fuzz" / harness_of(name), *arguments]
    process = subprocess.run(command, capture_output=True, timeout=900, check=False)
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-4000:]
    return list(map(int, process.stdout.split()))


@pytest.mark.parametrize("name", [name for name in SEEDS if name != "domains"])
def test_findings_stay_fixed(name, tmp_path):
    # The models' seeds are the conformance cases, which take minutes under the sanitizers.
    if name != "model":
        write_seeds(name, tmp_path / "seeds")
    files = sorted([*(ROOT / "tests/fuzz/findings").glob(f"{name}-*"), *tmp_path.glob("seeds/*")])
    assert files
    replay(name, *files)


# The network's harness spoils some of its models on purpose.
@pytest.mark.parametrize(("name", "share"), [("generator", 1), ("engine", 1), ("calibration", 1), ("network", 0.5)])
def test_seeds_get_as_far_as_a_run(name, share, tmp_path):
    write_seeds(name, tmp_path / "seeds")
    runs = replay(name, *tmp_path.glob("seeds/*"))
    assert sum(map(bool, runs)) >= share * len(runs) > 0


def test_models_run_with_state_and_with_packed_weights(tmp_path):
    paths = []
    for setting, models in [(STATE, [*small_decoders()[:3], cache_model()]), (INT4, [packable_model()])]:
        for model in in_every_setting(models):
            if len(model) % MODEL_SETTINGS == setting:
                paths.append(tmp_path / str(len(paths)))
                paths[-1].write_bytes(model)
    assert replay("model", *paths) == [1] * 5


@pytest.mark.parametrize("failures", [8, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["network", "generator", "engine", "calibration"])
def test_any_allocation_may_fail(name, failures, tmp_path):
    write_seeds(name, tmp_path / "seeds")
    replay(name, "--fail-allocations", str(failures), *sorted(tmp_path.glob("seeds/*")))
