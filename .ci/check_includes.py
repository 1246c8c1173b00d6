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
    {"weights"},
    {"tune"},
    {"program"},
    {"compile"},
    {"runtime"},
    {"cpu", "cuda"},
    {"precision"},
    {"api"},
]
LEVEL_OF = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
INCLUDE = re.compile(r'#\s*include\s*["<]([^">]+)')


def is_allowed(file: Path, included: str) -> bool:
    if ".." in Path(included).parts:
        return False
    source, target = file.relative_to(ROOT).parts[1], included.split("/")[0]
    if target not in {*LEVEL_OF, "cli"} or target == source:
        return True
    # The command line and the Python extension have no level. They use the public headers, and the first also base/.
    if source == "cli":
        return target == "base"
    return LEVEL_OF.get(target, len(LEVELS)) < LEVEL_OF.get(source, -1)


files = [file for folder in ("src", "python") for file in sorted((ROOT / folder).rglob("*.[ch]"))]
faults = [
    f"{file.relative_to(ROOT)}:{number}: may not include {match[1]}"
    for file in files
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if (match := INCLUDE.match(line)) and not is_allowed(file, match[1])
]
sys.exit("\n".join(faults) or 0)
