"""ONNX's node tests, which must pass through the provider wherever they pass in both runtimes alone."""

import importlib
import re

import onnxruntime
import pytest
from helpers import ROOT
from ort_sessions import VERSION, assignment, kiln_session, session_options

pytestmark = pytest.mark.slow

SHARES = 8
# Sequences and optionals stay with the host, and so does control flow that hides ranks or that an old host cannot give.
MAY_BE_SPLIT = "seq|_opt|affine_grid.*expanded" + ("" if VERSION >= (1, 27) else "|expanded|loop|_if|scan")


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/onnx")
    return importlib.import_module("test_onnx_conformance")


def fault_of(suite, name, device):
    """What is wrong with the case in a session on Kiln's device, or with None in one without Kiln."""
    case = suite.CASES[name]
    model = case.model.SerializeToString()
    try:
        session = kiln_session(model, device) if device else onnxruntime.InferenceSession(model, session_options())
        names = [declaration.name for declaration in session.get_inputs()]
        for inputs, outputs in case.data_sets:
            actual = session.run(None, dict(zip(names, suite.as_array(list(inputs)))))
            suite.assert_similar(actual, suite.as_array(list(outputs)), case)
        if device and name not in suite.OUT_OF_SCOPE and not re.search(MAY_BE_SPLIT, name):
            assert assignment(session)[1] == []
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("share", range(SHARES))
def test_cases(suite, share, device):
    names = [name for name in suite.CASES if name not in suite.CONTRADICTORY][share::SHARES]
    names = [name for name in names if not fault_of(suite, name, None)]
    assert len(names) > 100
    assert {name: fault for name in names if (fault := fault_of(suite, name, device))} == {}
