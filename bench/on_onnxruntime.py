"""What ONNX Runtime adds: workloads through Kiln's execution provider with bound buffers, beside Kiln alone.

    python bench/on_onnxruntime.py [NAME...] [--device cuda] [--precision fp16]

Each time is by the host's clock, and is the median of rounds in which the four ways take turns. A run that is waited
for ends before the next starts. Queued runs follow each other on a stream, so theirs is the GPU's time.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from run import BUILD, export_missing

import kilnrt
from kilnrt import ort_provider

ROUNDS, ROUND_SECONDS = 15, 0.05

# How to start a run, and how to wait for all that have been started.
Way = tuple[Callable[[], object], Callable[[], object]]


def mean_ms(way: Way, runs: int) -> float:
    start_run, wait = way
    start = time.perf_counter()
    for _ in range(runs):
        start_run()
    wait()
    return (time.perf_counter() - start) * 1e3 / runs


def median_ms(ways: list[Way]) -> list[float]:
    settled = [mean_ms(way, 3) for way in ways * 2][-1]
    runs = max(1, round(ROUND_SECONDS * 1e3 / settled))
    rounds = [[mean_ms(way, runs) for way in ways] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds)]


def measure(stem: Path, device: str, precision: str) -> None:
    model = stem.with_suffix(".onnx")
    inputs = {name: torch.from_numpy(array).to(device) for name, array in np.load(f"{stem}.inputs.npz").items()}
    expected = np.load(f"{stem}.reference.npy")
    own_output, hosted_output = (torch.zeros(expected.shape, device=device) for _ in range(2))

    engine = kilnrt.build(model, device, precision)
    context, output = kilnrt.Context(engine), engine.outputs[0].name
    context.bind(inputs, {output: own_output})

    start = time.perf_counter()
    providers = [(ort_provider.NAME, {"device": device, "precision": precision})]
    session = onnxruntime.InferenceSession(model, providers=providers, enable_fallback=0)
    start_seconds = time.perf_counter() - start
    binding, queued = session.io_binding(), onnxruntime.RunOptions()
    queued.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for info in engine.inputs:
        binding.bind_input(info.name, device, 0, info.dtype, inputs[info.name].shape, inputs[info.name].data_ptr())
    binding.bind_output(output, device, 0, np.float32, expected.shape, hosted_output.data_ptr())

    own, hosted, own_queued, hosted_queued = median_ms(
        [
            (context.run, lambda: None),
            (lambda: session.run_with_iobinding(binding), lambda: None),
            (context.enqueue, context.synchronize),
            (lambda: session.run_with_iobinding(binding, queued), binding.synchronize_outputs),
        ]
    )
    errors = [
        np.linalg.norm(y.cpu().numpy() - expected) / np.linalg.norm(expected) for y in (own_output, hosted_output)
    ]
    print(
        f"{stem.name}: waited for, {hosted:.4f} ms against {own:.4f} ({hosted / own:.3f}x); "
        f"queued, {hosted_queued:.4f} against {own_queued:.4f} ({hosted_queued / own_queued:.3f}x); "
        f"error {errors[1]:.2g} against {errors[0]:.2g}; the session started in {start_seconds:.2f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["resnet50_b32", "bert_b32_s384"])
    parser.add_argument("--folder", type=Path, default=BUILD / "workloads", help="holds the exports")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", default="fp16")
    options = parser.parse_args()
    export_missing(options.names, options.folder)
    ort_provider.register()
    for name in options.names:
        measure(options.folder / name, options.device, options.precision)


if __name__ == "__main__":
    main()
