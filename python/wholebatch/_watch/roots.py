"""The namespaces from which a census starts."""

import functools
import inspect
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeGuard, TypeVar

import torch

T = TypeVar("T")

#: The type of a function under `functools.cache` or `functools.lru_cache`.
LRU_CACHE = type(functools.cache(int))


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.fsencode(path).decode(errors="replace") + os.sep for path in paths)


OWN_FOLDERS = _folders(os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
INSTALLED_FOLDERS = (
    "<frozen ",
    *_folders(
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(torch.__file__)),
    ),
)


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    """Like `isinstance`, but never reads `__class__`, which would make a lazy proxy load."""
    return issubclass(type(value), kind)


def attributes(value: object) -> dict[str, Any]:
    """The object's `__dict__`, without a call to its `__getattribute__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if type(found) is dict else {}


def variables_of(frame: FrameType) -> dict[str, Any]:
    """The frame's variables. Reading them does not extend the life of any value."""
    live, code = frame.f_locals, frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return live if type(live) is dict else {}
    variables = dict(live)
    # Before Python 3.13 the frame keeps `live`, and so keeps stale values alive. Empty it, unless
    # a debugger is attached, which would write the deletions back into the variables.
    is_traced = frame.f_trace or threading.gettrace() or threading.getprofile()
    if type(live) is dict and not is_traced:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            live.pop(name, None)
    return variables


@dataclass
class Namespace:
    variables: dict[str, Any]
    #: Goes before the name of a variable.
    prefix: str = ""
    #: The function or the file whose code uses these variables.
    source: CodeType | str | None = None
    #: The globals of that code.
    outer: dict[str, Any] | None = None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(OWN_FOLDERS[1]):
            yield frame
        frame = frame.f_back


def _namespace_of(frame: FrameType) -> tuple[str, Namespace]:
    code = frame.f_code
    if code.co_flags & inspect.CO_OPTIMIZED:
        return code.co_qualname, Namespace(variables_of(frame), source=code, outer=frame.f_globals)
    return code.co_filename, Namespace(variables_of(frame), source=code.co_filename)


def callers() -> Iterator[FrameType]:
    """The frames of this thread that are the user's. The one that called the watch always is."""
    for depth, frame in enumerate(_stack(sys._getframe())):
        if depth == 0 or _is_users(frame):
            yield frame


def _is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(OWN_FOLDERS + INSTALLED_FOLDERS)


class Roots:
    """The namespaces of one step. Drop it after the step, since it keeps every variable alive."""

    def __init__(self, objects: tuple[object, ...]) -> None:
        self._objects = objects
        self.watched: dict[str, object] = {}
        #: By the `id` of their variables, nearest first.
        self.namespaces: dict[int, Namespace] = {}
        self.near: list[Namespace] = []

    def gather(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The user's namespaces and all others, under names that stay from step to step."""
        self.watched = {str(index): value for index, value in enumerate(self._objects)}
        self.namespaces = {}
        near: dict[str, Any] = {"": self.watched}
        far: dict[str, Any] = {}

        def add(tier: dict[str, Any], name: str, namespace: Namespace) -> None:
            if self.namespaces.setdefault(id(namespace.variables), namespace) is namespace:
                while name in near or name in far:
                    name += "'"
                tier[name] = namespace.variables

        frames = [frame for top in sys._current_frames().values() for frame in _stack(top)]
        users = list(dict.fromkeys([*callers(), *filter(_is_users, frames)]))
        for frame in users:
            add(near, *_namespace_of(frame))
        for frame in users:
            file = frame.f_code.co_filename
            add(near, file, Namespace(frame.f_globals, source=file))
        self.near = list(self.namespaces.values())
        for name, module in list(sys.modules.items()):
            if is_a(module, ModuleType):
                variables = attributes(module)
                add(far, str(name), Namespace(variables, f"{name}.", variables.get("__file__")))
        for frame in frames:
            if frame not in users:
                add(far, *_namespace_of(frame))
        return near, far
