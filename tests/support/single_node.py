"""Models of one node, with its inputs in order, run at fixed and at open sizes."""

from dataclasses import dataclass

import numpy as np
from helpers import assert_outputs_match, make_model, node, reference

import kilnrt


@dataclass
class Weight:
    """An input that is a constant of the model."""

    value: object


def integers(dtype, *shape, low=None, high=None, seed=0):
    """Uniform values from `low` to `high`, by default the type's whole range."""
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape, endpoint=True), dtype)


class SingleNode:
    """`inputs` are arrays, Weights, or None where left out. `outputs` has one letter for each, or "-" if unwanted."""

    def __init__(self, op, inputs, outputs="y", *, onnx_opset=21, **attributes):
        names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
        self.node = node(op, names, [name.strip("-") for name in outputs], **attributes)
        self.opset = onnx_opset
        self.weights = {name: x.value for name, x in zip(names, inputs) if isinstance(x, Weight)}
        self.feeds = {name: np.asarray(x) for name, x in zip(names, inputs) if name and name not in self.weights}

    def model(self, is_open=False):
        """With `is_open`, every axis of an input but its last is dynamic."""
        inputs = {
            name: (x.dtype, [None] * (x.ndim - 1) + list(x.shape[-1:]) if is_open else x.shape)
            for name, x in self.feeds.items()
        }
        return make_model([self.node], inputs, constants=self.weights, opset=self.opset)

    def reference(self):
        return reference(self.model(), self.feeds)

    def runs(self, device):
        """Kiln's outputs. Building for a GPU is slow, so it gets only the open model, tuned for the feeds."""
        if device == "cpu":
            return [kilnrt.build(self.model(is_open), device).run(self.feeds) for is_open in (True, False)]
        shapes = {
            name: ((*[0] * (x.ndim - 1), x.shape[-1]), x.shape, (*[64] * (x.ndim - 1), x.shape[-1]))
            for name, x in self.feeds.items()
            if x.ndim > 1
        }
        return [kilnrt.build(self.model(True), device, shapes=shapes).run(self.feeds)]

    def check(self, device, expected=None, tolerance=1e-5):
        """`expected` lists the outputs. By default ONNX Runtime gives them."""
        names = filter(None, self.node.output)
        expected = self.reference() if expected is None else dict(zip(names, expected, strict=True))
        for outputs in self.runs(device):
            assert_outputs_match(outputs, expected, tolerance)

    def check_codes(self, device, expected=None):
        """A quantised output. A few codes may be one off, where the float result lies next to a tie."""
        wanted = self.reference()["y"] if expected is None else expected
        for outputs in self.runs(device):
            assert (outputs["y"].dtype, outputs["y"].shape) == (wanted.dtype, wanted.shape)
            distance = np.abs(outputs["y"].astype(int) - wanted)
            assert distance.max() <= 1
            assert distance.sum() <= 1 + distance.size // 50
