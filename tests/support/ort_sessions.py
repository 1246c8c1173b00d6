"""ONNX Runtime sessions that use Kiln's provider."""

import onnxruntime

from kilnrt import ort_provider

NAME = "KilnExecutionProvider"
SLOW_TO_TUNE = "size-classes,rehearsal,chains,gemm.wgmma,gemm.mma,gemm.gemv,cublaslt"
VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def ep_device(device):
    if not any(found.ep_name == NAME for found in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(NAME, ort_provider.library_path())
    name = "cuda:0" if device == "cuda" else device
    return next(d for d in onnxruntime.get_ep_devices() if d.ep_name == NAME and d.ep_metadata["device"] == name)


def session_options(config=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for key, value in {"session.record_ep_graph_assignment_info": "1", **(config or {})}.items():
        options.add_session_config_entry(key, str(value))
    return options


def kiln_options(device="cpu", config=None, **provider_options):
    options = session_options(config)
    if device == "cuda":
        provider_options.setdefault("disable", SLOW_TO_TUNE)
    options.add_provider_for_devices([ep_device(device)], {key: str(value) for key, value in provider_options.items()})
    return options


def kiln_session(model, device="cpu", config=None, **provider_options):
    """A failure is raised, where ONNX Runtime would print it and go on without Kiln."""
    return onnxruntime.InferenceSession(model, kiln_options(device, config, **provider_options), enable_fallback=0)


def run(session, feeds):
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def assignment(session):
    """The operators of each of Kiln's parts, and those that the host runs, all sorted."""
    groups = [
        (group.ep_name == NAME, sorted(node.op_type for node in group.get_nodes()))
        for group in session.get_provider_graph_assignment_info()
    ]
    return [ops for is_kiln, ops in groups if is_kiln], sorted(
        op for is_kiln, ops in groups if not is_kiln for op in ops
    )
