"""Write the acceptance cases in the ONNX backend-test layout.

Usage: python make_cases.py OUTPUT_FOLDER

Expected outputs come from onnxruntime with graph optimisations off. They are
compared with the ONNX reference evaluator where it can judge the model, and
must survive a small change to the inputs.
"""

import argparse
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import export_cases
import folding_cases
import numpy as np
import onnx
import onnxruntime as ort
import operator_cases
import size_cases
from net import Array, Case, Feed, uniform
from numpy.random import Generator
from onnx import inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

CASES = [*size_cases.CASES, *operator_cases.CASES, *export_cases.CASES, *folding_cases.CASES]
RTOL, ATOL = 1e-3, 1e-4
MAX_CASE_BYTES = 150_000


def run(model_path: Path, feed: Feed) -> list[Array]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = ort.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    return session.run(None, feed)


def require_close(label: str, got: Sequence[Array], want: Sequence[Array]) -> None:
    """Demand a fifth of the published tolerance, and exact non-float values."""
    for index, (actual, expected) in enumerate(zip(got, want, strict=True)):
        where = f"{label}, output {index}"
        if expected.dtype == np.float32:
            np.testing.assert_allclose(actual, expected, RTOL / 5, ATOL / 5, False, where, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, where, strict=True)


def nudged(rng: Generator, feed: Feed) -> Feed:
    """The same inputs with every float moved by a few units in the last place."""
    return {
        name: np.asarray(value * uniform(rng, 1 - 1e-6, 1 + 1e-6, *value.shape)) if value.dtype == np.float32 else value
        for name, value in feed.items()
    }


def write_case(build: Callable[[Generator], Case], root: Path) -> None:
    name = build.__name__
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    case = build(rng)
    case.model.graph.name = name
    folder = root / name
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    model_path = folder / "model.onnx"
    onnx.save(case.model, model_path)
    onnx.checker.check_model(model_path, full_check=True)

    graph = case.model.graph
    for index, feed in enumerate(case.feeds):
        label = f"{name}, data set {index}"
        expected = run(model_path, feed)
        require_close(f"{label}, nudged", run(model_path, nudged(rng, feed)), expected)
        if not case.reference_gap:
            inlined = inliner.inline_local_functions(onnx.load(model_path))
            with np.errstate(invalid="ignore"):
                reference = ReferenceEvaluator(inlined).run(None, feed)
            require_close(f"{label}, reference", reference, expected)

        data = folder / f"test_data_set_{index}"
        data.mkdir()
        fed = [info.name for info in graph.input if info.name in feed]
        for k, key in enumerate(fed):
            tensor = numpy_helper.from_array(feed[key], key)
            onnx.save_tensor(tensor, data / f"input_{k}.pb")
        for k, (info, value) in enumerate(zip(graph.output, expected, strict=True)):
            tensor = numpy_helper.from_array(value, info.name)
            onnx.save_tensor(tensor, data / f"output_{k}.pb")

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size >= MAX_CASE_BYTES:
        raise ValueError(f"{name} takes {size} bytes")
    note = f" (no reference check: {case.reference_gap})" if case.reference_gap else ""
    print(f"{name}: {len(case.feeds)} data sets, {size} bytes{note}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the acceptance cases.")
    parser.add_argument("output", type=Path, help="folder that receives the cases")
    root = parser.parse_args().output
    for build in CASES:
        write_case(build, root)


if __name__ == "__main__":
    main()
