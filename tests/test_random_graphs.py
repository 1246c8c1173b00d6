"""Random graphs agree with ONNX Runtime, with the optimising passes on and off.

KILN_RANDOM_GRAPHS=FIRST:END chooses the seeds of the long run.
"""

import os

import numpy as np
import pytest
from helpers import reference
from random_graph import RandomGraph

import kilnrt

QUICK_SEEDS = {"cpu": 300, "cuda": 12}
LONG_SEEDS = range(*map(int, os.environ.get("KILN_RANDOM_GRAPHS", "300:3000").split(":")))
SEEDS_PER_TEST = 10


def check_seed(seed, device, precision="fp32", tolerance=2e-4):
    graph = RandomGraph(seed)
    expected = [reference(graph.model, feeds) for feeds in graph.feeds]
    for disable in ("", "passes"):
        label = f"seed {seed} with disable={disable!r}"
        try:
            engine = kilnrt.build(graph.model, device=device, precision=precision, disable=disable)
            actual = [engine.run(feeds) for feeds in graph.feeds]
        except kilnrt.Error as error:
            pytest.fail(f"{label}: {error}")
        for outputs, wanted_outputs in zip(actual, expected, strict=True):
            for name, wanted in wanted_outputs.items():
                limit = tolerance * max(1.0, float(np.abs(wanted).max()))
                np.testing.assert_allclose(outputs[name], wanted, 0, limit, err_msg=f"{label}, {name}", strict=True)


def test_quick(device):
    for seed in range(QUICK_SEEDS[device]):
        check_seed(seed, device)


def test_quick_in_half_precision(device):
    for seed in range(QUICK_SEEDS[device] // 3):
        check_seed(seed, device, "fp16", 5e-2)


@pytest.mark.slow
@pytest.mark.parametrize("first", LONG_SEEDS[::SEEDS_PER_TEST])
def test_long(device, first):
    for seed in range(first, min(first + SEEDS_PER_TEST, LONG_SEEDS.stop)):
        check_seed(seed, device)
