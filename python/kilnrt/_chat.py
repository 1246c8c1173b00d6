"""From a user's text to a prompt, with the tokenizer and the chat template in a model's folder."""

import datetime
import json
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import tokenizers

from ._errors import Error, ErrorCode


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


class Chat:
    def __init__(self, model: Path) -> None:
        folder = (model if model.is_dir() else model.parent).absolute()
        if folder.name == "onnx" and not (folder / "tokenizer.json").exists():
            folder = folder.parent
        path = folder / "tokenizer.json"
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
            path = folder / "tokenizer_config.json"
            self._config = dict(json.loads(path.read_bytes())) if path.exists() else {}
            path = folder / "chat_template.jinja"
            self._template = path.read_text("utf-8") if path.exists() else self._config.get("chat_template")
            if isinstance(self._template, list):
                self._template = {item["name"]: item["template"] for item in self._template}.get("default")
        except Exception as error:  # tokenizers raises nothing narrower
            raise Error(f'cannot read "{path}": {error}', ErrorCode.IO_ERROR) from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def prompt(self, text: str, system: str | None, is_raw: bool) -> list[int]:
        has_template = bool(self._template) and not is_raw
        if system is not None and not has_template:
            raise Error("a system message needs a chat template")
        if has_template:
            messages = [] if system is None else [{"role": "system", "content": system}]
            text = self._render([*messages, {"role": "user", "content": text}])
        text = text.encode(errors="surrogateescape").decode(errors="replace")
        # A template writes the special tokens itself.
        return list(self.tokenizer.encode(text, add_special_tokens=not has_template).ids)

    def _render(self, messages: list[dict[str, str]]) -> str:
        """With the settings and names that transformers gives a template."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and token
        }
        try:
            template = environment.from_string(self._template)
            return str(template.render(special, messages=messages, tools=None, add_generation_prompt=True))
        except Exception as error:  # a template is a program
            raise Error(f"the chat template failed: {error}; --raw leaves it out", ErrorCode.BAD_MODEL) from None
