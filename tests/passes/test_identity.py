"""Things that differ stay apart, however alike their hashes are."""

import numpy as np
import pytest
from helpers import check_model, make_model, node, noise


def colliding(count):
    """Two arrays with one 64-bit hash: the flips in two words of one lane cancel, for every seed."""
    a = np.arange(1, count + 1, dtype=np.float32)
    b = a.copy()
    b.view(np.uint32)[[1, 9]] ^= np.uint32([1 << 31, 1 << 31 | 4])
    return a, b


@pytest.mark.parametrize("disable", ["", "passes"])
@pytest.mark.parametrize("count", [16, 64, 4096])
@pytest.mark.parametrize("kept", ["initializer", "attribute"])
def test_constants(device, count, kept, disable):
    constants = dict(zip("ab", colliding(count)))
    nodes = [node("Add", "x a", "p"), node("Add", "x b", "q")]
    if kept == "attribute":
        nodes[:0] = [node("Constant", [], name, value_floats=constants.pop(name).tolist()) for name in "ab"]
    check_model(make_model(nodes, {"x": (count,)}, "p q", constants), {"x": noise(count)}, device, disable=disable)


def test_packed_weights(device):
    constants = {name: values.reshape(8, 8) for name, values in zip("ab", colliding(64))}
    feeds = {"x": noise(4, 8), "z": noise(4, 8, seed=1)}
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "z b", "q")]
    check_model(make_model(nodes, feeds, "p q", constants), feeds, device)
