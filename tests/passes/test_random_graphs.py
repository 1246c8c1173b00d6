"""Random graphs agree with ONNX Runtime, with the optimising passes on and off. With huge, tiny, infinite and
NaN values among their inputs and constants, they stay within what rounding allows.

KILN_RANDOM_GRAPHS=FIRST:END chooses the seeds of the long run.
"""

import os

import numpy as np
import pytest
from error_bounds import bounded_outputs, is_open
from helpers import reference
from random_graph import ExtremeGraph, RandomGraph

import kilnrt

QUICK_SEEDS = {"cpu": 300, "cuda": 12}
LONG_SEEDS = range(*map(int, os.environ.get("KILN_RANDOM_GRAPHS", "300:3000").split(":")))
SEEDS_PER_TEST = 10


def runs_of(graph, seed, device, precision="fp32"):
    for disable in ("", "passes"):
        label = f"seed {seed} with disable={disable!r}"
        try:
            engine = kilnrt.build(graph.model, device=device, precision=precision, disable=disable)
            actual = [engine.run(feeds) for feeds in graph.feeds]
        except kilnrt.Error as error:
            pytest.fail(f"{label}: {error}")
        yield label, actual


def check_seed(seed, device, precision="fp32", tolerance=2e-4):
    graph = RandomGraph(seed)
    expected = [reference(graph.model, feeds) for feeds in graph.feeds]
    for label, actual in runs_of(graph, seed, device, precision):
        for outputs, wanted_outputs in zip(actual, expected, strict=True):
            for name, wanted in wanted_outputs.items():
                limit = tolerance * max(1.0, float(np.abs(wanted).max()))
                np.testing.assert_allclose(outputs[name], wanted, 0, limit, err_msg=f"{label}, {name}", strict=True)


def check_extreme_seed(seed, device):
    """Returns the share of each output's elements that the bounds pin down."""
    graph = ExtremeGraph(seed)
    expected = [bounded_outputs(graph.model, feeds) for feeds in graph.feeds]
    for label, actual in runs_of(graph, seed, device):
        for run, (outputs, wanted_outputs) in enumerate(zip(actual, expected, strict=True)):
            for name, wanted in wanted_outputs.items():
                assert outputs[name].shape == wanted.shape, f"{label}, run {run}, {name}"
                wrong = wanted.disagrees_with(outputs[name])
                assert not wrong.any(), (
                    f"{label}, run {run}, {name}: {wrong.sum()} of {wrong.size} are wrong, such as "
                    f"{outputs[name][wrong][0]} for {wanted.value[wrong][0]} +- {wanted.error[wrong][0]}"
                )
    return [
        np.mean(~is_open(wanted) & (wanted.error <= 1e-2 * np.maximum(wanted.size, 1e-30)))
        for outputs in expected
        for wanted in outputs.values()
    ]


def test_quick(device):
    for seed in range(QUICK_SEEDS[device]):
        check_seed(seed, device)


def test_quick_in_half_precision(device):
    for seed in range(QUICK_SEEDS[device] // 3):
        check_seed(seed, device, "fp16", 5e-2)


def test_quick_with_extreme_values(device):
    shares = [share for seed in range(QUICK_SEEDS[device] // 2) for share in check_extreme_seed(seed, device)]
    assert np.mean(shares) > 0.5, "the bounds are too loose to show a fault"


@pytest.mark.slow
@pytest.mark.parametrize("first", LONG_SEEDS[::SEEDS_PER_TEST])
def test_long(device, first):
    for seed in range(first, min(first + SEEDS_PER_TEST, LONG_SEEDS.stop)):
        check_seed(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("first", LONG_SEEDS[::SEEDS_PER_TEST])
def test_long_with_extreme_values(device, first):
    for seed in range(first, min(first + SEEDS_PER_TEST, LONG_SEEDS.stop)):
        check_extreme_seed(seed, device)
