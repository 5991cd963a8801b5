"""Finding the user's line behind an equation."""

import os
import sys
import warnings
from typing import Any

from jax.extend.core import JaxprEqn

_LIBRARIES = ("jax", "flax", "optax", "keras", "equinox", "haiku", "wholebatch")


def is_library(path: str) -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    return path.startswith((*folders, "<frozen")) or path.endswith(f"{os.sep}contextlib.py")


def where(eqn: JaxprEqn) -> str:
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if not is_library(frame.file_name):
            # A file name need not be valid Unicode.
            return f"{frame.file_name}:{frame.line_num}".encode(errors="replace").decode()
    return ""


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and is_library(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
