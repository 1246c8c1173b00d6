"""Finds the programs and libraries that come with the package."""

from pathlib import Path

from . import _native


def shipped(folder: str, name: str) -> Path:
    """A wheel has it in `folder` of the package, and a build tree at its top."""
    package = Path(_native.__file__).parent
    installed = package / folder / name
    return installed if installed.exists() else package.parent.parent / name


def triton_backend_dir() -> str:
    """The folder for tritonserver's --backend-directory. It holds the backend "kiln"."""
    return str(shipped("lib", "triton"))
