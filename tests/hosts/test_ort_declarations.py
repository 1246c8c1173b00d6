"""The provider declares the part of ONNX Runtime's interface that it uses. This holds it against the real header.

No wheel has that. ONNXRUNTIME_HOME names an unpacked release, or conda-forge's onnxruntime-cpp, of 1.25 or later.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

OWN = (ROOT / "integrations/onnxruntime/ort_api.h").read_text()
TABLES = {"ORT_CALLS": "OrtApi", "ORT_EP_CALLS": "OrtEpApi", "ORT_EDITOR_CALLS": "OrtModelEditorApi"}
# Older headers lack it. It follows the last type that they have.
NEWEST_TYPE = "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0"


def facts(real):
    """C conditions that hold in the real header if the declarations are right."""
    for name, value in re.findall(r"\b(O\w+) = (\d+)", OWN):
        yield f"{name if name in real or name != NEWEST_TYPE else 'ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 + 1'} == {value}"
    for struct, body in re.findall(r"^struct (\w+) \{(.*?)^\};", OWN, re.MULTILINE | re.DOTALL):
        members = [member.strip() for member in body.split(";")[:-1]]
        for member in members:
            name = re.search(r"\(\*(\w+)\)|(\w+)$", member)[0].strip("(*)")
            own = f"struct {{ {';'.join(members)}; }}"
            yield f"offsetof({struct}, {name}) == offsetof({own}, {name})"
            if member != f"void *{name}":
                yield f"SAME((({struct} *)0)->{name}, (({own} *)0)->{name})"


def test_declarations_match(tmp_path):
    home = os.environ.get("ONNXRUNTIME_HOME")
    if not home:
        pytest.skip("ONNXRUNTIME_HOME is not set")
    header = next(Path(home).rglob("onnxruntime_c_api.h"))
    conditions = list(facts(header.read_text()))
    assert len(conditions) > 100
    lines = [
        "#include <stddef.h>",
        "#include <onnxruntime_c_api.h>",
        "#define SAME(a, b) __builtin_types_compatible_p(__typeof__(a), __typeof__(b))",
        *(f'_Static_assert({" ".join(condition.split())}, "");' for condition in conditions),
        "#define IN_TABLE(place, result, name, parameters) _Static_assert(offsetof(TABLE, name) == place * "
        "sizeof(void *) && SAME(((TABLE *)0)->name, result(*) parameters), #name);",
    ]
    for calls, table in TABLES.items():
        definition = re.search(rf"#define {calls}\(X\).*?\)\n", OWN, re.DOTALL)[0]
        lines += [definition, f"#define TABLE {table}", f"{calls}(IN_TABLE)", "#undef TABLE"]
    (tmp_path / "facts.c").write_text("\n".join(lines) + "\n")
    subprocess.run(["cc", "-fsyntax-only", "-I", header.parent, "facts.c"], cwd=tmp_path, check=True)
