"""What dynamic shapes cost: one BERT-base engine for batch 1 to 32 and length 1 to 384, beside a static one.

    python bench/dynamic.py [--folder DIR] [--shapes 1000] [--build-only]

The model and the two engines are kept in the folder. The cost of meeting a shape is how much longer a run takes, by the
host's clock, than it does once the shape has settled.
"""

import argparse
import ctypes
import json
import resource
import subprocess
import time
from pathlib import Path

import numpy as np

import kilnrt

INPUTS = ("input_ids", "attention_mask")
SMALLEST, USUAL, LARGEST = (1, 1), (8, 128), (32, 384)
WIDTH = 768
MIB = 1 << 20


def export(path: Path) -> None:
    import torch
    from workloads import Bert

    example = tuple(torch.ones(USUAL, dtype=torch.int64) for _ in INPUTS)
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    with torch.no_grad():
        torch.onnx.export(Bert().eval(), example, path, input_names=list(INPUTS), dynamic_axes=axes, dynamo=False)


def median_ms(engine: Path) -> float:
    report = subprocess.run(["kiln", "bench", engine, "--json"], capture_output=True, check=True).stdout
    return float(json.loads(report)["median_ms"])


def memory_mib() -> tuple[int, int]:
    """The GPU's memory in use, and this process's largest resident size."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return (total.value - free.value) // MIB, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def meet_shapes(path: Path, count: int) -> None:
    engine = kilnrt.load(path, "cuda", exact=True)
    context = kilnrt.Context(engine)._native
    ones = np.ones(LARGEST, np.int64)
    for name in INPUTS:
        address = engine._native.allocate(ones.nbytes)
        engine._native.copy(address, ones.ctypes.data, ones.nbytes)
        context.bind(name, address, ones.nbytes, True)
    size = ones.size * WIDTH * np.dtype(np.float32).itemsize
    context.bind(engine.outputs[0].name, engine._native.allocate(size), size, True)

    def run_ms(shape: tuple[int, ...]) -> float:
        start = time.perf_counter()
        for name in INPUTS:
            context.set_shape(name, shape)
        context.run()
        return (time.perf_counter() - start) * 1e3

    run_ms(LARGEST)
    places = np.random.default_rng(0).choice(ones.size, count, replace=False)
    times = []
    for number, place in enumerate(places):
        shape = tuple(int(size) + 1 for size in np.unravel_index(place, LARGEST))
        times.append([run_ms(shape) for _ in range(3)])
        if number + 1 in (count // 4, count // 2, count):
            print("after {} shapes: {} MiB of the GPU in use, {} MiB resident".format(number + 1, *memory_mib()))
    first, second, settled = np.transpose(times)
    for label, cost in [("first run", first - settled), ("second run, which records a graph", second - settled)]:
        print(f"cost of a shape's {label}: median {np.median(cost):.3f} ms, p99 {np.percentile(cost, 99):.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/workloads"))
    parser.add_argument("--shapes", type=int, default=1000)
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    model = arguments.folder / "bert_dynamic.onnx"
    if not model.exists():
        export(model)
    dynamic, static = (arguments.folder / f"bert_{kind}.engine" for kind in ("dynamic", "static"))
    for path, shapes in [(dynamic, (SMALLEST, USUAL, LARGEST)), (static, (USUAL, USUAL, USUAL))]:
        if not path.exists():
            kilnrt.build(model, "cuda", "fp16", shapes=dict.fromkeys(INPUTS, shapes)).save(path)
    if not arguments.build_only:
        with_ranges, fixed = median_ms(dynamic), median_ms(static)
        print(f"at {USUAL}: dynamic {with_ranges:.4f} ms, static {fixed:.4f} ms, ratio {with_ranges / fixed:.3f}")
        meet_shapes(dynamic, arguments.shapes)


if __name__ == "__main__":
    main()
