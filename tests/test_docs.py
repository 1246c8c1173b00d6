"""Runs the commands and the Python of the pages on the front ends. A block marked `console` or `notest` is left out."""

import os
import re
import subprocess
import sys

import pytest
from helpers import BUILD, ROOT


@pytest.mark.parametrize(
    "page", ["cli", "onnxruntime", "plugins", "precision", "python", "refitting", "state", "tensorrt"]
)
def test_page(page, tmp_path):
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    for folder in ("examples", "include"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    environment = {**os.environ, "PATH": f"{BUILD}{os.pathsep}{os.environ['PATH']}"}
    for language, program in {"sh": ["sh", "-e"], "python": [sys.executable]}.items():
        script = "".join(text for kind, text in blocks if kind == language)
        subprocess.run([*program, "-c", script], cwd=tmp_path, env=environment, timeout=300, check=True)
