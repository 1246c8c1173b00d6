"""The Ray Serve application."""

import asyncio
import dataclasses
import json
import os
import re
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from ray.serve import metrics
from starlette.requests import Request
from starlette.responses import Response

from .. import _native
from .._engine import Engine
from .._errors import Error, ErrorCode
from .._options import FilePath
from . import _protocol
from ._batching import Batcher
from ._replica import open_here, share

MODEL_PATH = re.compile(r"/v2/models/(?P<name>[^/]+)(/versions/(?P<version>[^/]+))?(?P<action>/ready|/config|/infer)?")
EITHER_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
LEAST_RAY = (2, 61)
LEAST_HELD = 32
# Ray's own limits would refuse health checks too. So they are set this far beyond the replica's, which spares those.
RAY_HEADROOM = 4096
SMALL_BYTES = 1 << 16  # a message that is quicker to convert than to hand to a thread
Result = TypeVar("Result")
STATUSES = {
    ErrorCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    ErrorCode.BAD_DATA: HTTPStatus.BAD_REQUEST,
    ErrorCode.UNSUPPORTED: HTTPStatus.BAD_REQUEST,
    ErrorCode.CANCELLED: HTTPStatus.GATEWAY_TIMEOUT,
    ErrorCode.OUT_OF_MEMORY: HTTPStatus.SERVICE_UNAVAILABLE,
    ErrorCode.DEVICE_FAULT: HTTPStatus.SERVICE_UNAVAILABLE,
}


@dataclasses.dataclass(frozen=True)
class Limits:
    max_batch: int
    max_held: int  # requests in one replica
    max_request_bytes: int
    time_limit: float | None


class _RefusalError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def _json(content: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def require_guarded_ray() -> None:
    """Each replica has a port on every interface that runs what it is sent, and only Ray's token guards it."""
    if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < LEAST_RAY:
        message = f"Ray {ray.__version__} leaves a replica's port unguarded; run: pip install 'ray[serve]>=2.61'"
        raise Error(message, ErrorCode.UNSUPPORTED)
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    if not is_token_auth_enabled():
        message = "without Ray's token, a replica's port is unguarded; set RAY_AUTH_MODE=token here and on the cluster"
        raise Error(message, ErrorCode.UNSUPPORTED)


def server_metadata() -> dict[str, Any]:
    return {"name": "kiln", "version": _native.version(), "extensions": ["binary_tensor_data", "model_configuration"]}


class Model:
    """One replica."""

    def __init__(self, source: list[Any], name: str, limits: Limits) -> None:
        require_guarded_ray()  # Ray opens the port once this call has returned
        self._name, self._limits = name, limits
        self._held = 0
        self._converter = ThreadPoolExecutor(1)
        self._engine = open_here(source[0])
        self._metadata: dict[str, Any] = {
            "name": name,
            "versions": ["1"],
            "platform": "kiln",
            "inputs": _protocol.describe_tensors(self._engine.inputs),
            "outputs": _protocol.describe_tensors(self._engine.outputs),
        }
        self._requests = metrics.Counter("kiln_requests", "Requests, by their HTTP status", tag_keys=("status",))
        self._latency = metrics.Histogram(
            "kiln_infer_ms", "Time in the queue and the engine", [2.0**n for n in range(-3, 15)]
        )
        sizes = metrics.Histogram("kiln_batch_requests", "Requests in each batch", [2.0**n for n in range(10)])
        self._batcher = Batcher(self._engine, limits.max_batch, limits.time_limit, sizes.observe)

    def check_health(self) -> None:
        """A faulted device is lost to this process, so Ray is asked for another."""
        if self._batcher.fault:
            raise self._batcher.fault

    async def __call__(self, request: Request) -> Response:
        try:
            response = await self._route(request)
        except _RefusalError as refusal:
            response = _json({"error": str(refusal)}, refusal.status)
        except Error as error:
            response = _json({"error": str(error)}, STATUSES.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR))
        self._requests.inc(tags={"status": str(int(response.status_code))})
        return response

    async def _route(self, request: Request) -> Response:
        root = request.scope.get("root_path", "").removesuffix(f"/v2/models/{self._name}")
        path = request.scope["path"].removeprefix(root).rstrip("/")
        model = MODEL_PATH.fullmatch(path)
        if not model and path not in ("/v2", "/v2/health/live", "/v2/health/ready"):
            raise _RefusalError(HTTPStatus.NOT_FOUND, f"there is no {path}; see /v2/models/{self._name}")
        if model and (model["name"] != self._name or model["version"] not in (None, "1")):
            raise _RefusalError(HTTPStatus.NOT_FOUND, f'the only model here is "{self._name}", version 1')
        action = model["action"] if model else path
        method = "POST" if action == "/infer" else "GET"
        if request.method != method:
            raise _RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} takes {method}")
        match action:
            case "/infer":
                return await self._infer(request)
            case "/v2":
                return _json(server_metadata())
            case "/config":
                return _json(self._configuration())
            case None:
                return _json(self._metadata)
        self.check_health()
        return _json({"live": True} if path.endswith("/live") else {"name": self._name, "ready": True})

    def _configuration(self) -> dict[str, Any]:
        """As Triton gives it. A `max_batch_size` of 0 says that the shapes include the batch."""
        tensors = {
            side: [
                {"name": tensor["name"], "data_type": f"TYPE_{tensor['datatype']}", "dims": tensor["shape"]}
                for tensor in self._metadata[f"{side}s"]
            ]
            for side in ("input", "output")
        }
        parameters = {"device": self._engine.device, "max_batch": self._batcher.max_batch}
        if self._batcher.obstacle:
            parameters["batching_obstacle"] = self._batcher.obstacle
        texts = {key: {"string_value": str(value)} for key, value in parameters.items()}
        return {"name": self._name, "platform": "kiln", "max_batch_size": 0, "parameters": texts, **tensors}

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_request_bytes:
            message = f"the request is too large: the limit is {self._limits.max_request_bytes} bytes"
            raise _RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)

    async def _read_body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("Content-Length", 0)))
        pieces, size = [], 0
        async for piece in request.stream():
            self._check_size(size := size + len(piece))
            pieces.append(piece)
        return b"".join(pieces)

    def _inflate(self, body: bytes) -> bytes:
        try:
            body = zlib.decompressobj(EITHER_ZLIB_OR_GZIP).decompress(body, self._limits.max_request_bytes + 1)
        except zlib.error:
            raise _RefusalError(
                HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the body is neither plain, gzip nor deflate"
            ) from None
        self._check_size(len(body))
        return body

    async def _convert(self, size: int, call: Callable[..., Result], *arguments: Any) -> Result:
        """Keeps a large message off the event loop, which answers the health checks."""
        if size <= SMALL_BYTES:
            return call(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._converter, call, *arguments)

    async def _infer(self, http: Request) -> Response:
        if self._held >= self._limits.max_held:
            raise _RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, "the queue is full; try again later")
        self._held += 1
        try:
            return await self._answer(http)
        finally:
            self._held -= 1

    async def _answer(self, http: Request) -> Response:
        body = await self._read_body(http)
        if http.headers.get("Content-Encoding", "identity") != "identity":
            body = await self._convert(self._limits.max_request_bytes, self._inflate, body)
        header_length = http.headers.get(_protocol.HEADER_LENGTH)
        request = await self._convert(len(body), _protocol.read_request, body, header_length, self._engine)
        del body
        began = time.perf_counter()
        outputs = await self._batcher.run(request.inputs)
        self._latency.observe((time.perf_counter() - began) * 1e3)
        size = sum(outputs[name].nbytes for name in request.outputs)
        content, headers = await self._convert(size, _protocol.write_response, self._name, request, outputs)
        return Response(content, headers=headers)


class Front:
    """Answers for the server as a whole, on a cluster where each model has only its own route."""

    def __init__(self) -> None:
        require_guarded_ray()

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].rstrip("/")
        if path.endswith("/v2/health/live"):
            return _json({"live": True})
        if path.endswith("/v2/health/ready"):
            return _json({"ready": True})
        if path.endswith("/v2") and "/v2/models/" not in path:
            return _json(server_metadata())
        return _json({"error": f"there is no {path}"}, HTTPStatus.NOT_FOUND)


def front() -> Any:
    options = {"max_ongoing_requests": RAY_HEADROOM, "max_queued_requests": RAY_HEADROOM}
    return serve.deployment(Front).options(ray_actor_options={"num_cpus": 0}, **options).bind()


def application(
    engine: FilePath | bytes | Engine,
    name: str | None = None,
    *,
    max_batch: int = 64,
    max_queue: int = 256,
    max_request_bytes: int = 64 << 20,
    time_limit: float | None = None,
    **deployment: Any,
) -> Any:
    """An application for `ray.serve.run` that speaks the Open Inference Protocol.

    Args:
        engine: is read here, and travels to the replicas through Ray; so this process must outlive the application.
        name: the model's name; by default that of its file.
        max_batch: the most rows to join into one run, if the graph and the profile allow; 1 turns batching off.
        max_queue: how many requests may wait in each replica before the next gets 503.
        max_request_bytes: a larger request gets 413.
        time_limit: seconds after which a run fails with 504.
        deployment: Ray's own options, such as `num_replicas` and `ray_actor_options={"num_gpus": 1}`.
    """
    require_guarded_ray()
    name = name or (Path(engine).stem if isinstance(engine, str | os.PathLike) else "model")
    # Beside its queue, a replica holds the batch that is running and the one that is forming.
    limits = Limits(max_batch, max(2 * max_batch, LEAST_HELD) + max_queue, max_request_bytes, time_limit)
    defaults = {"max_ongoing_requests": limits.max_held + RAY_HEADROOM, "max_queued_requests": RAY_HEADROOM}
    return serve.deployment(Model).options(**defaults | deployment).bind([share(engine)], name, limits)
