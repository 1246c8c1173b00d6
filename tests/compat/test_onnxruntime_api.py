"""kilnrt.onnxruntime, held against ONNX Runtime itself."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import make_model, node, noise
from onnx import TensorProto, helper

import kilnrt
import kilnrt.onnxruntime as ort

CPU = ["CPUExecutionProvider"]
NEGATION = make_model([node("Neg", "x")], {"x": (None, "width")})
X = noise(4, 3)


def test_a_sequence_is_one_list():
    nodes = [node("SplitToSequence", "x", "rows"), node("Neg", "x")]
    model = onnx.load_from_string(make_model(nodes, {"x": X}, "rows y"))
    model.graph.output[0].CopyFrom(helper.make_tensor_sequence_value_info("rows", TensorProto.FLOAT, None))
    ours, theirs = (module.InferenceSession(model.SerializeToString(), providers=CPU) for module in (ort, onnxruntime))
    np.testing.assert_equal(ours.run(None, {"x": X}), theirs.run(None, {"x": X}))
    assert [(a.name, a.type) for a in ours.get_outputs()] == [(a.name, a.type) for a in theirs.get_outputs()]


def test_shapes_and_metadata(tmp_path):
    model = onnx.load_from_string(NEGATION)
    model.producer_name = "maker"
    helper.set_model_props(model, {"labels": "a,b"})
    onnx.save(model, tmp_path / "m.onnx")
    ours, theirs = (module.InferenceSession(tmp_path / "m.onnx", providers=CPU) for module in (ort, onnxruntime))
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [None, "width"]
    assert ours.get_outputs()[0].shape == [None, "width"]
    for name in "producer_name", "graph_name", "custom_metadata_map", "version":
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)


@pytest.mark.parametrize("provider", [("CUDAExecutionProvider", {"device_id": 63}), "CUDAExecutionProvder"])
def test_a_provider_that_cannot_be_used_gives_way_with_a_warning(provider):
    with pytest.warns(UserWarning, match="CUDAExecutionProv"):
        assert ort.InferenceSession(NEGATION, providers=[provider]).get_providers() == CPU


def test_what_would_change_results_is_obeyed_or_refused():
    options = ort.SessionOptions()
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(kilnrt.Error, match=r"GPU|driver"):
        ort.InferenceSession(NEGATION, options, [("CUDAExecutionProvider", {"device_id": 63})])
    with pytest.raises(kilnrt.Error, match="set_denormal_as_zero"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    table = {"trt_int8_enable": True, "trt_int8_calibration_table_name": "ranges.flatbuffers"}
    for settings, words in [({"user_compute_stream": "77"}, "user_compute_stream"), (table, "native")]:
        with pytest.raises(kilnrt.Error, match=words):
            ort.InferenceSession(NEGATION, providers=["TensorrtExecutionProvider"], provider_options=[settings])
    stop = ort.RunOptions()
    stop.terminate = True
    with pytest.raises(kilnrt.Error, match="terminate"):
        ort.InferenceSession(NEGATION, providers=CPU).run(None, {"x": X}, stop)


def test_io_binding():
    session, y = ort.InferenceSession(NEGATION, providers=CPU), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-X])
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal([y, *binding.copy_outputs_to_cpu()], [-X, -X])


def test_the_device_is_where_a_session_runs():
    assert (ort.get_device() == "CPU") == (ort.InferenceSession(NEGATION).get_providers() == CPU)
