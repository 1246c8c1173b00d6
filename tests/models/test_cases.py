"""The models in cases/, each built around one thing that commonly goes wrong."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from ort_sessions import VERSION, assignment, kiln_session, run, session_options

import kilnrt
import kilnrt.tensorrt as trt

CASES = sorted(path.parent for path in (Path(__file__).parent.parent / "cases").rglob("model.onnx"))


def load_tensors(folder, pattern):
    tensors = [onnx.load_tensor(path) for path in folder.glob(pattern)]
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def check_data_sets(case, run_model):
    data_sets = sorted(case.glob("test_data_set_*"))
    assert data_sets
    for data_set in data_sets:
        outputs, expected = run_model(load_tensors(data_set, "input_*.pb")), load_tensors(data_set, "output_*.pb")
        assert outputs.keys() == expected.keys()
        for name, wanted in expected.items():
            where = f"{data_set.name}, output {name}"
            assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], wanted, rtol=1e-3, atol=1e-4, err_msg=where)
            else:
                np.testing.assert_array_equal(outputs[name], wanted, err_msg=where)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_one_engine_passes_every_data_set(case, device):
    check_data_sets(case, kilnrt.build(case / "model.onnx", device=device).run)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_through_onnx_runtime(case):
    try:
        alone = onnxruntime.InferenceSession(case / "model.onnx", session_options())
        check_data_sets(case, lambda feeds: run(alone, feeds))
    except Exception:
        pytest.skip("it fails in ONNX Runtime alone")
    session = kiln_session(case / "model.onnx")
    check_data_sets(case, lambda feeds: run(session, feeds))
    assert set(assignment(session)[1]) <= {"Squeeze"} or VERSION < (1, 27)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_after_a_network_has_written_it_again(case):
    network = kilnrt.Network.load(case / "model.onnx")
    network.nodes[0].name = "renamed"
    check_data_sets(case, kilnrt.build(network, device="cpu").run)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_tensorrts_parser_shows_the_outputs_that_its_engine_has(case):
    builder = trt.Builder(trt.Logger())
    network = builder.create_network()
    assert trt.OnnxParser(network, builder.logger).parse_from_file(str(case / "model.onnx"))
    engine = builder.build_engine(network, builder.create_builder_config())
    for output in map(network.get_output, range(network.num_outputs)):
        assert (output.dtype, output.shape) == (
            engine.get_tensor_dtype(output.name),
            engine.get_tensor_shape(output.name),
        )
