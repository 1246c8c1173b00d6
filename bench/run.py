"""Exports the workloads, then builds, times and checks each with Kiln, beside the figures of PyTorch.

A workload fails if Kiln fails, or if its error against float32 is more than twice the peer's.
"""

import argparse
import csv
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BUILD", HERE.parent / "build"))
ERROR_ALLOWANCE = 2
EXPORT_THREADS = 2
MEBIBYTE = 1 << 20
COLUMNS = {  # the heading, and how to print the figure
    "median_ms": ".4g",
    "peer_ms": ".4g",
    "speedup": ".2f",
    "target_ms": ".4g",
    "error": ".2g",
    "peer_error": ".2g",
    "build_s": ".1f",
    "memory_mib": ".1f",
    "over_live": ".2f",
}
STARTUP_COLUMNS = {"warm_build_s": ".2f", "load_s": ".2f"}

Row = dict[str, Any]


def read_peers(table: Path) -> dict[str, Row]:
    with open(table, newline="") as file:
        return {
            row["workload"]: {
                key: text if key in ("workload", "precision") else float(text) for key, text in row.items()
            }
            for row in csv.DictReader(file, delimiter="\t")
        }


def export_missing(names: list[str], folder: Path) -> None:
    def export(name: str) -> None:
        command = [sys.executable, "-W", "ignore", str(HERE / "workloads.py"), str(folder), name]
        subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": str(EXPORT_THREADS)}, check=False)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(export, [name for name in names if not (folder / f"{name}.reference.npy").exists()]))


def relative_error(outputs: Path, reference: Path) -> float:
    expected = np.load(reference).astype(np.float64)
    with np.load(outputs) as arrays:
        actual = arrays[arrays.files[0]]
    if actual.shape != expected.shape:
        raise RuntimeError(f"the output has shape {actual.shape}, not {expected.shape}")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def layer_table(layers: list[Row]) -> str:
    return "".join(
        f"{index:4} {layer['median_ms'] * 1e3:9.1f} us  {layer['tactic']:22} {layer['name']} ({layer['operators']})"
        f" {layer['config']}\n"
        for index, layer in enumerate(layers)
    )


def measure(row: Row, options: argparse.Namespace, scratch: Path) -> None:
    """Adds Kiln's figures to the peer's."""
    name = row["workload"]
    stem = options.folder / name
    environment = os.environ if options.warm else {**os.environ, "KILN_CACHE_DIR": str(scratch / "cache")}
    log = options.logs / f"{name}.log" if options.logs else scratch / "log"
    log.write_text("")

    def kiln(*words: object) -> str:
        command = [str(word) for word in (options.kiln, *words, "--device", options.device)]
        with open(log, "a") as file:
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=file, text=True, env=environment, timeout=options.timeout
            )
        if done.returncode != 0:
            last_words = log.read_text(errors="replace").splitlines()[-1:]
            raise RuntimeError(" ".join([f"exit status {done.returncode}", *last_words]))
        return done.stdout

    flags = ["--precision", row["precision"], *shlex.split(options.flags.replace("{}", str(stem)))]
    timing = ["--inputs", f"{stem}.inputs.npz", "--rotate", options.rotate, "--json", "-o", scratch / "outputs.npz"]
    result = json.loads(
        kiln("bench", f"{stem}.onnx", *flags, *timing, *(["--verbose", "--layers"] if options.logs else []))
    )
    if options.logs:
        (options.logs / f"{name}.layers.txt").write_text(layer_table(result["layers"]))
    row.update(
        device=result["description"],
        median_ms=result["median_ms"],
        speedup=row["peer_ms"] / result["median_ms"],
        build_s=result["build_seconds"],
        memory_mib=result["activation_bytes"] / MEBIBYTE,
        over_live=result["activation_bytes"] / max(result["live_peak_bytes"], 1),
    )
    row["error"] = relative_error(scratch / "outputs.npz", Path(f"{stem}.reference.npy"))
    if options.startup:
        row["warm_build_s"] = json.loads(kiln("inspect", f"{stem}.onnx", *flags, "--json"))["build_seconds"]
        kiln("build", f"{stem}.onnx", *flags, "-o", scratch / "engine")
        row["load_s"] = json.loads(kiln("inspect", scratch / "engine", "--exact", "--json"))["build_seconds"]
    if not options.precision and not row["error"] <= ERROR_ALLOWANCE * row["peer_error"]:
        raise RuntimeError("the error is too large")


def parse_options() -> tuple[argparse.Namespace, dict[str, Row]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="by default, all in the table of peers")
    add("--peers", type=Path, default=HERE / "h100.tsv", help="PyTorch's figures, as `peers.py --table` writes them")
    add("--folder", type=Path, default=BUILD / "workloads", help="holds the exports; those that are there are reused")
    add("--export-only", action="store_true")
    add("--json", type=Path, default=BUILD / "bench.json", help="where to save the figures")
    add("--logs", type=Path, help="keep each verbose build log and table of layers in this folder")
    add("--kiln", default=BUILD / "kiln" if (BUILD / "kiln").exists() else shutil.which("kiln"), help="the command")
    add("--device", default="cuda")
    add("--precision", help="instead of each workload's own; the error is then shown but not judged")
    add("--flags", default="", help="further build flags, in which {} stands for FOLDER/NAME")
    add("--rotate", type=int, default=1, help="take turns among this many sets of buffers")
    add("--warm", action="store_true", help="use the usual cache, instead of an empty one for each workload")
    add("--startup", action="store_true", help="also time a build with a warm cache, and loading the saved engine")
    add("--timeout", type=float, default=600, help="seconds for each command")
    options = parser.parse_intermixed_args()
    peers = read_peers(options.peers)
    if unknown := set(options.names) - set(peers):
        parser.error(f"{options.peers} lacks {' '.join(sorted(unknown))}; it has {' '.join(peers)}")
    options.names = options.names or list(peers)
    return options, peers


def main() -> int:
    options, peers = parse_options()
    export_missing(options.names, options.folder)
    if options.export_only:
        return 0
    for folder in filter(None, [options.logs, options.json.parent]):
        folder.mkdir(parents=True, exist_ok=True)

    columns = COLUMNS | (STARTUP_COLUMNS if options.startup else {})
    print(f"{'workload':20}", *(f"{heading:>10}" for heading in columns), flush=True)
    rows = []
    for name in options.names:
        row = peers[name] | ({"precision": options.precision} if options.precision else {})
        with tempfile.TemporaryDirectory() as scratch:
            try:
                measure(row, options, Path(scratch))
            except (OSError, RuntimeError, ValueError, subprocess.TimeoutExpired) as failure:
                row["failure"] = str(failure)
        cells = (
            f"{format(row[key], style) if key in row else '-':>{max(10, len(key))}}" for key, style in columns.items()
        )
        print(f"{name:20}", *cells, f" FAILED: {row['failure']}" if "failure" in row else "", flush=True)
        rows.append(row)
        options.json.write_text(json.dumps(rows, indent=2) + "\n")

    if passed := [row for row in rows if "failure" not in row]:
        mean = statistics.geometric_mean(row["speedup"] for row in passed)
        print(f"\n{len(passed)} of {len(rows)} passed on {passed[0]['device']}.", end=" ")
        print(f"Their geometric mean is {mean:.2f}x the speed of the peer on an H100.")
    return 0 if len(passed) == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
