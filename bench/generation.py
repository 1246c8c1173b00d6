"""Times generation in FP16: the wall time of each token in a Generator's loop, and the time to read a prompt.

    python bench/decoders.py export GRAPHS
    python bench/generation.py GRAPHS [--only PATTERN]

A row of generation.tsv is a model, a batch, and the tokens in the cache when the loop starts. Its figures are an
H100's: PyTorch's time with a static cache in one CUDA graph, the weights and cache at 3.0 TB/s, and Kiln's target and
goal. An FP16 row is run on both optimum's graph and the builder's. The weights go to a temporary folder.
"""

import argparse
import csv
import json
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from decoders import DATA, MODELS, fill

import kilnrt

TOKENS, ROUNDS, PROMPT = 128, 3, 1024


def time_loop(
    generator: kilnrt.Generator, prompts: list[list[int]], count: int, temperature: float
) -> tuple[float, float]:
    """Milliseconds to the first token, and for each later one."""
    start = time.perf_counter()
    times = [time.perf_counter() for _ in generator.stream(prompts, count, temperature, stop=())]
    return 1e3 * (times[0] - start), 1e3 * (times[-1] - times[0]) / max(count - 1, 1)


def measure(folder: Path, model: str, batch: int, length: int, options: argparse.Namespace) -> dict[str, float]:
    prompts = np.random.default_rng(0).integers(MODELS[model].words, size=(batch, length)).tolist()
    start = time.perf_counter()
    generator = kilnrt.Generator(folder, options.device, "fp16", length + TOKENS, verbose=options.verbose)
    generator.generate(prompts, 4, stop=())
    built = time.perf_counter()
    loops = [time_loop(generator, prompts, TOKENS, options.temperature)[1] for _ in range(ROUNDS)]
    firsts = [time_loop(generator, [prompt[:PROMPT] for prompt in prompts], 1, 0)[0] for _ in range(ROUNDS + 2)]
    description = generator.describe()
    if options.layers:
        (options.layers / f"{folder.name}-b{batch}-{length}.json").write_text(json.dumps(description))
    return {
        "token_ms": statistics.median(loops),
        "prompt_ms": statistics.median(firsts),
        "weights_ratio": description["memory"]["weight_bytes"] / (folder / DATA).stat().st_size,
        "build_s": built - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", type=Path)
    parser.add_argument("--only", default="", metavar="PATTERN", help='such as "llama_1b b1 1024 builder"')
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_suffix(".tsv"))
    parser.add_argument("--layers", type=Path, metavar="FOLDER", help="where to write each engine's description")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    print("workload\tform\ttoken_ms\tprompt_ms\tweights_ratio\tbuild_s\ttarget_ms\tgoal_ms")
    with tempfile.TemporaryDirectory() as scratch, options.table.open() as table:
        for row in csv.DictReader(table, delimiter="\t"):
            model, *packed, batch, length = row["workload"].split()
            for form in packed or ["optimum", "builder"]:
                if not re.search(options.only, f"{row['workload']} {form}"):
                    continue
                folder = Path(scratch) / f"{model}-{form}"
                fill(shutil.copytree(options.graphs / folder.name, folder))
                figures = measure(folder, model, int(batch[1:]), int(length), options)
                columns = [
                    row["workload"],
                    form,
                    *(f"{x:.4g}" for x in figures.values()),
                    row["target_ms"],
                    row["goal_ms"],
                ]
                print(*columns, sep="\t", flush=True)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
