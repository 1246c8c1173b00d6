"""The test cases of the onnx package, through kilnrt.backend, at the package's own tolerances."""

import copy
import os
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test import loader

import kilnrt
from kilnrt import backend

STORED_SETS = ("simple", "pytorch-converted", "pytorch-operator")  # onnx 1.24 has dropped the last two

ONNX_VERSION = tuple(map(int, onnx.__version__.split(".")[:2]))
with np.errstate(invalid="ignore"):
    INT4_WRAPS = np.float32(-9).astype(ml_dtypes.int4) == 7

# Cases whose expected values do not follow from the specification: a pattern, whether the installed packages have
# the fault, and the proof.
CONTRADICTIONS = [
    (
        "test_bernoulli|test_training_dropout(_default)?(_mask)?$",
        True,
        "They expect NumPy's random draws, though the specification names no generator.",
    ),
    (
        "test_cast(like)?_FLOAT(16)?_to_U?INT[24]",
        not INT4_WRAPS,
        "A float out of range is undefined. They expect what ml_dtypes gives: the low bits, as here, but 0 in 0.7.",
    ),
    (
        "test_dft_inverse",
        True,
        "Bin 5 of 10 of a real signal has no imaginary part. They expect a float32 FFT's noise, 1.9e-7 ± 1e-7.",
    ),
    (
        "test_logsoftmax_small_log_probability_float(32|64).*expanded",
        True,
        "The graph takes log(1 + 2 exp(-18)) in float32, or exp(-40) in float64. That sum is 1, but they expect no 0.",
    ),
    (
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        ONNX_VERSION >= (1, 24),
        "It has no pads, yet counts the taps that ceil_mode puts past the end. In onnx 1.23 the same case does not.",
    ),
    (
        "test_resize_downsample_scales_(linear|cubic)_align_corners",
        ONNX_VERSION < (1, 24),
        "They use a fractional length_resized, so the last corners do not align. onnx 1.24 corrects them.",
    ),
    (
        "test_maxunpool_export_with_output_shape",
        ONNX_VERSION < (1, 24),
        "Its indices are not into the output's shape, so it does not invert MaxPool. onnx 1.24 corrects it.",
    ),
]


def stored_values(folder, role, declarations):
    paths = sorted(folder.glob(f"{role}_*.pb"), key=lambda path: int(path.stem.split("_")[1]))
    return [
        numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        if declaration.type.HasField("sequence_type")
        else onnx.load_tensor(path)
        for path, declaration in zip(paths, declarations)
    ]


def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in loader.load_model_tests(kind="node")}
    for kind in set(STORED_SETS) & set(os.listdir(loader.DATA_DIR)):
        for case in loader.load_model_tests(kind=kind):
            case.model = onnx.load(Path(case.model_dir) / "model.onnx")
            case.data_sets = [
                (
                    stored_values(folder, "input", case.model.graph.input),
                    stored_values(folder, "output", case.model.graph.output),
                )
                for folder in sorted(Path(case.model_dir).glob("test_data_set_*"))
            ]
            cases[f"{kind}/{case.name}"] = case
    return dict(sorted(cases.items()))


def as_array(value):
    if isinstance(value, list):
        return [as_array(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def holds_strings(value):
    if isinstance(value, list):
        return any(map(holds_strings, value))
    return value is not None and np.asarray(value).dtype.kind in "OSU"


def why_out_of_scope(case):
    """The rules for what Kiln leaves out. Each such case must be refused."""
    nodes = case.model.graph.node
    inputs, outputs = as_array(list(case.data_sets[0][0])), as_array(list(case.data_sets[0][1]))
    if any(node.domain.startswith("ai.onnx.") for node in nodes):
        return "an ai.onnx.* domain"
    if holds_strings(inputs + outputs):
        return "strings"
    if any(node.op_type == "ImageDecoder" for node in nodes):
        return "ImageDecoder"
    return None


CASES = load_cases()
OUT_OF_SCOPE = {name: reason for name, case in CASES.items() if (reason := why_out_of_scope(case))}
CONTRADICTORY = {
    name for name in CASES if any(holds and re.match(pattern, name) for pattern, holds, _ in CONTRADICTIONS)
}
IN_SCOPE = [name for name in CASES if name not in OUT_OF_SCOPE and name not in CONTRADICTORY]


def assert_similar(actual, expected, case):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert len(actual) == len(expected)
        for got, wanted in zip(actual, expected):
            assert_similar(got, wanted, case)
    else:
        expected = np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(actual, expected)
            return
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol  # as in onnx's runner
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def run_case(case, device):
    prepared = backend.prepare(case.model, device.upper())
    for inputs, outputs in case.data_sets:
        assert_similar(prepared.run(as_array(list(inputs))), as_array(list(outputs)), case)


@pytest.mark.parametrize("name", IN_SCOPE)
def test_case(name, device):
    run_case(CASES[name], device)


def with_constant_inputs(case):
    """The case with all its tensors but the first as weights, which is how exporters write most of them."""
    model = copy.deepcopy(case.model)
    inputs, outputs = case.data_sets[0]
    given = []
    for declaration, value in zip(model.graph.input, as_array(list(inputs))):
        if given and declaration.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declaration.name))
        else:
            given.append(value)
    return SimpleNamespace(model=model, data_sets=[(given, outputs)], rtol=case.rtol, atol=case.atol)


def with_dynamic_sizes(case):
    """The same, with every size of the first input left open."""
    changed = with_constant_inputs(case)
    for declaration in changed.model.graph.input[:1]:
        for size in declaration.type.tensor_type.shape.dim:
            size.Clear()
    return changed


@pytest.mark.slow
@pytest.mark.parametrize("change", [with_constant_inputs, with_dynamic_sizes])
@pytest.mark.parametrize("name", [name for name in IN_SCOPE if "expanded" not in name])
def test_changed_case(name, change, device):
    if change is with_dynamic_sizes and name.startswith("test_constantofshape"):  # that leaves its output's rank open
        with pytest.raises(kilnrt.Error, match="must be known when the engine is built"):
            run_case(change(CASES[name]), device)
    else:
        run_case(change(CASES[name]), device)


@pytest.mark.parametrize("name", OUT_OF_SCOPE)
def test_out_of_scope_case_is_refused(name):
    with pytest.raises(kilnrt.Error, match=r"not support|unsupported operator"):
        run_case(CASES[name], "cpu")
