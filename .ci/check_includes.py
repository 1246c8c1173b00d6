"""Checks that includes point one way: from each folder of src/ only to those below it."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Lowest first. Folders on one level do not include each other.
LEVELS = [
    {"base"},
    {"ir"},
    {"onnx", "passes"},
    {"fuse"},
    {"backend", "engine"},
    {"network", "weights"},
    {"tune"},
    {"program"},
    {"compile"},
    {"runtime"},
    {"cpu", "cuda"},
    {"precision"},
    {"api"},
    {"generate"},
]
LEVEL_OF = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
INCLUDE = re.compile(r'#\s*include\s*["<]([^">]+)')


def is_allowed(file: Path, included: str) -> bool:
    if ".." in Path(included).parts:
        return False
    (top, source, *_), target = file.relative_to(ROOT).parts, included.split("/")[0]
    if target not in {*LEVEL_OF, "cli"}:
        return True
    if top == "src" and target == source:
        return True
    # These have no level. All use the public headers, and all but the Python extension may use base/.
    if top != "src" or source == "cli":
        return target == "base" and top != "python"
    return LEVEL_OF.get(target, len(LEVELS)) < LEVEL_OF.get(source, -1)


files = [
    file
    for folder in ("src", "python", "integrations")
    for file in sorted((ROOT / folder).rglob("*"))
    if file.suffix in {".c", ".h", ".hpp"}
]
faults = [
    f"{file.relative_to(ROOT)}:{number}: may not include {match[1]}"
    for file in files
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if (match := INCLUDE.match(line)) and not is_allowed(file, match[1])
]
sys.exit("\n".join(faults) or 0)
