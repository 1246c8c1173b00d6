"""Generation with a language model."""

import json
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict, Unpack

import numpy as np

from . import _native
from ._errors import Error, unknown_name
from ._options import BuildOptions, Source, checked_options, default_log, native_tensor, path_or_bytes

Prompts = Iterable[Any]


class GenerateOptions(TypedDict, total=False):
    """The further keywords of `generate` and `stream`. None stands for the default."""

    top_k: int | None
    """Samples among the k best tokens."""
    top_p: float | None
    """And among the fewest best tokens that have this much probability."""
    seed: int | None
    """The same seed gives the same samples; by default, each call has a new one."""
    start: Iterable[int] | None
    """The tokens that an encoder-decoder's decoder begins with, such as Whisper's language and task."""


def _text(value: object) -> str | None:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(str(item) for item in value)
    return None if value is None else str(value)


def _prompt_array(number: int, prompt: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(prompt.cpu() if hasattr(prompt, "cpu") else prompt)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim == 0 or array.dtype.kind in "OSU":
        raise Error(f"prompt {number} must be a list of token ids or an array of features, not {prompt!r:.60}")
    return np.ascontiguousarray(array, array.dtype.newbyteorder("="))


class Generator:
    """Makes tokens with a decoder or an encoder-decoder: an exporter's folder, or the decoder's ONNX model.

    The first call builds its engine, and a later one builds it again if it has more prompts or needs more room.
    Threads that share it take turns.

    Args:
        max_length: the room for a prompt and its new tokens. By default it grows as needed, up to the model's limit.
        options: as for `kilnrt.build`.
    """

    def __init__(
        self,
        folder_or_model: Source,
        device: str = "auto",
        precision: str = "fp32",
        max_length: int | None = None,
        **options: Unpack[BuildOptions],
    ) -> None:
        log = default_log(options.get("verbose", False))
        native_options = checked_options(log, {"device": device, "precision": precision}, options)
        self._native = _native.Generator(native_options, path_or_bytes(folder_or_model))
        self._native.set("max-length", _text(max_length))
        self._lock = threading.RLock()
        self._generation = 0

    def generate(
        self,
        prompts: Prompts,
        max_tokens: int | None = None,
        temperature: float = 0,
        stop: Iterable[int] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[list[int]]:
        """The new token ids for each prompt, with the end token if there was one.

        Args:
            prompts: lists of token ids, of any lengths. An encoder-decoder's go to its encoder, and may be features.
            max_tokens: the most new tokens for each; by default, as many as there is room for.
            temperature: 0 takes the best token; above that, tokens are sampled.
            stop: the tokens that end a sequence. None stands for the model's own, and () never ends early.
            options: see `GenerateOptions`.
        """
        prompts = list(prompts)
        with self._lock:
            steps = list(self.stream(prompts, max_tokens, temperature, stop, **options))
        return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]

    def stream(
        self,
        prompts: Prompts,
        max_tokens: int | None = None,
        temperature: float = 0,
        stop: Iterable[int] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Iterator[list[int | None]]:
        """As `generate`, a step at a time: each gives a list with every prompt's next token, or None if it has none.

        A later call of `generate` or `stream` ends it.
        """
        for keyword in options.keys() - GenerateOptions.__optional_keys__:
            raise unknown_name("option", keyword, sorted(GenerateOptions.__optional_keys__))
        tensors = [native_tensor("", _prompt_array(number, prompt)) for number, prompt in enumerate(prompts)]
        settings = dict.fromkeys(GenerateOptions.__optional_keys__) | options
        with self._lock:
            for name, value in {"max_tokens": max_tokens, "temperature": temperature, "stop": stop, **settings}.items():
                self._native.set(name.replace("_", "-"), _text(value))
            if not tensors:
                return iter(())
            self._generation += 1
            self._native.start(tensors)
            return self._steps(self._generation)

    def _steps(self, generation: int) -> Iterator[list[int | None]]:
        unfinished = 1
        while unfinished:
            with self._lock:
                if generation != self._generation:
                    raise Error("this stream was ended by a later call of generate or stream")
                tokens, unfinished = self._native.next()
            if max(tokens) >= 0:
                yield [token if token >= 0 else None for token in tokens]

    def describe(self) -> dict[str, Any]:
        """As `Engine.describe`, for the engine that takes a step."""
        with self._lock:
            text = self._native.describe()
        if text is None:
            raise Error("the generator has no engine yet; its first call of generate or stream builds one")
        description: dict[str, Any] = json.loads(text)
        return description
