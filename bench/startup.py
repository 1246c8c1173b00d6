"""How long a model takes to build, with an empty cache and with a warm one, and its engine to load.

    python bench/startup.py MODEL.onnx... [--device cuda] [--precision fp16] [--warm-only]

Each figure comes from a new process, which has already started the device by building a trivial model.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

from onnx import TensorProto, helper

import kilnrt


def trivial_model() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "trivial", [x], [y])
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())


def measure(source: Path, engine: Path, device: str, precision: str) -> str:
    started = kilnrt.build(trivial_model(), device)
    start = time.perf_counter()
    if source == engine:
        loaded = kilnrt.load(engine, started.device, exact=True)
        seconds = time.perf_counter() - start
        sizes = loaded.describe()["memory"]
        return f"{seconds:.3f} s; activations {sizes['activation_bytes'] / sizes['live_peak_bytes']:.3f}x the live peak"
    built = kilnrt.build(source, started.device, precision)
    seconds = time.perf_counter() - start
    built.save(engine)
    return f"{seconds:.3f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--warm-only", action="store_true", help="use the usual cache, which has seen the models")
    arguments = parser.parse_args()
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            engine = Path(folder) / "model.engine"
            stages = [("warm build", model), ("load", engine)]
            if not arguments.warm_only:
                os.environ["KILN_CACHE_DIR"] = folder
                stages.insert(0, ("cold build", model))
            for label, source in stages:
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    result = process.apply(measure, (source, engine, arguments.device, arguments.precision))
                print(f"{model.stem}: {label} {result}", flush=True)


if __name__ == "__main__":
    main()
