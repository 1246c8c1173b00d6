"""A run with state gives what one without does when its outputs are fed back, however the model spells the update."""

import numpy as np
import pytest
import tiny_decoders as tiny
from helpers import assert_outputs_match, noise

import kilnrt

BATCH, WIDTH, ROWS = 2, 4, 6
GROWING, FIXED = ("batch", "past", WIDTH), ("batch", ROWS, WIDTH)


def summary(net, rows):
    """It depends on every row and on their order."""
    return net.ReduceSum(net.Sin(net.CumSum(rows, 1)), [1])


def appended(net):
    return summary(net, net.Concat("old", "x", axis=1, out="new")), GROWING


def prepended(net):
    return summary(net, net.Concat("x", "old", axis=1, out="new")), GROWING


def appended_from_itself(net):
    rows = net.Add("x", summary(net, "old"))
    return net.Add(summary(net, net.Concat("old", rows, "x", axis=1, out="new")), summary(net, "old")), GROWING


def last_rows(net):
    rows = net.Concat("old", "x", axis=1)
    net.Slice(rows, [-4], [99], [1], out="new")
    return summary(net, rows), GROWING


def delay_line(net):
    rows = net.Concat("old", "x", axis=1)
    net.Slice(rows, [-ROWS], [99], [1], out="new")
    return summary(net, rows), FIXED


def scattered(net, rows="x"):
    starts = net.Mod(net.ArgMax(net.Flatten("x"), axis=1, keepdims=0), 3)
    return summary(net, net.TensorScatter("old", rows, starts, axis=1, out="new")), FIXED


def scattered_from_itself(net):
    return scattered(net, net.Slice("old", [0], net.Shape("x", start=1, end=2), [1]))


def read_after_the_scatter(net):
    return net.ReduceSum(net.Mul(scattered(net, net.Cos("x"))[0], net.Add("old", "new")), [1]), FIXED


def recurrent(net, shape=("batch", 1, WIDTH)):
    return net.Neg(net.Tanh(net.Add("old", summary(net, "x")), out="new")), shape


def recurrent_with_an_unnamed_batch(net):
    return recurrent(net, (None, 1, WIDTH))


@pytest.mark.parametrize(
    "update",
    [
        appended,
        prepended,
        appended_from_itself,
        last_rows,
        delay_line,
        scattered,
        scattered_from_itself,
        read_after_the_scatter,
        recurrent,
        recurrent_with_an_unnamed_batch,
    ],
)
def test_chunks_of_several_lengths(update, device):
    net = tiny.Net()
    result, shape = update(net)
    net.Identity(result, out="y")
    model = net.model({"x": ("batch", "chunk", WIDTH), "old": shape}, "y new", opset=24)
    plain, context = kilnrt.build(model, "cpu"), kilnrt.Context(kilnrt.build(model, device, state={"old": "new"}))
    for _ in range(2):
        state = np.zeros((BATCH, 0 if shape == GROWING else shape[1], WIDTH), np.float32)
        for seed, length in enumerate([3, 1, 1, 1, 2, 1]):
            x = noise(BATCH, length, WIDTH, seed=seed)
            expected = plain.run({"x": x, "old": state})
            assert_outputs_match(context.run({"x": x}) | {"new": context.read_state("old")}, expected, 1e-4)
            state = expected["new"]
        context.reset_state()
