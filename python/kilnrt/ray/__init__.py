"""Batch inference on Ray Data, and serving on Ray Serve. It needs the extra "ray"; see docs/deploying.md."""

import importlib.util

from .._errors import Error, ErrorCode

if importlib.util.find_spec("ray") is None:
    raise Error("this needs Ray; in Kiln's source folder, run: pip install '.[ray]'", ErrorCode.UNSUPPORTED)

from ._data import Predictor, predict
from ._serve import application

__all__ = ["Predictor", "application", "predict"]
