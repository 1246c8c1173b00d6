"""python -m kilnrt.tensorrt SCRIPT | -m MODULE [ARGUMENT ...]

Runs a program, and the Python processes that it starts, with `import tensorrt` meaning Kiln."""

import os
import sys
from pathlib import Path

if sys.argv[1:2] in ([], ["-h"], ["--help"]):
    print(f"Usage: {__doc__}", file=sys.stdout if sys.argv[1:] else sys.stderr)
    sys.exit(0 if sys.argv[1:] else 2)
folders = [str(Path(__file__).with_name("_site")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
# The interpreter's own options come before "-m kilnrt.tensorrt".
own = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
options = own[:-2] if own[-2:-1] == ["-m"] else own[:-1]
os.execv(sys.executable, [sys.executable, *options, *sys.argv[1:]])
