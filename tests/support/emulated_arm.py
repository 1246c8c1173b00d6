"""Kiln cross-compiled for 64-bit Arm, behind enough of kilnrt's interface to run the kernel tests under qemu-user."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from helpers import BUILD, ROOT

COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"
MISSING = [tool for tool in (COMPILER, EMULATOR) if not shutil.which(tool)]
if not MISSING and not subprocess.check_output([COMPILER, "-print-file-name=libz.so"]).startswith(b"/"):
    MISSING.append("zlib1g-dev:arm64")


@functools.cache
def command():
    """Builds the whole library, GPU back end included, and returns how to run its command."""
    folder = BUILD / "aarch64"
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_C_COMPILER={COMPILER}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *target, "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0)))], check=True)
    # The C library that came with zlib. With the cross compiler's loader, that one hangs in pthread_create.
    return [EMULATOR, "-cpu", "max", folder / "kiln"]


class Engine:
    def __init__(self, model, device, threads=1, precision="fp32", shapes=None):
        self.model = model
        self.flags = ["--device", device, "--threads", str(threads), "--precision", precision]
        for name, profile in (shapes or {}).items():
            self.flags += ["--shape", f"{name}=" + ":".join("x".join(map(str, shape)) for shape in profile)]

    def call(self, folder, action, *flags):
        Path(folder, "model.onnx").write_bytes(self.model)
        return subprocess.check_output([*command(), action, "model.onnx", *self.flags, *flags], cwd=folder)

    def describe(self):
        with tempfile.TemporaryDirectory() as folder:
            return json.loads(self.call(folder, "inspect", "--json"))

    def run(self, feeds, check=False):
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "in.npz"), **feeds)
            self.call(folder, "run", "--inputs", "in.npz", "-o", "out.npz", *["--check"] * check)
            with np.load(Path(folder, "out.npz")) as outputs:
                return dict(outputs)
