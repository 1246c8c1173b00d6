"""`kiln serve`."""

import argparse
import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FrameType

from ._build import load, open_interface
from ._errors import Error, ErrorCode
from ._local_ray import loopback_environment
from ._options import default_log, native_options

MEBIBYTE = 1 << 20
ENGINE_START = b"\x89KILN"
# By default Ray lowers its workers' priority, and kills a proxy that takes 15 s to start. A busy machine is no fault.
PATIENT_RAY = {"RAY_worker_niceness": "0", "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"needs a number of at least 0, not {text!r}")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "kiln serve", description="Serve an engine by the Open Inference Protocol (KServe v2) over HTTP, on Ray."
    )
    add = parser.add_argument
    add("engine", type=Path, metavar="ENGINE", help="an engine or a model; its file gives the model's name")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=_positive, default=8000, metavar="N", help="the port to listen on (%(default)s)")
    add("--replicas", type=_positive, default=1, metavar="N", help="how many copies of the engine serve (%(default)s)")
    add("--address", metavar="RAY_ADDRESS", help="a running Ray cluster; by default, Ray is started here")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes GPUs if Ray has any")
    add("--threads", type=_positive, metavar="N", help="CPUs for each replica; by default, an equal share")
    add("--max-batch", type=_positive, metavar="N", help="the most rows in one run (64); 1 turns batching off")
    add("--max-queue", type=_positive, metavar="N", help="requests that may wait in a replica; the next gets 503 (256)")
    add("--max-request-mib", type=_positive, default=64, metavar="N", help="a larger request gets 413 (%(default)s)")
    add("--time-limit", type=_seconds, metavar="SECONDS", help="a longer run gets 504")
    add("--metrics-port", type=_positive, metavar="N", help="where the Ray started here offers Prometheus metrics")
    return parser.parse_args(words)


def _expect_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise Error(f"cannot listen on {host}:{port}: {error}", ErrorCode.IO_ERROR) from None


def _replica_resources(options: argparse.Namespace, nodes: list[dict[str, float]]) -> dict[str, float]:
    """Shares that let all the replicas start, even where they outnumber the devices."""

    def share(resource: str, most: int) -> float:
        counts = [int(node.get(resource, 0)) for node in nodes]
        whole = next(
            (each for each in range(most, 0, -1) if sum(count // each for count in counts) >= options.replicas), 0
        )
        return whole or int(100 / math.ceil(options.replicas / max(sum(counts), 1))) / 100

    has_gpus = any(node.get("GPU") for node in nodes)
    if options.device == "cuda" and not has_gpus:
        raise Error("--device cuda was asked for, but Ray has no GPU", ErrorCode.NO_DEVICE)
    if has_gpus and options.device != "cpu":
        return {"num_gpus": share("GPU", 1), "num_cpus": share("CPU", options.threads or 1)}
    return {"num_cpus": share("CPU", options.threads or int(max(node.get("CPU", 0) for node in nodes)))}


def write_tuned(path: str, device: str) -> None:
    """The work of `_tuned`'s process."""
    try:
        sys.stdout.buffer.write(load(path, device).serialize())
    except Error as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(1)


def _tuned(path: Path, device: str) -> bytes:
    """A process keeps its CUDA context until it ends, which would take memory, or the whole GPU, from the replicas."""
    code = f"import sys; from {__name__} import write_tuned; write_tuned(*sys.argv[1:])"
    child = subprocess.run([sys.executable, "-P", "-c", code, path, device], stdout=subprocess.PIPE, check=False)
    if child.returncode == 1 and child.stdout:
        raise Error(child.stdout.decode(errors="replace"))
    if child.returncode:
        raise Error(f"the process that loads {path} ended with status {child.returncode}", ErrorCode.INTERNAL)
    return child.stdout


def _engine_bytes(path: Path, device: str, runs_elsewhere: bool) -> bytes:
    """Opens the file on this machine, where a bad one gets a plain message, and a model finds its external weights."""
    if not runs_elsewhere:
        return _tuned(path, device)
    open_interface(path, native_options(default_log(False), {"device": "cpu"}, {}), may_be_engine=True)
    # An engine may be tuned for the cluster's devices, which loading it here would undo.
    data = path.read_bytes()
    after_prefix = 4 + int.from_bytes(data[:4], "little")  # as Ultralytics writes it
    return data if data.startswith(ENGINE_START) or data.startswith(ENGINE_START, after_prefix) else _tuned(path, "cpu")


def _stop(_number: int, _frame: FrameType | None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.exit(0)


def _run(options: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
    from .ray import application  # isort: skip (it explains a missing Ray)
    import ray
    from ray import serve

    from .ray._cluster import QUIET, deployed, start_serve
    from .ray._serve import require_guarded_ray

    require_guarded_ray()
    engine = _engine_bytes(options.engine, options.device, runs_elsewhere=bool(options.address))
    local = {"include_dashboard": False, "_metrics_export_port": options.metrics_port}
    cleanup.callback(ray.shutdown)
    try:
        ray.init(options.address or "local", logging_level=logging.WARNING, **{} if options.address else local)
    except Exception as error:  # Ray raises plain ones too
        problem = f"cannot reach Ray at {options.address}" if options.address else "Ray did not start"
        raise Error(f"{problem}: {error}", ErrorCode.IO_ERROR) from None
    signal.signal(signal.SIGTERM, _stop)  # Ray has put in its own

    name = options.engine.stem
    limits = {key: getattr(options, key) for key in ("max_batch", "max_queue", "time_limit") if getattr(options, key)}
    resources = _replica_resources(options, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    app = application(
        engine,
        name,
        max_request_bytes=options.max_request_mib * MEBIBYTE,
        num_replicas=options.replicas,
        ray_actor_options=resources,
        **limits,
    )
    del engine
    try:
        host, port = start_serve(options.host, options.port)
        if options.address:
            cleanup.enter_context(deployed(app, name))
        else:
            cleanup.callback(serve.shutdown)
            serve.run(app, name=f"kiln-{name}", logging_config=QUIET)
    except Error:
        raise
    except (RuntimeError, TimeoutError, ValueError, ray.exceptions.RayError) as error:
        raise Error(f"the server did not start: {error}", ErrorCode.INTERNAL) from None
    host = f"[{host}]" if ":" in host else host
    print(f"Serving {name} at http://{host}:{port}/v2/models/{name}", flush=True)
    while True:
        signal.pause()


def serve(words: list[str]) -> None:
    options = _parse(words)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    with contextlib.ExitStack() as cleanup:
        if not options.address:
            _expect_free(options.host, options.port)
            os.environ.update(PATIENT_RAY | os.environ)
            os.environ.update(loopback_environment(Path(cleanup.enter_context(tempfile.TemporaryDirectory()))))
        _run(options, cleanup)
