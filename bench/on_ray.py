"""Ray Data beside a plain loop, and `kiln serve` with and without batching, on one CPU core for each worker.

The model needs one float32 input with a dynamic first dimension; by default, ResNet-18 is exported with PyTorch.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kilnrt
from kilnrt._local_ray import loopback_environment

BATCH = 32
BATCHES_PER_BLOCK = 2


def export_resnet(path: Path) -> None:
    import torch
    import torchvision

    network, example = torchvision.models.resnet18().eval(), (torch.zeros(1, 3, 224, 224),)
    names: dict[str, Any] = {"input_names": ["image"], "output_names": ["scores"]}
    torch.onnx.export(network, example, path, dynamic_axes={"image": [0]}, dynamo=False, **names)


def loop_rate(engine: kilnrt.Engine, batch: dict[str, NDArray[Any]], batches: int) -> float:
    engine.run(batch)
    began = time.perf_counter()
    for _ in range(batches):
        engine.run(batch)
    return batches * BATCH / (time.perf_counter() - began)


def data_rate(path: Path, batch: dict[str, NDArray[Any]], batches: int, workers: int) -> float:
    """Rows a second for each worker, once they have all started. The rows wait in Ray's object store."""
    import ray

    import kilnrt.ray

    ray.init(num_cpus=workers + 1, include_dashboard=False, logging_level="WARNING")
    ray.data.DataContext.get_current().enable_progress_bars = False
    ((name, rows),) = batch.items()
    block = ray.data.from_numpy(np.concatenate([rows] * BATCHES_PER_BLOCK)).rename_columns([name]).materialize()
    dataset = ray.data.from_arrow_refs(block.to_arrow_refs() * (batches * workers // BATCHES_PER_BLOCK))
    results = kilnrt.ray.predict(
        dataset, path, batch_size=BATCH, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=workers)
    )
    arrivals = [time.perf_counter() for _ in results.iter_batches(batch_size=BATCH * BATCHES_PER_BLOCK)][workers - 1 :]
    ray.shutdown()
    return (len(arrivals) - 1) * BATCH * BATCHES_PER_BLOCK / (arrivals[-1] - arrivals[0]) / workers


async def load_server(url: str, name: str, row: NDArray[Any], clients: int, seconds: float) -> list[float]:
    """The latencies that clients see who each send their next request as soon as they have an answer."""
    import aiohttp

    tensor = {"name": name, "datatype": "FP32", "shape": row.shape, "parameters": {"binary_data_size": row.nbytes}}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    body, latencies, end = header + row.tobytes(), [], time.perf_counter() + seconds

    async def client(session: aiohttp.ClientSession) -> None:
        while (began := time.perf_counter()) < end:
            async with session.post(url, data=body, raise_for_status=True) as response:
                await response.read()
            latencies.append(time.perf_counter() - began)

    async with aiohttp.ClientSession(headers={"Inference-Header-Content-Length": str(len(header))}) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return latencies


def report_serving(path: Path, name: str, row: NDArray[Any], max_batch: int, options: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = [
        f"--port={port}",
        f"--replicas={options.workers}",
        "--threads=1",
        "--device=cpu",
        f"--max-batch={max_batch}",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "kilnrt", "serve", path, *flags], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            url = next(line for line in server.stdout if line.startswith("Serving")).split()[-1] + "/infer"
            asyncio.run(load_server(url, name, row, options.clients, seconds=1))
            began = time.perf_counter()
            latencies = asyncio.run(load_server(url, name, row, options.clients, options.seconds))
            rate = len(latencies) / (time.perf_counter() - began)
        finally:
            server.terminate()
    median, tail = np.percentile(latencies, [50, 99]) * 1e3
    print(
        f"Serve, batches of up to {max_batch}: {rate:.1f} requests/s, median {median:.0f} ms, p99 {tail:.0f} ms",
        flush=True,
    )


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=15, help="for each measurement")
    options = parser.parse_args()
    if not options.model:
        export_resnet(folder / "resnet18.onnx")
    model, path = options.model or folder / "resnet18.onnx", folder / "model.engine"
    ((name, _, shape),) = kilnrt.build(model, "cpu").inputs
    engine = kilnrt.build(model, "cpu", threads=1, shapes={name: [(rows, *shape[1:]) for rows in (1, BATCH, BATCH)]})
    engine.save(path)
    batch = {name: np.random.default_rng(0).standard_normal((BATCH, *shape[1:]), np.float32)}
    os.environ.update(loopback_environment(folder))

    batches = max(8, round(options.seconds * loop_rate(engine, batch, 1) / BATCH))
    plain, on_ray = loop_rate(engine, batch, batches), data_rate(path, batch, batches, options.workers)
    print(
        f"Plain loop: {plain:.1f} rows/s. Ray Data: {on_ray:.1f} rows/s for each worker, or {on_ray / plain:.0%}",
        flush=True,
    )
    for max_batch in (1, BATCH):
        report_serving(path, name, batch[name][:1], max_batch, options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
