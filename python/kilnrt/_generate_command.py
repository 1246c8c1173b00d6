"""`kiln generate`."""

import argparse
import json
import re
import signal
import sys
import time
from pathlib import Path

from ._errors import Error, ErrorCode
from ._generator import Generator

# What could steer a terminal.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("kiln generate", description="Generate text with a language model.")
    add = parser.add_argument
    add("model", type=Path, metavar="FOLDER", help="an exporter's folder with a tokenizer.json, or the decoder in it")
    add("--prompt", required=True, metavar="TEXT", help="the user's message, or the text to go on from")
    add("--system", metavar="TEXT", help="a system message, for the chat template")
    add("--raw", action="store_true", help="give the prompt as it is, without the chat template")
    add("--max-tokens", type=int, metavar="N", help="the most new tokens; by default, as many as there is room for")
    add("--max-length", type=int, metavar="N", help="the room for the prompt and the new tokens")
    add("--temperature", type=float, default=0, metavar="T", help="0, the default, takes the best token")
    add("--top-k", type=int, metavar="K", help="sample among the K best tokens")
    add("--top-p", type=float, metavar="P", help="sample among the best tokens that have this much probability")
    add("--seed", type=int, metavar="N", help="the same seed gives the same samples")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="where to run; auto takes a GPU if there is one")
    add("--precision", default="fp32", metavar="TYPE", help="fp32 (the default), tf32, fp16 or bf16")
    add("--weights", choices=["int4", "int8"], help="round the weights of products to this type, in blocks of 32")
    add("--threads", type=int, metavar="N", help="CPU threads; by default, as many as the process may use")
    add("--json", action="store_true", help="print the text, its tokens and the times as JSON, at the end")
    add("-v", "--verbose", action="store_true", help="log each layer, the tactics tried and their times")
    return parser.parse_args(words)


def _show(text: str) -> None:
    print(CONTROLS.sub("?", text) if sys.stdout.isatty() else text, end="", flush=True)


def generate(words: list[str]) -> None:
    options = _parse(words)
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    try:
        from tokenizers.decoders import DecodeStream

        from ._chat import Chat
    except ImportError as error:
        advice = "in Kiln's source folder, run: pip install '.[generate]'"
        raise Error(f'this needs the package "{error.name}"; {advice}', ErrorCode.UNSUPPORTED) from None
    build = {name: getattr(options, name) for name in ("weights", "threads", "verbose")}
    generator = Generator(options.model, options.device, options.precision, options.max_length, **build)
    chat = Chat(options.model)
    prompt = chat.prompt(options.prompt, options.system, options.raw)
    steps = generator.stream(
        [prompt], options.max_tokens, options.temperature, top_k=options.top_k, top_p=options.top_p, seed=options.seed
    )
    pieces = DecodeStream(skip_special_tokens=True)
    tokens, times, shown = [], [time.perf_counter()], ""
    for [token] in steps:
        assert token is not None  # a step has a token for at least one prompt
        tokens.append(token)
        times.append(time.perf_counter())
        if not options.json and (piece := pieces.step(chat.tokenizer, token)):
            _show(piece)
            shown += piece

    text = chat.tokenizer.decode(tokens)
    first = times[1] - times[0] if tokens else None
    rate = (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else None
    if options.json:
        figures = {"prompt_tokens": len(prompt), "seconds_to_first_token": first, "tokens_per_second": rate}
        print(json.dumps({"text": text, "tokens": tokens, **figures}))
        return
    _show(text[len(shown) :] + "\n")  # what ends in the middle of a character was held back
    summary = f"{len(prompt)} tokens read" + (f" in {first:.3g} s" if first else "") + f", {len(tokens)} made"
    print(summary + (f" at {rate:.1f} tokens a second" if rate else ""), file=sys.stderr)
