"""The provider's GPU memory, copies and streams, as IOBinding uses them."""

import ctypes
import gc

import numpy as np
import onnxruntime
import pytest
from helpers import BUILD, assert_outputs_match, make_model, node, noise
from onnxruntime import OrtValue
from ort_sessions import VERSION, ep_device, kiln_session

NVIDIA = 0x10DE
DOUBLING = make_model([node("Add", "x x")], {"x": ("n", 16)})
has_cuda_device = pytest.mark.skipif(
    VERSION < (1, 30), reason='before ONNX Runtime 1.30, "cuda" is no plugin\'s device'
)
can_queue = pytest.mark.skipif(VERSION < (1, 25), reason="ONNX Runtime 1.24 cannot wait for a provider")


def on_gpu(array):
    ep_device("cuda")
    return OrtValue.ortvalue_from_numpy(array, "gpu", 0, NVIDIA)


def to_host(value):
    array = np.empty(value.shape(), np.float32)
    onnxruntime.copy_tensors([value], [OrtValue.ortvalue_from_numpy(array)])
    return array


def bind(session, inputs, outputs):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    return binding


def without_waiting():
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


@pytest.fixture
def double(request, cuda):
    """The test double's counters."""
    if not request.config.getoption("--double"):
        pytest.skip("needs --double")
    library = ctypes.CDLL(str(BUILD / "double/libcuda.so.1"))
    library.kiln_double_calls.restype = library.kiln_double_resources.restype = ctypes.c_int64
    return library


def test_gpus_come_before_the_cpu(cuda):
    gpu = ep_device(cuda)
    names = [device.ep_metadata["device"] for device in onnxruntime.get_ep_devices() if device.ep_name == gpu.ep_name]
    assert names[0] == "cuda:0"
    assert gpu.device.type == onnxruntime.OrtHardwareDeviceType.GPU


@has_cuda_device
def test_bound_tensors_stay_on_the_gpu(cuda):
    session, x = kiln_session(DOUBLING, cuda), noise(5, 16)
    y = on_gpu(np.zeros_like(x))
    session.run_with_iobinding(bind(session, {"x": on_gpu(x)}, {"y": y}))
    np.testing.assert_array_equal(to_host(y), 2 * x)

    # By address, as PyTorch's tensors are, and with an output that the host allocates.
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, y.shape(), y.data_ptr())
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 4 * x)


def test_bound_runs_neither_allocate_nor_copy(double):
    session = kiln_session(DOUBLING, "cuda")
    binding = bind(session, {"x": on_gpu(noise(5, 16))}, {"y": on_gpu(noise(5, 16))})
    session.run_with_iobinding(binding)
    before = [double.kiln_double_calls(name) for name in (b"cuMemAlloc_v2", b"cuMemcpyAsync", b"cuStreamCreate")]
    assert all(before)
    for _ in range(5):
        session.run_with_iobinding(binding)
    assert before == [
        double.kiln_double_calls(name) for name in (b"cuMemAlloc_v2", b"cuMemcpyAsync", b"cuStreamCreate")
    ]


def test_memory_is_reused_and_given_back(double):
    def use_a_session():
        session = kiln_session(DOUBLING, "cuda")
        session.run(None, {"x": noise(1000, 16)})
        allocations = double.kiln_double_calls(b"cuMemAlloc_v2")
        for rows in range(990, 1010):
            session.run(None, {"x": noise(rows, 16)})
        assert double.kiln_double_calls(b"cuMemAlloc_v2") == allocations
        del session
        gc.collect()
        return double.kiln_double_resources()

    before = use_a_session()
    assert use_a_session() == before


def test_a_full_gpu_fails_the_run_only(double):
    session, out_of_memory = kiln_session(DOUBLING, "cuda"), 2
    session.run(None, {"x": noise(1, 16)})
    double.kiln_double_fail(b"cuMemAlloc_v2", out_of_memory, 0)
    np.testing.assert_array_equal(session.run(None, {"x": noise(300, 16)})[0], 2 * noise(300, 16))

    huge = kiln_session(
        make_model([node("Expand", "x shape")], {"x": ("n", 1)}, constants={"shape": [1, 1 << 28]}), "cuda"
    )
    with pytest.raises(Exception, match=r"out of GPU memory|allocate memory"):
        huge.run(None, {"x": noise(64, 1)})
    assert huge.run(None, {"x": noise(0, 1)})[0].shape == (0, 1 << 28)


@has_cuda_device
def test_a_tensor_outlives_its_session(cuda):
    session = kiln_session(DOUBLING, cuda)
    (y,) = session.run_with_ort_values(["y"], {"x": on_gpu(noise(2, 16))})
    binding = bind(session, {"x": y}, {})
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    kept = binding.get_outputs()[0]
    del session, binding
    gc.collect()
    np.testing.assert_array_equal(to_host(kept), 4 * noise(2, 16))


def test_copies_on_a_stream_of_the_hosts(cuda):
    stream = ep_device(cuda).create_sync_stream()
    assert stream.get_handle()
    value = on_gpu(np.zeros((3, 16), np.float32))
    onnxruntime.copy_tensors([OrtValue.ortvalue_from_numpy(noise(3, 16))], [value], stream)
    np.testing.assert_array_equal(to_host(value), noise(3, 16))


@can_queue
def test_a_queued_run_reports_at_the_wait(cuda):
    model = make_model([node("Gather", "table i")], {"i": (np.int64, [1])}, constants={"table": noise(5, 2)})
    session, y = kiln_session(model, cuda), on_gpu(noise(1, 2))
    bad, good = (bind(session, {"i": on_gpu(np.array([index]))}, {"y": y}) for index in (9, 3))
    session.run_with_iobinding(bad, without_waiting())
    with pytest.raises(Exception, match="out of range"):
        bad.synchronize_outputs()
    session.run_with_iobinding(good, without_waiting())
    good.synchronize_outputs()
    np.testing.assert_array_equal(to_host(y), noise(5, 2)[3:4])


@can_queue
def test_a_queued_run_with_host_tensors_is_whole(cuda):
    session = kiln_session(DOUBLING, cuda)
    for seed in range(5):
        x = noise(4000, 16, seed=seed)
        np.testing.assert_array_equal(session.run(None, {"x": x}, without_waiting())[0], 2 * x)


@can_queue
@pytest.mark.gpu
def test_runs_follow_the_users_stream():
    torch = pytest.importorskip("torch")
    stream = torch.cuda.Stream()
    session = kiln_session(DOUBLING, "cuda", user_compute_stream=stream.cuda_stream)
    x, y = torch.zeros(2, 64, 16, device="cuda")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    torch.cuda.synchronize()
    for _ in range(3):
        session.run_with_iobinding(binding)
    with torch.cuda.stream(stream):
        x.fill_(0), y + 1  # loading a kernel may wait for the whole GPU
        torch.cuda._sleep(10**9)
        x.fill_(3)
        session.run_with_iobinding(binding, without_waiting())
        assert not stream.query()
        z = y + 1
    stream.synchronize()
    assert_outputs_match({"z": z.cpu().numpy()}, {"z": np.full((64, 16), 7, np.float32)})
