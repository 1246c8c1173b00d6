"""kiln serve and kilnrt.ray, on real Ray clusters that stay on loopback."""

import contextlib
import http.client
import importlib.util
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import BUILD, ROOT, make_model, node, noise

import kilnrt
from kilnrt._local_ray import loopback_environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason='needs the extra "ray"')]

TABLE = np.arange(1000, dtype=np.float32) * 3
PATIENCE_SECONDS = 240
TOKEN = secrets.token_hex()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def processes_marked(mark):
    """The command lines, by process id, of the living processes that inherited this test's mark."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"KILN_TEST_MARK={mark}\0".encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "cmdline").read_text()
    return found


class Server:
    def __init__(self, folder, *flags):
        nodes = [node("Gather", "table index", "found"), node("Add", "found x")]
        inputs = {"index": (np.int64, ["n", "m"]), "x": ["n", "m"]}
        shapes = dict.fromkeys(inputs, ((1, 1), (4, 2), (16, 4)))
        kilnrt.build(make_model(nodes, inputs, constants={"table": TABLE}), shapes=shapes).save(
            folder / "lookup.engine"
        )
        self.port, self.metrics_port, self.mark = free_port(), free_port(), folder
        command = [
            BUILD / "kiln",
            "serve",
            folder / "lookup.engine",
            f"--port={self.port}",
            f"--metrics-port={self.metrics_port}",
        ]
        environment = {**os.environ, "KILN_TEST_MARK": str(folder), "SPT_NOENV": "1", "RAY_AUTH_TOKEN": TOKEN}
        self.process = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True, env=environment)

    def __enter__(self):
        assert any(line.startswith("Serving lookup at") for line in self.process.stdout)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE_SECONDS)
        assert self.process.returncode == 0
        wait_until(lambda: not processes_marked(self.mark))

    def send(self, body=None, path="/v2/models/lookup/infer", headers=(), port=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=60)) as connection:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, number):
        """The status of a request, whose answer is checked if it has one."""
        shape = [1 + number % 3, 1 + number % 2]
        status, text = self.send(request(number % 1000, number, shape))
        if status == 200:
            (output,) = json.loads(text)["outputs"]
            assert (output["shape"], set(output["data"])) == (shape, {TABLE[number % 1000] + number})
        return status

    def replicas(self):
        return [pid for pid, command in processes_marked(self.mark).items() if command.startswith("ray::ServeR")]


def request(index=0, x=0.0, shape=(1, 1), **changes):
    count = int(np.prod(shape))
    tensors = [("index", "INT64", index), ("x", "FP32", x)]
    inputs = [
        {"name": name, "datatype": kind, "shape": shape, "data": [value] * count} for name, kind, value in tensors
    ]
    inputs[1] |= changes
    return {"inputs": inputs}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("serve"), "--replicas=2", "--max-request-mib=1") as running:
        yield running


@pytest.mark.parametrize("binary", [True, False])
def test_triton_client(server, binary):
    triton = pytest.importorskip("tritonclient.http")
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("lookup", "1")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["name"] == "kiln"
        assert client.get_model_metadata("lookup")["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, -1]}]
        assert client.get_model_config("lookup")["parameters"]["max_batch"]["string_value"] == "64"
        index, x = np.arange(6).reshape(2, 3), noise(2, 3)
        inputs = [
            triton.InferInput("index", [2, 3], "INT64").set_data_from_numpy(index, binary),
            triton.InferInput("x", [2, 3], "FP32").set_data_from_numpy(x, binary),
        ]
        for options in [
            {},
            {"outputs": [triton.InferRequestedOutput("y", binary)], "request_compression_algorithm": "gzip"},
        ]:
            result = client.infer("lookup", inputs, request_id="mine", **options)
            np.testing.assert_array_equal(result.as_numpy("y"), TABLE[index] + x)
            assert result.get_response()["id"] == "mine"


BAD_REQUESTS = [
    ("{", 400, "not valid JSON"),
    ("[" * 100_000, 400, "not valid JSON"),
    ("[]", 400, "must be a JSON object"),
    ({"inputs": request()["inputs"][:1]}, 400, "is missing"),
    (request(name="xx"), 400, "did you mean"),
    (request(datatype="INT64", data=[1]), 400, "the engine takes float32"),
    (request(data=["1"]), 400, "only values of type FP32"),
    (request(data=[[1], [1, 2]]), 400, "only values of type FP32"),
    (request(data=[1, 2]), 400, "has 2 values"),
    (request(index=2**70), 400, "only values of type INT64"),
    (request(shape=[17, 1]), 400, "17"),
    (request(shape=[1]), 400, "index"),
    (request(parameters={"binary_data_size": 4}), 400, "has 0 bytes"),
    (request(index=5000), 400, "range"),
    (request() | {"outputs": [{"name": "z"}]}, 400, "no output"),
    (" " * (1 << 20) + "{}", 413, "too large"),
]


def test_bad_requests_are_named_and_fail_alone(server):
    def send(number):
        if number % 2:
            assert server.ask(number) == 200
        else:
            body, expected, words = BAD_REQUESTS[number // 2 % len(BAD_REQUESTS)]
            status, text = server.send(body)
            assert (status, words in json.loads(text)["error"]) == (expected, True), text

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(send, range(20 * len(BAD_REQUESTS))))
    assert [server.send(path=path)[0] for path in ("/v2/models/other", "/v2/models/lookup/infer", "/")] == [
        404,
        405,
        404,
    ]


def test_metrics(server):
    assert server.ask(1) == 200
    scrape = {"path": "/metrics", "headers": {"Authorization": f"Bearer {TOKEN}"}, "port": server.metrics_port}
    wait_until(lambda: "ray_kiln_batch_requests" in server.send(**scrape)[1])


def test_a_killed_replica_is_replaced_and_answers_stay_right(server):
    victim = server.replicas()[0]
    with ThreadPoolExecutor(16) as pool:
        statuses = pool.map(server.ask, range(600))
        assert next(statuses) == 200
        os.kill(victim, signal.SIGKILL)
        assert list(statuses).count(200) > 500
    wait_until(lambda: len(set(server.replicas()) - {victim}) == 2)
    assert {server.ask(number) for number in range(20)} == {200}


def serving_mib(mark):
    """The resident memory of the proxy and the replicas."""
    serving = [pid for pid, command in processes_marked(mark).items() if "Proxy" in command or "Replica" in command]
    assert len(serving) >= 2
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in serving)
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_overload_gets_503_in_bounded_memory(tmp_path):
    with Server(tmp_path, "--max-batch=1", "--max-queue=2") as server:
        resident = []
        for requests in (500, 2000):
            with ThreadPoolExecutor(128) as pool:
                assert set(pool.map(server.ask, range(requests))) == {200, 503}
            resident.append(serving_mib(server.mark))
        assert resident[1] < 1.1 * resident[0]
        assert server.ask(0) == 200


def test_rows_that_depend_on_each_other_are_not_batched():
    from kilnrt.ray._batching import can_batch

    for axis in (0, 1):
        engine = kilnrt.build(make_model([node("Softmax", "x", axis=axis)], {"x": ["n", 3]}), "cpu")
        assert can_batch(engine) == (axis == 1)


def test_columns_of_lists():
    import pyarrow

    from kilnrt.ray import Predictor

    def column(rows):
        return {"x": pyarrow.array(rows).to_numpy(zero_copy_only=False)}

    predictor = Predictor(make_model([node("Neg", "x")], {"x": ["n", 2, "m"]}))
    np.testing.assert_array_equal(predictor(column(noise(3, 2, 4).tolist()))["y"], -noise(3, 2, 4))
    with pytest.raises(kilnrt.Error, match='column "x" differ in shape'):
        predictor(column([[[1.0], [2.0]], [[1.0, 2.0], [3.0, 4.0]]]))


def test_data_on_two_nodes_with_a_killed_worker(tmp_path):
    environment = {**os.environ, **loopback_environment(tmp_path)}
    subprocess.run([sys.executable, ROOT / "tests/ray_data_job.py", tmp_path], env=environment, timeout=600, check=True)
