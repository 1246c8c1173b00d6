"""Compiling and running programs against an installed copy of Kiln."""

import os
import shutil
import subprocess

import pytest

ALL_READ = "Read 4096 of 4096 pictures right.\n"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def output(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, timeout=300, **options)


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def pkg_config(prefix, package):
    """The flags to compile and link with, under which any warning is an error."""
    environment = os.environ | {"PKG_CONFIG_PATH": str(next(prefix.rglob("kiln.pc")).parent)}
    return [*output("pkg-config", "--cflags", "--libs", package, env=environment).split(), *STRICT]


def without_gpu():
    """The environment in which a program that takes the default device gets the CPU."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment.pop("KILN_CUDA_LIBRARIES", None)
    return environment
