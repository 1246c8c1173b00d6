"""Times a workload through torch.compile(backend="kiln"), beside the engine that Kiln builds from its ONNX file.

    python torch_compile.py [--device DEVICE] [--precision TYPE] [--dynamic] [NAME...]

The two take turns, so that both meet the same clocks. "queued" is the mean of calls made back to back, and "waited"
that of calls which each wait for the GPU, and so also count the host's work before the launch.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from workloads import WORKLOADS, export, first

import kilnrt

ROUNDS, SECONDS_PER_ROUND = 9, 0.04
HEADING = f"{'workload':16}{'calls':8}{'Kiln ms':>9}{'compiled ms':>13}{'ratio':>7}{'errors':>18}{'first call s':>14}"

Call = Callable[[], object]


def mean_ms(call: Call, wait: Call, count: int, waits_for_each: bool) -> float:
    call()  # the first of a queue has nothing to hide behind
    if waits_for_each:
        wait()
    began = time.perf_counter()
    for _ in range(count):
        call()
        if waits_for_each:
            wait()
    wait()
    return (time.perf_counter() - began) * 1e3 / (count + (not waits_for_each))


def prepare(name: str, device: str, precision: str, dynamic: bool) -> Callable[[], None]:
    """Builds both, and returns the function that times them."""
    with tempfile.TemporaryDirectory() as folder:
        export(name, Path(folder))
        engine = kilnrt.build(f"{folder}/{name}.onnx", device, precision)
        expected = torch.from_numpy(np.load(f"{folder}/{name}.reference.npy")).to(device)
    module, inputs = WORKLOADS[name].make()
    inputs = {key: value.to(device) for key, value in inputs.items()}
    outputs = {
        info.name: torch.empty(info.shape, dtype=getattr(torch, info.dtype.name), device=device)
        for info in engine.outputs
    }
    context = kilnrt.Context(engine)
    context.bind(inputs, outputs)
    context.run()

    options = {"precision": precision, "fallback": False}
    model = torch.compile(module.to(device), backend="kiln", dynamic=dynamic, options=options)
    compiled = functools.partial(model, *inputs.values())
    began = time.monotonic()
    results = [next(iter(outputs.values())), first(compiled())]
    first_call = time.monotonic() - began
    errors = " / ".join(f"{(result - expected).norm() / expected.norm():.2g}" for result in results)
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize

    def report() -> None:
        count = max(1, round(SECONDS_PER_ROUND * 1e3 / mean_ms(context.enqueue, wait, 3, True)))
        for label, waits in [("queued", False), ("waited", True)]:
            rounds = [
                [mean_ms(call, wait, count, waits) for call in (context.enqueue, compiled)] for _ in range(ROUNDS)
            ]
            own, through = map(statistics.median, zip(*rounds))
            print(f"{name:16}{label:8}{own:9.3f}{through:13.3f}{through / own:7.3f}{errors:>18}{first_call:14.1f}")

    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50_b32", "bert_b32_s384"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--dynamic", action="store_true", help="compile with dynamic shapes")
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    reports = [prepare(name, flags.device, flags.precision, flags.dynamic) for name in flags.names]
    print(HEADING)
    for report in reports:
        report()
