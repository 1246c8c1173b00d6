"""The command `kiln`, as pip installs it: the program in C does all but what needs Python, which it hands back."""

import argparse
import os
import signal
import sys
from pathlib import Path

from ._compat import tensorflow
from ._errors import Error
from ._files import shipped
from ._generate_command import generate
from ._pictures import decode_pictures
from ._serve_command import serve


def convert_tensorflow(words: list[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("result", type=Path)
    for flag in ("--tf-inputs", "--tf-outputs", "--channels-first"):
        parser.add_argument(flag, type=lambda text: text.split(","), default=[])
    options = parser.parse_args(words)
    model = tensorflow.convert(options.model, options.tf_inputs, options.tf_outputs, options.channels_first)
    options.result.write_bytes(model)


def become_program() -> None:
    os.environ["KILN_PYTHON"] = sys.executable
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(shipped("bin", "kiln"), sys.argv)


COMMANDS = {
    "convert-tensorflow": convert_tensorflow,
    "decode-pictures": decode_pictures,
    "generate": generate,
    "serve": serve,
}


def main() -> None:
    command = COMMANDS.get("".join(sys.argv[1:2]))
    try:
        command(sys.argv[2:]) if command else become_program()
    except Error as error:
        sys.exit(f"kiln: error: {error}")


if __name__ == "__main__":
    main()
