"""Kiln declares the parts of NVIDIA's libraries that it uses. This holds them against the real headers."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
# With this defined, cuda.h also declares the earlier versions of its calls, which every driver keeps.
OLDER_CALLS = "#define __CUDA_API_VERSION_INTERNAL\n"


def facts(declarations):
    """C expressions for every constant, and for the layout of every struct and union."""
    found = re.findall(r"\b([A-Z]\w+) = \w+", declarations)
    for body, name in re.findall(r"typedef (?:struct|union) \{(.*?)\n\} (\w+);", declarations, re.DOTALL):
        found += [f"sizeof({name})", f"_Alignof({name})"]
        for member in re.findall(r"(\w+)(?:\[\d+\])?[,;]", re.sub(r"\{.*?\}", "", body, flags=re.DOTALL)):
            found += [f"offsetof({name}, {member})", f"sizeof((({name} *)0)->{member})"]
    return found + [f"sizeof({name})" for name in re.findall(r"typedef [\w *]*?(\w+);", declarations)]


def evaluate(folder, preamble, expressions):
    prints = "".join(f'printf("%lld\\n", (long long)({expression}));\n' for expression in expressions)
    (folder / "facts.c").write_text(f"#include <stddef.h>\n#include <stdio.h>\n{preamble}\nint main(void) {{{prints}}}")
    subprocess.run(["cc", "-I", INCLUDE, "-I", ROOT / "src", "facts.c", "-o", "facts"], cwd=folder, check=True)
    values = subprocess.run([folder / "facts"], capture_output=True, text=True, check=True).stdout.split()
    return dict(zip(expressions, values, strict=True))


@pytest.mark.parametrize(
    ("own", "real"),
    [
        ("cuda_api.h", "cuda.h"),
        ("nvrtc_api.h", "nvrtc.h"),
        ("cublaslt_api.h", "cublasLt.h"),
        ("cudnn_api.h", "cudnn.h"),
        ("nvml_api.h", "nvml.h"),
    ],
)
def test_declarations_match(own, real, tmp_path):
    if not (INCLUDE / real).exists():
        pytest.skip(f"{real} is not in {INCLUDE}")
    declarations = (ROOT / "src/cuda/vendor" / own).read_text()
    expressions = [fact for fact in facts(declarations) if fact != "sizeof(CUtensorMap)"]
    includes = f"#include <cuda.h>\n#include <{real}>\n"
    assert evaluate(tmp_path, f'#include "cuda/vendor/{own}"', expressions) == evaluate(tmp_path, includes, expressions)

    calls = re.search(r"#define (\w+_CALLS)\(X\).*?\)\n", declarations, re.DOTALL)
    same_type = (
        "#define SAME(result, name, suffix, parameters) "
        "_Static_assert(__builtin_types_compatible_p(result parameters, __typeof__(name##suffix)), #name);\n"
    )
    (tmp_path / "calls.c").write_text(f"{OLDER_CALLS}{includes}{calls[0]}{same_type}{calls[1]}(SAME)\n")
    subprocess.run(["cc", "-fsyntax-only", "-I", INCLUDE, "calls.c"], cwd=tmp_path, check=True)
