"""docs/operators.md ends with the importer's own table. `python tests/onnx/test_onnx_docs.py` rewrites that part."""

import os
import re
import subprocess
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/operators.md"
MARK = "<!-- What follows is written by tests/onnx/test_onnx_docs.py. -->\n"
LEFT_OUT = {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}
OLDEST_OPSET, NEWEST_OPSET = 6, 29


def current_page():
    printer = Path(os.environ.get("BUILD", ROOT / "build")) / "unit/test_operator_table"
    return PAGE.read_text().split(MARK)[0] + MARK + subprocess.check_output([printer], text=True)


def test_the_page_is_current():
    assert PAGE.read_text() == current_page()


def test_every_operator_is_there_from_its_first_opset():
    standard = PAGE.read_text().split(MARK)[1].split("### Others of the default domain")[0]
    entries = re.findall(r"(\w+)(?: \((\d+)\))?[,.]", "".join(re.findall(r"^\w.*", standard, re.M)))
    listed = {name: int(opset or OLDEST_OPSET) for name, opset in entries}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == "" and schema.name not in LEFT_OUT and schema.since_version <= NEWEST_OPSET:
            assert listed[schema.name] <= max(schema.since_version, OLDEST_OPSET), schema.name


if __name__ == "__main__":
    PAGE.write_text(current_page())
