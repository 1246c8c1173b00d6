"""Times the LSTM of `lstm_b1` as the LSTM operator, and as the Loop that converters from Keras write."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser

ALLOWED_RATIO = 1.2
STEPS, FEATURES, HIDDEN, OUTPUTS = 20, 12, 88, 4

MODEL = f"""<ir_version: 8, opset_import: ["" : 17]>
lstm (float[1, {STEPS}, {FEATURES}] x) => (float[1, {OUTPUTS}] y) <int64 none = {{0}}, int64 one = {{1}},
        int64 last = {{-1}}, int64 steps = {{{STEPS}}}, int64 endless = {{{2**63 - 1}}}, int64[1] second = {{1}}> {{
    by_time = Transpose <perm = [1, 0, 2]> (x)
    LAYER
    last_state = Gather(states, last)
    y = Gemm(last_state, dense, dense_bias)
}}"""
OPERATOR = f"""
    by_direction = LSTM <hidden_size = {HIDDEN}> (by_time, w, r, b)
    states = Squeeze(by_direction, second)"""
LOOP = """
    start = Less(none, steps)
    end_time, end_h, end_c, states = Loop <body = step (int64 n, bool go_on, int64 time, h, c) =>
            (bool more, int64 next_time, next_h, next_c, state) {
        input = Gather(by_time, time)
        from_input = MatMul(input, loop_w)
        from_state = MatMul(h, loop_r)
        summed = Add(from_input, from_state)
        gates = Add(summed, loop_b)
        i, o, f, g = Split <axis = 1> (gates)
        admit = Sigmoid(i)
        show = Sigmoid(o)
        keep = Sigmoid(f)
        news = Tanh(g)
        kept = Mul(keep, c)
        admitted = Mul(admit, news)
        next_c = Add(kept, admitted)
        squashed = Tanh(next_c)
        next_h = Mul(show, squashed)
        state = Identity(next_h)
        next_time = Add(time, one)
        more = Less(next_time, steps)
    }> (endless, start, none, zeros, zeros)"""


def write_model(layer: str, path: Path) -> None:
    random = np.random.default_rng(0)
    w, r, b = (random.normal(0, 0.1, (4 * HIDDEN, size)) for size in (FEATURES, HIDDEN, 1))
    weights = {"w": w[None], "r": r[None], "b": np.concatenate([b, 0 * b]).T}
    weights |= {"loop_w": w.T, "loop_r": r.T, "loop_b": b[:, 0], "zeros": np.zeros((1, HIDDEN))}
    weights |= {"dense": random.normal(0, 0.1, (HIDDEN, OUTPUTS)), "dense_bias": np.ones(OUTPUTS)}
    model = parser.parse_model(MODEL.replace("LAYER", layer))
    model.graph.initializer.extend(numpy_helper.from_array(x.astype(np.float32), name) for name, x in weights.items())
    path.write_bytes(model.SerializeToString())


def main() -> int:
    times, results = [], []
    with tempfile.TemporaryDirectory() as folder:
        model, outputs = Path(folder, "model.onnx"), Path(folder, "outputs.npz")
        for layer in (OPERATOR, LOOP):
            write_model(layer, model)
            report = subprocess.check_output(["kiln", "bench", model, "--json", "-o", outputs, *sys.argv[1:]])
            times.append(json.loads(report)["median_ms"])
            results.append(np.load(outputs)["y"])
    np.testing.assert_allclose(results[1], results[0], atol=1e-5)
    print(f"operator {times[0]:.4f} ms, loop {times[1]:.4f} ms, ratio {times[1] / times[0]:.3f}")
    return 0 if times[1] <= ALLOWED_RATIO * times[0] else 1


if __name__ == "__main__":
    sys.exit(main())
