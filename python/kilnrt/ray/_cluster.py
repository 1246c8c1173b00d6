"""A model's place on a cluster that also serves others."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from .._errors import Error
from ._serve import front

FRONT = "kiln"  # the application that Kiln's models share, for as long as there is one
MODELS = "/v2/models/"
QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def _owners() -> dict[str, str]:
    """The application that holds each route. Ray's public status leaves the routes out."""
    applications = _get_global_client().get_serve_details()["applications"]
    return {
        details["route_prefix"]: name
        for name, details in applications.items()
        if details.get("route_prefix") and details["status"] != "DELETING"
    }


def _has_models(owners: dict[str, str]) -> bool:
    return any(route.startswith(MODELS) and name.startswith(f"{FRONT}-") for route, name in owners.items())


def _provide_front() -> None:
    owners = _owners()
    # The longest prefix wins, so "/v2" would take paths away from an application at "/".
    route = "/v2/health" if "/" in owners else "/v2"
    if _has_models(owners) and FRONT not in owners.values() and route not in owners:
        serve.run(front(), name=FRONT, route_prefix=route, logging_config=QUIET)


def _leave(application: str) -> None:
    serve.delete(application)
    owners = _owners()
    if not _has_models(owners) and FRONT in (owners.get("/v2"), owners.get("/v2/health")):
        serve.delete(FRONT)
        _provide_front()  # for a model that came meanwhile


def start_serve(host: str, port: int) -> tuple[str, int]:
    """Where Serve listens. One that is running already stays as it is."""
    if _get_global_client(raise_if_no_controller_running=False) is None:
        serve.start(http_options={"host": host, "port": port}, logging_config=QUIET)
    options = _get_global_client().http_config
    return options.host, options.port


@contextlib.contextmanager
def deployed(app: Any, model: str) -> Iterator[None]:
    """Serves under the model's own route. The application's name is unique, so that it can replace no other."""
    route, name = MODELS + model, f"{FRONT}-{model}-{secrets.token_hex(4)}"
    if owner := _owners().get(route):
        raise Error(
            f'the cluster serves a model "{model}" already; give the file another name, or stop the command that '
            f'serves it, or call ray.serve.delete("{owner}")'
        )
    try:
        serve.run(app, name=name, route_prefix=route, logging_config=QUIET)
        _provide_front()
        yield
    finally:
        _leave(name)
