"""The Triton backend in the real server of nvidia-pytriton, which listens on loopback alone."""

import collections
import contextlib
import json
import os
import platform
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import BUILD, DIGITS, assert_outputs_match, make_model, node, noise, reference

import kilnrt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="the server is for x86-64")]
LOOPBACK = "127.0.0.1"
IMAGES = np.load(DIGITS / "images.npy")
DIGITS_MODEL = (DIGITS / "digits.onnx").read_bytes()
TABLE = noise(20_000, 64)  # 5 MB, so that a leak of it shows
LOOKUP = make_model([node("Gather", "table ids")], {"ids": (np.int64, ["n", "m"])}, constants={"table": TABLE})
CPU = [{"kind": "KIND_CPU"}]
WAITS_FOR_COMPANY = {"max_queue_delay_microseconds": 20_000}


def server_program():
    # The package needs a NumPy older than 2 for its Python part, so it is kept out of the environment.
    folder = BUILD / "nvidia-pytriton"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, "nvidia-pytriton==0.7.0"], check=True)
    return folder / "pytriton/tritonserver/bin/tritonserver"


class Triton:
    def __init__(self, folder, *flags):
        self.models, self.log = folder / "models", folder / "log"
        self.models.mkdir()
        self.clients = []
        # As the docs say to do beside other backends.
        (folder / "backends").mkdir()
        (folder / "backends/kiln").symlink_to(Path(kilnrt.triton_backend_dir()) / "kiln")
        with socket.create_server((LOOPBACK, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
            self.ports = {"http": first.getsockname()[1], "grpc": second.getsockname()[1]}
        command = [
            server_program(),
            f"--model-repository={self.models}",
            f"--backend-directory={folder}/backends",
            "--model-control-mode=explicit",
            "--allow-metrics=false",
            *(f"--{protocol}-address={LOOPBACK}" for protocol in self.ports),
            *(f"--{protocol}-port={port}" for protocol, port in self.ports.items()),
            *flags,
        ]
        # With one heap that gives memory back, the resident size shows leaks.
        environment = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        def is_listening(port):
            assert self.process.poll() is None, self.log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex((LOOPBACK, port)) == 0

        with contextlib.ExitStack() as unless_it_starts:
            unless_it_starts.callback(self.process.kill)
            wait_until(lambda: all(map(is_listening, self.ports.values())))
            self.control = self.client().raw
            unless_it_starts.pop_all()
        return self

    def __exit__(self, *_):
        for client in self.clients:  # the server waits for them
            client.raw.close()
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log.read_text()

    def client(self, protocol="http"):
        self.clients.append(client := Client(protocol, self.ports[protocol]))
        return client

    def write(self, name, content, file="model.onnx"):
        (self.models / name / "1").mkdir(parents=True, exist_ok=True)
        (self.models / name / "1" / file).write_bytes(content)

    def load(self, name, content, file="model.onnx", **config):
        """Returns the configuration as it was completed."""
        self.write(name, content, file)
        config["parameters"] = {key: {"string_value": value} for key, value in config.get("parameters", {}).items()}
        client = self.control
        client.load_model(name, config=json.dumps({"backend": "kiln", "instance_group": CPU, **config}))
        return client.get_model_config(name)

    def usage(self):
        """Resident megabytes, threads and open files."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        kilobytes, threads = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("VmRSS", "Threads"))
        return np.array([kilobytes / 1000, threads, len(os.listdir(f"/proc/{self.process.pid}/fd"))])


class Client:
    def __init__(self, protocol, port):
        import tritonclient.grpc
        import tritonclient.http

        self.api = getattr(tritonclient, protocol)
        options = {"channel_args": [("grpc.enable_http_proxy", 0)]} if protocol == "grpc" else {}
        self.raw = self.api.InferenceServerClient(f"{LOOPBACK}:{port}", **options)

    def infer(self, model, feeds, names=("y",), **options):
        from tritonclient.utils import np_to_triton_dtype

        inputs = [self.api.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in feeds.items()]
        for given, array in zip(inputs, feeds.values()):
            given.set_data_from_numpy(array)
        result = self.raw.infer(model, inputs, outputs=list(map(self.api.InferRequestedOutput, names)), **options)
        return {name: result.as_numpy(name) for name in names}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with Triton(tmp_path_factory.mktemp("triton")) as server:
        yield server


@pytest.fixture
def refusal():
    from tritonclient.utils import InferenceServerException

    return InferenceServerException


@pytest.fixture
def instances(place):
    return [{"kind": "KIND_CPU", "count": 2} if place == "cpu" else {"kind": "KIND_GPU", "count": 2, "gpus": [0]}]


def tensors(config):
    return {entry["name"]: (entry["data_type"], entry["dims"]) for entry in config["input"] + config["output"]}


def assert_digits(triton, name, rows=3, tolerance=1e-5):
    feeds = {"image": IMAGES[:rows]}
    expected = reference(DIGITS_MODEL, feeds)
    for protocol in triton.ports:
        outputs = triton.client(protocol).infer(name, feeds, list(expected))
        assert_outputs_match(outputs | {"digit": outputs["digit"].reshape(rows)}, expected, tolerance)


@pytest.mark.parametrize("config", [None, 'backend: "kiln"'])
def test_the_configuration_is_completed(triton, config):
    name = "digits" if config else "digits.kiln"
    triton.write(name, DIGITS_MODEL, "model.onnx" if config else "model.kiln")
    if config:
        (triton.models / name / "config.pbtxt").write_text(config)
    triton.control.load_model(name)
    completed = triton.control.get_model_config(name)
    assert (completed["max_batch_size"], "dynamic_batching" in completed) == (4, True)
    assert tensors(completed) == {
        "image": ("TYPE_FP32", [8, 8]),
        "digit": ("TYPE_INT64", [1]),
        "probabilities": ("TYPE_FP32", [10]),
    }
    assert_digits(triton, name)


def test_a_saved_engine_sets_the_batch_and_what_is_configured_stays(triton):
    engine = kilnrt.build(DIGITS_MODEL, "cpu", shapes={"image": ((1, 8, 8), (4, 8, 8), (12, 8, 8))})
    config = triton.load("saved", engine.serialize(), "model.engine", dynamic_batching=WAITS_FOR_COMPANY)
    assert config["max_batch_size"] == 12
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 20_000
    assert_digits(triton, "saved", 12)

    flat = {"name": "image", "dims": [64], "reshape": {"shape": [8, 8]}}
    config = triton.load(
        "flat", engine.serialize(), "mine", default_model_filename="mine", max_batch_size=2, input=[flat],
        output=[{"name": "digit"}],
    )  # fmt: skip
    assert tensors(config) == {"image": ("TYPE_FP32", [64]), "digit": ("TYPE_INT64", [1])}
    digits = triton.client().infer("flat", {"image": IMAGES[:2].reshape(2, 64)}, ["digit"])["digit"]
    assert digits.tolist() == engine.run({"image": IMAGES[:2]})["digit"][:, None].tolist()


def test_parameters(triton):
    parameters = {"precision": "fp16", "type:image": "float64", "shape:image": "1x8x8:2x8x8:6x8x8", "time-limit": "9"}
    config = triton.load("options", DIGITS_MODEL, parameters=parameters)
    assert (config["max_batch_size"], tensors(config)["image"]) == (6, ("TYPE_FP64", [8, 8]))
    actual = triton.client().infer("options", {"image": IMAGES[:6].astype(float)}, ["probabilities"])["probabilities"]
    assert 1e-6 < np.abs(actual - reference(DIGITS_MODEL, {"image": IMAGES[:6]})["probabilities"]).max() < 1e-2


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"input": [{"name": "imag"}]}, 'did you mean "image"'),
        ({"input": [{"name": "image", "data_type": "TYPE_INT8"}]}, "TYPE_INT8 in the configuration, but TYPE_FP32"),
        ({"input": [{"name": "image", "dims": [8, 8]}]}, r"shape \[8, ?8\] in the configuration"),
        ({"max_batch_size": 9, "parameters": {"shape:image": "1x8x8:2x8x8:6x8x8"}}, "no batch of 7"),
        ({"parameters": {"shape:image": "1x8x8:2x8"}}, "neither a shape"),
        ({"parameters": {"precison": "fp16"}}, 'parameter "precison".*did you mean "precision"'),
        ({"parameters": {"time-limit": "soon"}}, "number of seconds"),
        ({"parameters": {"type:image": "int4"}}, "which Triton lacks"),
        ({"default_model_filename": "absent"}, "No such file"),
        ({"content": DIGITS_MODEL[:500]}, "truncated"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(triton, refusal, config, words):
    with pytest.raises(refusal, match=words):
        triton.load("bad", **{"content": DIGITS_MODEL, **config})
    assert triton.control.is_server_live()


def test_a_server_that_completes_nothing(tmp_path, refusal):
    outputs = [
        {"name": "digit", "data_type": "TYPE_INT64", "dims": [-1]},
        {"name": "probabilities", "data_type": "TYPE_FP32", "dims": [-1, 10]},
    ]
    inputs = [{"name": "image", "data_type": "TYPE_FP32", "dims": [-1, 8, 8]}]
    with Triton(tmp_path, "--disable-auto-complete-config") as triton:
        with pytest.raises(refusal, match='lacks input "image"'):
            triton.load("strict", DIGITS_MODEL, output=outputs)
        triton.load("strict", DIGITS_MODEL, input=inputs, output=outputs)
        assert_digits(triton, "strict", 16)


def test_an_ensemble_and_shared_memory(triton, instances):
    from tritonclient.utils import shared_memory

    triton.load("negate", make_model([node("Neg", "x")], {"x": ["n", 4]}), instance_group=instances)
    steps = [("in", "between"), ("between", "again"), ("again", "out")]
    ends = {side: [{"name": side[:-3], "data_type": "TYPE_FP32", "dims": [4]}] for side in ("input", "output")}
    schedule = [
        {"model_name": "negate", "model_version": -1, "input_map": {"x": x}, "output_map": {"y": y}} for x, y in steps
    ]
    (triton.models / "thrice/1").mkdir(parents=True)
    client, x = triton.client("grpc"), noise(2, 4)
    config = {"platform": "ensemble", "max_batch_size": 4, "ensemble_scheduling": {"step": schedule}, **ends}
    client.raw.load_model("thrice", config=json.dumps(config))
    np.testing.assert_array_equal(client.infer("thrice", {"in": x}, ["out"])["out"], -x)

    key = f"/kiln-test-{os.getpid()}"
    region = shared_memory.create_shared_memory_region("region", key, 2 * x.nbytes)
    try:
        client.raw.register_system_shared_memory("region", key, 2 * x.nbytes)
        for offset in (x.nbytes, 0):
            shared_memory.set_shared_memory_region(region, [x])
            given, wanted = client.api.InferInput("x", x.shape, "FP32"), client.api.InferRequestedOutput("y")
            given.set_shared_memory("region", x.nbytes)
            wanted.set_shared_memory("region", x.nbytes, offset)
            client.raw.infer("negate", [given], outputs=[wanted])
            assert shared_memory.get_contents_as_numpy(region, x.dtype, x.shape, offset).tolist() == (-x).tolist()
        client.raw.unregister_system_shared_memory("region")
    finally:
        shared_memory.destroy_shared_memory_region(region)


@pytest.mark.gpu
def test_cuda_shared_memory(triton, instances):
    from tritonclient.utils import cuda_shared_memory

    triton.load("in_place", make_model([node("Neg", "x")], {"x": ["n", 4]}), instance_group=instances)
    client, size = triton.client(), noise(2, 4).nbytes
    with contextlib.ExitStack() as stack:
        regions = {name: cuda_shared_memory.create_shared_memory_region(name, size, 0) for name in "xy"}
        for name, region in regions.items():
            stack.callback(cuda_shared_memory.destroy_shared_memory_region, region)
            client.raw.register_cuda_shared_memory(name, cuda_shared_memory.get_raw_handle(region), 0, size)
            stack.callback(client.raw.unregister_cuda_shared_memory, name)
        for seed, target in enumerate("yyyxx"):
            x = noise(2, 4, seed=seed)
            cuda_shared_memory.set_shared_memory_region(regions["x"], [x])
            given, wanted = client.api.InferInput("x", x.shape, "FP32"), client.api.InferRequestedOutput("y")
            given.set_shared_memory("x", size)
            wanted.set_shared_memory(target, size)
            client.raw.infer("in_place", [given], outputs=[wanted])
            assert cuda_shared_memory.get_contents_as_numpy(regions[target], x.dtype, x.shape).tolist() == (-x).tolist()


def test_the_sequence_batcher_supplies_its_controls(triton):
    control = {"name": "start", "control": [{"kind": "CONTROL_SEQUENCE_START", "fp32_false_true": [0, 100]}]}
    model = make_model([node("Add", "x start")], {"x": ["n", 1], "start": ["n", 1]})
    triton.load("sequence", model, max_batch_size=2, sequence_batching={"control_input": [control]})
    client, feeds = triton.client("grpc"), {"x": np.float32([[1]])}
    flags = [{"sequence_start": True}, {"sequence_end": True}]
    assert [client.infer("sequence", feeds, sequence_id=7, **each)["y"].item() for each in flags] == [101, 1]


@contextlib.contextmanager
def load_on(triton, refusal, model):
    """Clients of both protocols, a fifth of whose requests are bad. Gives the count of each outcome so far."""
    outcomes, lock, stop = collections.Counter(), threading.Lock(), threading.Event()

    def send(seed):
        protocol = ["http", "grpc"][seed % 2]
        client, random = Client(protocol, triton.ports[protocol]), np.random.default_rng(seed)
        while not stop.is_set():
            ids, kind = random.integers(len(TABLE), size=(random.integers(1, 4), 3)), random.integers(10)
            ids[0, 0] += len(TABLE) * (kind == 0)
            try:
                y = client.infer(model, {"ids": ids.astype(np.int32) if kind == 1 else ids})["y"]
                outcome = "right" if kind > 1 and np.array_equal(y, TABLE[ids]) else "wrong"
            except refusal as error:
                if re.search("unknown model|no available versions|not at ready state", str(error)):
                    outcome = "unloaded"
                else:
                    outcome = "refused" if kind < 2 and ["out of range", "INT32"][kind] in str(error) else str(error)
            with lock:
                outcomes[outcome] += 1
        client.raw.close()

    with ThreadPoolExecutor(8) as pool:
        senders = [pool.submit(send, seed) for seed in range(8)]
        try:
            yield outcomes
        finally:
            stop.set()
        for sender in senders:
            sender.result()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def load_lookup(triton, name, instances):
    triton.load(name, LOOKUP, max_batch_size=16, instance_group=instances, dynamic_batching=WAITS_FOR_COMPANY)


def test_batches_with_bad_requests_among_the_good(triton, refusal, instances, place):
    load_lookup(triton, place, instances)
    with load_on(triton, refusal, place) as outcomes:
        wait_until(lambda: outcomes["right"] > 500)
    assert set(outcomes) == {"right", "refused"}
    (statistics,) = triton.control.get_inference_statistics(place)["model_stats"]
    assert statistics["inference_stats"]["success"]["count"] == outcomes["right"]
    assert statistics["execution_count"] < outcomes["right"] * 0.7
    assert max(batch["batch_size"] for batch in statistics["batch_stats"]) > 6


def test_unloading_and_loading_under_load(triton, refusal, instances):
    client, usage = triton.control, []

    def state():
        return next(model["state"] for model in client.get_model_repository_index() if model["name"] == "cycled")

    load_lookup(triton, "cycled", instances)
    with load_on(triton, refusal, "cycled") as outcomes:
        for _ in range(20):
            for _replaces in range(2):  # the second takes over from one that is serving
                load_lookup(triton, "cycled", instances)
                wait_until(lambda enough=outcomes["right"] + 20: outcomes["right"] > enough)
            client.unload_model("cycled")
            wait_until(lambda: state() == "UNAVAILABLE")
            usage.append(triton.usage())
    assert set(outcomes) == {"right", "refused", "unloaded"}
    megabytes, threads, files = np.min(usage[-5:], axis=0) - np.min(usage[3:8], axis=0)
    assert (megabytes < TABLE.nbytes / 1e6, threads <= 2, files <= 2) == (True, True, True), usage
