"""What the workers of Ray Data and the replicas of Ray Serve have in common: getting an engine."""

import os
from pathlib import Path
from typing import Any

import ray

from .._build import load
from .._engine import Engine
from .._errors import Error, ErrorCode
from .._options import FilePath


def share(engine: FilePath | bytes | Engine) -> Any:
    """Puts the engine's bytes in Ray's object store, so that no node needs the file."""
    if isinstance(engine, str | os.PathLike):
        try:
            engine = Path(engine).read_bytes()
        except OSError as error:
            raise Error(f"cannot read {error.filename}: {error.strerror}", ErrorCode.IO_ERROR) from None
    return ray.put(engine.serialize() if isinstance(engine, Engine) else engine)


def open_here(source: Any) -> Engine:
    """Loads a path, bytes or a reference to bytes, on the GPU that Ray gave this worker or else on its CPUs."""
    if isinstance(source, ray.ObjectRef):
        source = ray.get(source)
    if not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        engine = load(source)
    else:
        resources = ray.get_runtime_context().get_assigned_resources()
        engine = load(source, "cuda" if ray.get_gpu_ids() else "cpu", threads=max(1, int(resources.get("CPU", 1))))
    if engine.state:
        raise Error(
            "an engine with state cannot run on Ray, where unrelated requests would share it", ErrorCode.UNSUPPORTED
        )
    return engine
