"""The GPU's depthwise kernel and its chains of layers, with every candidate checked while building."""

import numpy as np
import pytest
from helpers import assert_outputs_match, check_model, make_model, node, noise, reference

import kilnrt

TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3}


class Net:
    """Collects nodes and their weights."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def add(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(op, names, f"t{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def conv(self, x, inputs, outputs, window, group=1, **attributes):
        weights = noise(outputs, inputs // group, *window, seed=len(self.nodes))
        attributes.setdefault("pads", [size // 2 for size in window] * 2)
        return self.add(
            "Conv", x, weights / np.float32(weights[0].size ** 0.5), noise(outputs), group=group, **attributes
        )

    def silu(self, x):
        return self.add("Mul", x, self.add("Sigmoid", x))

    def gate(self, x, channels, hidden, pooled=None):
        squeezed = self.silu(self.conv(self.add("GlobalAveragePool", pooled or x), channels, hidden, [1, 1]))
        return self.add("Mul", x, self.add("Sigmoid", self.conv(squeezed, hidden, channels, [1, 1])))


@pytest.fixture
def check(cuda, monkeypatch):
    def build_and_compare(tactic, net, declared, runs, precision="fp16", **options):
        monkeypatch.setenv("KILN_TACTIC", tactic)
        model = make_model(net.nodes, {"x": declared}, constants=net.constants)
        engine = kilnrt.build(model, device="cuda", precision=precision, **options)
        assert tactic in [layer["tactic"] for layer in engine.describe()["layers"]]
        for shape in runs:
            feeds = {"x": noise(*shape)}
            assert_outputs_match(engine.run(feeds), reference(model, feeds), TOLERANCES[precision])
        return engine

    return build_and_compare


@pytest.mark.parametrize(
    ("shape", "window", "attributes", "precision"),
    [
        ((2, 24, 15, 13), [3, 3], {"strides": [2, 1]}, "fp16"),
        ((1, 6, 9, 9), [5, 5], {"dilations": [2, 1]}, "fp32"),
        ((3, 5, 31), [7], {}, "fp16"),
    ],
)
def test_depthwise(check, shape, window, attributes, precision):
    net = Net()
    net.silu(net.conv("x", shape[1], shape[1], window, group=shape[1], **attributes))
    check("depthwise", net, shape, [shape], precision)


def test_a_gate_takes_in_the_depthwise_convolution_before_it(check):
    net = Net()
    gated = net.gate(net.silu(net.conv("x", 48, 48, [3, 3], group=48)), 48, 6)
    net.conv(gated, 48, 8, [1, 1])
    profile = {"x": ((1, 48, 3, 3), (2, 48, 12, 12), (3, 48, 20, 20))}
    engine = check("conv.squeeze_excite", net, ["n", 48, "h", "w"], [(3, 48, 17, 9), (1, 48, 3, 3)], shapes=profile)
    assert len(engine.describe()["layers"]) == 3


def test_a_gate_may_pool_its_channels_in_another_order(cuda, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", "conv.squeeze_excite")
    net = Net()
    x = net.conv("x", 16, 16, [3, 3], group=16)
    backwards = net.add("Slice", x, *np.array([[-1], [-17], [1], [-1]]))
    net.conv(net.gate(x, 16, 4, pooled=backwards), 16, 8, [1, 1])
    feeds = {"x": noise(2, 16, 8, 8)}
    check_model(make_model(net.nodes, feeds, constants=net.constants), feeds, cuda)


def test_a_layer_that_reads_only_padding_makes_no_gate(cuda, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", "conv.squeeze_excite")
    net = Net()
    x = net.conv("x", 8, 16, [1, 1])
    squeezed = net.silu(net.conv(net.add("GlobalAveragePool", x), 16, 4, [1, 1], pads=[1] * 4, strides=[3, 3]))
    net.conv(net.add("Mul", x, net.add("Sigmoid", net.conv(squeezed, 4, 16, [1, 1]))), 16, 8, [1, 1])
    feeds = {"x": noise(2, 8, 6, 6)}
    check_model(make_model(net.nodes, feeds, constants=net.constants), feeds, cuda)


@pytest.mark.parametrize(("channels", "hidden", "precision"), [(672, 28, "fp16"), (10, 3, "fp32")])
def test_a_gate_with_a_residual(check, channels, hidden, precision):
    net = Net()
    x = net.conv("x", 8, channels, [1, 1])
    net.conv(net.add("Relu", net.add("Add", net.gate(x, channels, hidden), x)), channels, 8, [1, 1])
    check("conv.squeeze_excite", net, (2, 8, 5, 7), [(2, 8, 5, 7)], precision)


@pytest.mark.parametrize(
    ("shape", "outputs", "window", "attributes"),
    [
        ((1, 16, 5, 9, 20), 32, [3, 3, 3], {}),
        ((2, 3, 21, 19), 24, [5, 3], {"strides": [2, 2]}),
        ((2, 40, 150), 3, [3], {"dilations": [2]}),
    ],
)
def test_halo_tiles_absorb_the_copy_of_their_input(check, shape, outputs, window, attributes):
    net = Net()
    net.add("Relu", net.conv("x", shape[1], outputs, window, **attributes))
    layers = check("conv.direct", net, shape, [shape]).describe()["layers"]
    assert [layer["kind"] for layer in layers if layer["kind"] != "repair"] == ["chain"]


def test_halo_tiles_take_any_image_size(check):
    net = Net()
    x = net.conv(net.add("MaxPool", "x", kernel_shape=[2, 2], strides=[2, 2]), 8, 64, [3, 3])
    net.add("Add", x, net.conv(x, 64, 64, [1, 3]))
    check(
        "conv.direct",
        net,
        ["n", 8, "h", "w"],
        [(1, 8, 2, 2), (2, 8, 22, 38)],
        shapes={"x": ((1, 8, 2, 2), (1, 8, 12, 20), (2, 8, 40, 40))},
    )


def test_a_u_net_runs_on_chip(check):
    net = Net()
    skip = net.add("Relu", net.conv("x", 6, 16, [3]))
    low = net.add("Relu", net.conv(net.add("MaxPool", skip, kernel_shape=[2], strides=[2]), 16, 24, [3]))
    low = net.add("Add", low, net.conv(low, 24, 24, [3]))
    up = net.add(
        "Resize",
        low,
        "",
        np.array([1, 1, 2], np.float32),
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    net.conv(net.add("Relu", net.conv(net.add("Concat", up, skip, axis=1), 40, 16, [3])), 16, 1, [1])
    engine = check(
        "conv.resident",
        net,
        ["n", 6, 44],
        [(1, 6, 44), (19, 6, 44)],
        shapes={"x": ((1, 6, 44), (20, 6, 44), (40, 6, 44))},
    )
    assert len(engine.describe()["layers"]) == 1


def test_a_stack_of_strided_two_dimensional_layers(check):
    net = Net()
    net.conv(net.add("Tanh", net.conv("x", 8, 12, [3, 3], strides=[2, 2])), 12, 10, [3, 3])
    check("conv.resident", net, (9, 8, 11, 14), [(9, 8, 11, 14)])
