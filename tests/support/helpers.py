"""What the tests share: making small models, and holding Kiln's answers against ONNX Runtime's."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import kilnrt

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD", ROOT / "build")).resolve()
DIGITS = ROOT / "examples/digits"


def node(op, inputs, outputs="y", **attributes):
    """An ONNX node. `op` may start with a domain. Names are a list, or one string with spaces between them."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    domain, _, op_type = op.rpartition(".")
    return helper.make_node(op_type, inputs, outputs, domain=attributes.pop("domain", domain or None), **attributes)


def value_info(name, like):
    """`like` is an array, a shape of float32 (sizes or symbol names), or (dtype, shape)."""
    if hasattr(like, "dtype") and not isinstance(like, type):
        like = (like.dtype, like.shape)
    dtype, shape = like if len(like) == 2 and isinstance(like[1], list | tuple) else (np.float32, like)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_model(nodes, inputs, outputs=None, constants=None, opset=21):
    """The bytes of a model. `inputs` maps names to what `value_info` takes; `outputs` default to the last node's."""
    outputs = outputs.split() if isinstance(outputs, str) else outputs or list(filter(None, nodes[-1].output))
    graph = helper.make_graph(
        nodes,
        "test",
        [value_info(name, like) for name, like in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(opsets), 7)
    opsets += [helper.make_opsetid(domain, 1) for domain in sorted({n.domain for n in nodes} - {"", "ai.onnx"})]
    return helper.make_model(graph, opset_imports=opsets, ir_version=version).SerializeToString()


def noise(*shape, dtype=np.float32, seed=0):
    """Normal values that depend only on the shape and the seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def reference(model, feeds):
    """ONNX Runtime's outputs by name, for a model as bytes or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def relative_error(actual, expected):
    """The relative L2 error."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), np.finfo(np.float64).tiny))


def assert_outputs_match(actual, expected, tolerance=1e-5):
    """Names, types, shapes, integers, infinities and NaNs are equal; other floats are within a relative L2 error."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        got = np.asarray(actual[name])
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        rounded = np.isfinite(wanted) if "float" in wanted.dtype.name else np.zeros(wanted.shape, bool)
        np.testing.assert_array_equal(got[~rounded], wanted[~rounded], err_msg=name)
        error = relative_error(got[rounded], wanted[rounded])
        assert error <= tolerance, f"output {name} has a relative error of {error:.3g}"


def check_model(model, feeds, device="cpu", tolerance=1e-5, **options):
    """Builds and runs the model, asserts that it agrees with ONNX Runtime, and returns the engine."""
    engine = kilnrt.build(model, device=device, **options)
    assert_outputs_match(engine.run(feeds), reference(model, feeds), tolerance)
    return engine


def build_watched(path, progress):
    """Builds for the CPU through the C API, which calls `progress(phase)`. Returns the error's message, or None."""
    library = ctypes.CDLL(str(BUILD / "libkiln.so"))
    library.kiln_engine_build.restype = ctypes.c_void_p
    library.kiln_status_message.restype = ctypes.c_char_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    callback = signature(lambda _user, phase, _done, _total: bool(progress(phase.decode())))
    options, engine = ctypes.c_void_p(), ctypes.c_void_p()
    library.kiln_options_create(ctypes.byref(options))
    library.kiln_options_set(options, b"device", b"cpu")
    library.kiln_options_set_progress(options, callback, None)
    status = ctypes.c_void_p(library.kiln_engine_build(bytes(path), options, ctypes.byref(engine)))
    message = library.kiln_status_message(status).decode() if status else None
    library.kiln_status_free(status)
    library.kiln_engine_destroy(engine)
    library.kiln_options_destroy(options)
    return message


def kiln(*arguments, status=0, **options):
    """Runs the command, asserts its exit status, and returns the finished process."""
    command = [BUILD / "kiln", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
    assert process.returncode == status, process.stderr
    return process


def skip_without_tensor_cores(engine, precision):
    """For a test of a tactic that the engine's GPU cannot have in this precision."""
    sm = int(re.search(r"sm_(\d+)", engine.describe()["description"])[1])
    if sm < (75 if precision == "fp16" else 80) or (precision == "fp32" and sm in (86, 89, 120, 121)):
        pytest.skip(f"sm_{sm} does not multiply {precision} on tensor cores")


def build_ahead(model, arch, **options):
    """Builds for an absent GPU, or skips the test where there is no NVRTC."""
    try:
        return kilnrt.build(model, arch=arch, **options)
    except kilnrt.Error as error:
        if "Install NVRTC" in str(error):
            pytest.skip("needs NVRTC")
        raise
