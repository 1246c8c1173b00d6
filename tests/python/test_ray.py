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
from kilnrt._serve_command import PATIENT_RAY

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason='needs the extra "ray"')]

TABLE = np.arange(1000, dtype=np.float32) * 3
PATIENCE_SECONDS = 240
HEALTH_PATHS = ["/v2/health/live", "/v2/health/ready", "/v2/models/lookup/ready"]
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
    """A `kiln serve`. One that joins a `cluster` shares its environment and its port."""

    def __init__(self, folder, *flags, name="lookup", cluster=None):
        nodes = [node("Gather", "table index", "found"), node("Add", "found x")]
        inputs = {"index": (np.int64, ["n", "m"]), "x": ["n", "m"]}
        shapes = dict.fromkeys(inputs, ((1, 1), (4, 2), (16, 4)))
        path = folder / f"{name}.engine"
        kilnrt.build(make_model(nodes, inputs, constants={"table": TABLE}), shapes=shapes).save(path)
        self.name, self.mark = name, folder / secrets.token_hex(4)
        self.port, self.metrics_port = cluster.port if cluster else free_port(), free_port()
        command = [BUILD / "kiln", "serve", path, f"--port={self.port}", f"--metrics-port={self.metrics_port}", *flags]
        environment = {**os.environ, "KILN_TEST_MARK": str(self.mark), "SPT_NOENV": "1", "RAY_AUTH_TOKEN": TOKEN}
        if cluster:
            command.append(f"--address={cluster.address}")
            environment |= cluster.environment
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    def __enter__(self):
        assert any(line.startswith(f"Serving {self.name} at") for line in self.process.stdout)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE_SECONDS)
        assert self.process.returncode == 0
        wait_until(lambda: not processes_marked(self.mark))

    def send(self, body=None, path=None, headers=(), port=None):
        path = path or f"/v2/models/{self.name}/infer"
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
                statuses = pool.map(server.ask, range(requests))
                assert {server.send(path=path)[0] for path in HEALTH_PATHS * 3} == {200}
                assert set(statuses) == {200, 503}
            resident.append(serving_mib(server.mark))
        assert resident[1] < 1.1 * resident[0]
        assert server.ask(0) == 200

        # Requests that never finish sending keep the queue full.
        with contextlib.ExitStack() as stalled:
            for _ in range(40):
                client = stalled.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                client.sendall(b"POST /v2/models/lookup/infer HTTP/1.1\r\nHost: kiln\r\nContent-Length: 9\r\n\r\n{")
            wait_until(lambda: server.ask(0) == 503)
            assert "the queue is full" in json.loads(server.send(request())[1])["error"]
            assert {server.send(path=path)[0] for path in HEALTH_PATHS} == {200}
        wait_until(lambda: server.ask(0) == 200)

        # A large request is read while health checks go on being answered.
        with ThreadPoolExecutor(1) as pool:
            large, answered = pool.submit(server.send, request(shape=[2_000_000, 1])), 0
            while not large.done():
                assert server.send(path="/v2/health/live")[0] == 200
                answered += 1
            assert large.result()[0] == 400 and answered > 1


class Cluster:
    """A Ray that others use too."""

    def __init__(self, folder):
        self.port = free_port()
        self.environment = loopback_environment(folder) | PATIENT_RAY | {"RAY_AUTH_TOKEN": TOKEN}
        command = [sys.executable, ROOT / "tests/support/ray_cluster.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | self.environment, **pipes)
        self.address = self.ask("address")

    def ask(self, question):
        print(question, file=self.process.stdin, flush=True)
        return next(json.loads(line[7:]) for line in self.process.stdout if line.startswith("answer "))

    def close(self):
        self.process.communicate(timeout=PATIENCE_SECONDS)


def test_models_share_a_cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        with Server(tmp_path, "--threads=1", name="second", cluster=cluster) as second:
            with Server(tmp_path, "--threads=1", cluster=cluster) as first:
                cluster.ask("deploy")
                twin = Server(tmp_path, "--threads=1", cluster=cluster).process
                assert twin.communicate(timeout=PATIENCE_SECONDS) == ("", None) and twin.returncode == 1
                assert (first.ask(1), second.ask(2)) == (200, 200)
                assert {first.send(path=path)[0] for path in [*HEALTH_PATHS, "/v2"]} == {200}
            assert (first.send(request())[0], second.ask(2), second.send(path="/v2/health/live")[0]) == (404, 200, 200)
        assert cluster.ask("applications") == ["other"]
        assert second.send(path="/") == (200, "other")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("import ray; ray.__version__ = '2.55.0'", "ray[serve]>=2.61"),
        ("os.environ['RAY_AUTH_MODE'] = 'disabled'", "=token"),
    ],
)
def test_an_unguarded_ray_is_refused(tmp_path, change, words):
    code = f"import os; {change}; import kilnrt.ray; kilnrt.ray.application(b'')"
    environment = os.environ | loopback_environment(tmp_path)
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert "unguarded" in result.stderr and words in result.stderr


def test_columns_of_lists():
    import pyarrow

    from kilnrt.ray import Predictor

    def column(rows):
        return {"x": pyarrow.array(rows).to_numpy(zero_copy_only=False)}

    predictor = Predictor(make_model([node("Neg", "x")], {"x": ["n", 2, "m"]}))
    np.testing.assert_array_equal(predictor(column(noise(3, 2, 4).tolist()))["y"], -noise(3, 2, 4))
    with pytest.raises(kilnrt.Error, match='column "x" differ in shape'):
        predictor(column([[[1.0], [2.0]], [[1.0, 2.0], [3.0, 4.0]]]))


def test_predictor_joins_only_independent_rows():
    from kilnrt.ray import Predictor

    def predictor(axis, least, **options):
        model = make_model([node("Softmax", "x", axis=axis)], {"x": ["n", 3]})
        return Predictor(kilnrt.build(model, shapes={"x": ((least, 3), (4, 3), (4, 3))}).serialize(), **options)

    x = noise(9, 3)
    weights = np.exp(x)
    for least in (1, 3, 4):
        np.testing.assert_allclose(predictor(1, least)({"x": x})["y"], weights / weights.sum(1, keepdims=True), 1e-5)
    np.testing.assert_allclose(predictor(0, 1)({"x": x})["y"], np.ones_like(x), 1e-5)
    with pytest.raises(kilnrt.Error, match=r"must run alone, since node .* \(Softmax\)"):
        predictor(0, 3)({"x": x})
    whole = predictor(0, 3, whole_batches=True)
    np.testing.assert_allclose(whole({"x": x[:3]})["y"], weights[:3] / weights[:3].sum(0), 1e-5)
    for rows in (2, 9):
        with pytest.raises(kilnrt.Error, match='"x"'):
            whole({"x": x[:rows]})


def test_data_on_two_nodes_with_a_killed_worker(tmp_path):
    environment = {**os.environ, **loopback_environment(tmp_path)}
    subprocess.run(
        [sys.executable, ROOT / "tests/support/ray_data_job.py", tmp_path], env=environment, timeout=600, check=True
    )
