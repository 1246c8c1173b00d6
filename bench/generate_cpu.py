"""Times generation on the CPU with 4-bit weights: Kiln, onnxruntime-genai and llama.cpp, in turns.

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm-int4
    python bench/generate_cpu.py smollm-int4 [--threads N...] [--prompts N...] [--llama-cpp FOLDER...]

Kiln and onnxruntime-genai run the same file, from the latter's builder. llama.cpp runs the same model in Q4_0, whose
blocks are also of 32; writing its file needs the package `gguf`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

BUILD = Path(os.environ.get("BUILD", Path(__file__).resolve().parent.parent / "build"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
PAUSE_S = 0.2  # lets the other side's threads stop spinning


class Speed(NamedTuple):
    """In tokens a second. The prompt's time ends with the first new token."""

    prompt: float
    tokens: float


Turn = Callable[[list[int]], Speed]


def timed(prompt: list[int], stream: Callable[[], Iterator[object]]) -> Speed:
    start = time.perf_counter()
    times = [time.perf_counter() for _ in stream()]
    assert len(times) == NEW_TOKENS
    return Speed(len(prompt) / (times[0] - start), (NEW_TOKENS - 1) / (times[-1] - times[0]))


def kiln(folder: Path, threads: int, room: int) -> Turn:
    sys.path.insert(0, str(BUILD / "python"))
    import kilnrt

    generator = kilnrt.Generator(folder, "cpu", max_length=room, threads=threads)

    def stream(prompt: list[int]) -> Iterator[object]:
        return (step for step in generator.stream([prompt], NEW_TOKENS, stop=()) if step[0] is not None)

    return lambda prompt: timed(prompt, lambda: stream(prompt))


def onnxruntime_genai(folder: Path, threads: int, room: int) -> Turn:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def turn(prompt: list[int]) -> Speed:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=room, min_length=room, do_sample=False)
        generator = genai.Generator(model, parameters)

        def stream() -> Iterator[object]:
            generator.append_tokens(prompt)
            return (generator.generate_next_token() for _ in range(NEW_TOKENS))

        return timed(prompt, stream)

    return turn


def write_gguf(path: Path) -> None:
    """In float32 and for timing only: it has no vocabulary, and Q and K keep the row order of transformers."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), weights.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(programs: Path, threads: int) -> Turn:
    """Its benchmark feeds random tokens, and chooses none."""
    path = BUILD / "smollm-q4_0.gguf"
    if not path.exists():
        wide = path.with_suffix(".float32")
        write_gguf(wide)
        subprocess.run([programs / "llama-quantize", "--pure", wide, path, "Q4_0"], check=True, capture_output=True)
        wide.unlink()

    def rate(*test: object) -> float:
        command = [programs / "llama-bench", "-m", path, "-t", threads, "-r", 1, "-o", "json", *test]
        report = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
        return float(json.loads(report)[0]["avg_ts"])

    return lambda prompt: Speed(rate("-p", len(prompt), "-n", 0), rate("-p", 0, "-d", len(prompt), "-n", NEW_TOKENS))


def compare(runtimes: dict[str, Turn], prompt: list[int], turns: int) -> None:
    """Prints each one's median speeds, and the median over the turns of how many times as fast the first is."""
    speeds: dict[str, list[Speed]] = {name: [] for name in runtimes}
    for _ in range(turns + 1):
        for name, turn in runtimes.items():
            time.sleep(PAUSE_S)
            speeds[name].append(turn(prompt))
    first = next(iter(speeds.values()))
    for name, own in speeds.items():
        columns = []
        for field, label in enumerate(Speed._fields):
            median = statistics.median(speed[field] for speed in own[1:])
            ratio = statistics.median(ours[field] / theirs[field] for ours, theirs in zip(first[1:], own[1:]))
            columns.append(f"{label} {median:7.0f}/s ({ratio:.2f})")
        print(f"  {name:18}", *columns, sep="   ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the builder's output")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, len(os.sched_getaffinity(0))}))
    parser.add_argument("--prompts", type=int, nargs="+", default=[128, 1024], help="their lengths")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--llama-cpp", type=Path, nargs="+", default=[], help="folders with llama-bench and llama-quantize"
    )
    arguments = parser.parse_args()
    room = max(arguments.prompts) + NEW_TOKENS + 1
    for threads in arguments.threads:
        runtimes = {"kiln": kiln(arguments.folder, threads, room)}
        runtimes["onnxruntime-genai"] = onnxruntime_genai(arguments.folder, threads, room)
        for number, programs in enumerate(arguments.llama_cpp, 1):
            runtimes[f"llama.cpp {number}"] = llama_cpp(programs, threads)
        for length in arguments.prompts:
            print(f"{threads} threads, a prompt of {length} tokens; in brackets, Kiln's speed-up")
            compare(runtimes, np.random.default_rng(0).integers(100, 40000, length).tolist(), arguments.turns)


if __name__ == "__main__":
    main()
