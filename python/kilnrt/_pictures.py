"""Decodes and resizes pictures for the command `kiln`, which scales them and lays them out."""

import os
import signal
import struct
import sys
from typing import TYPE_CHECKING

from ._errors import Error, ErrorCode

if TYPE_CHECKING:
    from PIL.Image import Image

LETTERBOX_GREY = 114  # what YOLO's detectors are trained with


def _decode(path: str, channels: int) -> "Image":
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
    # Pillow's own conversion would clip these at 255.
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257 + 0.5)
    elif picture.mode in ("I", "F"):
        raise ValueError("its values have no fixed range; save them with numpy.save")
    return picture.convert("L" if channels == 1 else "RGB")


def _resize(picture: "Image", how: str, size: tuple[int, int]) -> "Image":
    from PIL import Image, ImageOps

    bilinear = Image.Resampling.BILINEAR
    if how == "crop":
        return ImageOps.fit(picture, size, bilinear)
    if how == "letterbox":
        return ImageOps.pad(picture, size, bilinear, (LETTERBOX_GREY,) * len(picture.getbands()))
    return picture.resize(size, bilinear)


def decode_pictures(words: list[str]) -> None:
    """Reads paths, each ended by a zero. Writes each picture's height and width as int64, and then its bytes."""
    try:
        from PIL.Image import DecompressionBombError
    except ImportError:
        raise Error("pictures need the package Pillow; run: pip install pillow", ErrorCode.UNSUPPORTED) from None
    for ending in (signal.SIGPIPE, signal.SIGINT):  # the command may end without reading them all
        signal.signal(ending, signal.SIG_DFL)
    how, (channels, height, width) = words[0], map(int, words[1:])
    for path in map(os.fsdecode, sys.stdin.buffer.read().split(b"\0")[:-1]):
        try:
            picture = _decode(path, channels)
            picture = picture if height < 0 else _resize(picture, how, (width, height))
        except (OSError, ValueError, SyntaxError, DecompressionBombError) as error:
            raise Error(f"cannot read the picture {path!r}: {error}", ErrorCode.IO_ERROR) from None
        sys.stdout.buffer.write(struct.pack("qq", picture.height, picture.width) + picture.tobytes())
        sys.stdout.buffer.flush()
