"""Spells a chain of references as the expression that a user would write for it."""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from types import (
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
)
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .roots import LRU_CACHE, Namespace, Roots, attributes, is_a, variables_of

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_LONGEST_KEY = 40


@dataclass
class Link:
    """One step of an expression, and the object that it leads to."""

    text: str
    value: object
    #: The variable, attribute or key, if it is a word.
    name: str | None = None
    #: Where that variable lives. The expression starts anew here.
    namespace: Namespace | None = None


def spell(links: list[Link]) -> str:
    start = max((i for i, link in enumerate(links) if link.namespace is not None), default=0)
    return "".join(link.text for link in links[start:])


def links_of(path: list[Any], roots: Roots) -> list[Link]:
    """`path` starts at a namespace, and has None for a tensor's `.grad`."""
    root, *rest = path
    if root is roots.watched and rest:
        links = _name_watched(rest[0], roots)
    else:
        namespace = roots.namespaces[id(root)]
        if not rest:
            return [Link(f"{namespace.prefix}globals()", root, namespace=namespace)]
        links = [_variable(namespace, rest[0])]
    for parent, child in itertools.pairwise(rest):
        _follow(links, parent, child)
    return _without_repeats(links)


def _name_in(items: Iterable[tuple[Any, Any]], value: object) -> Any:
    return next((key for key, candidate in list(items) if candidate is value), None)


def _variable(namespace: Namespace, value: object) -> Link:
    name = _name_in(namespace.variables.items(), value)
    return Link(f"{namespace.prefix}{name}", value, name, namespace)


def _name_watched(value: object, roots: Roots) -> list[Link]:
    for namespace in roots.near:
        if _name_in(namespace.variables.items(), value) is not None:
            return [_variable(namespace, value)]
    for namespace in roots.near:
        for owner in list(namespace.variables.values()):
            if (name := _name_in(attributes(owner).items(), value)) is not None:
                return [_variable(namespace, owner), Link(f".{name}", value, name)]
    return [Link("optimizer" if is_a(value, Optimizer) else type(value).__name__, value)]


def _follow(links: list[Link], parent: Any, child: Any) -> None:
    """Adds the link from `parent` to `child`.

    `parent` is the value of the last link, or a part of that value which has no link of its own.
    """
    owner: Any = links[-1].value
    if child is None:
        links.append(Link(".grad", None, "grad"))
    elif is_a(child, type):
        links.append(Link(child.__qualname__, child, namespace=Namespace({})))
    elif _is_part(owner, parent, child):
        pass
    elif is_a(parent, CellType) and (namespace := _namespace_inside(owner)):
        links.append(_variable(namespace, child))
    elif parent is not owner and type(parent) is dict:  # Its attributes, or a module's table.
        name = str(_name_in(parent.items(), child))
        links.append(Link(f"[{name}]" if name.isdigit() else f".{name}", child, name))
    elif (namespace := _namespace_inside(parent)) and _name_in(namespace.variables.items(), child):
        links.append(_variable(namespace, child))
    else:
        links.append(_member(parent, child))


def _is_part(owner: Any, parent: Any, child: Any) -> bool:
    """Whether `child` is an inner part of `owner`, such as its `__dict__`, and gets no link."""
    if is_a(child, CellType) or (is_a(owner, FunctionType) and child is owner.__closure__):
        return True
    if is_a(owner, type):
        return parent is owner and type(child) is dict
    members = attributes(owner)
    tables = [members.get(name) for name in _MODULE_TABLES] if is_a(owner, nn.Module) else []
    return any(child is table for table in [members, *tables])


def _namespace_inside(value: Any) -> Namespace | None:
    """The variables of a closure, a generator or a frame."""
    if is_a(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        variables = {name: _read(cell, "cell_contents") for name, cell in cells}
        return Namespace(variables, source=value.__code__, outer=value.__globals__)
    frame = value.gi_frame if is_a(value, GeneratorType) else value
    if is_a(frame, FrameType):
        return Namespace(variables_of(frame), source=frame.f_code, outer=frame.f_globals)
    return None


def _read(value: object, name: str) -> object:
    try:
        return object.__getattribute__(value, name)
    except Exception:
        return None


def _member(parent: Any, child: Any) -> Link:
    if is_a(parent, LRU_CACHE) and type(child) is dict:
        return Link("", child)  # Its table has no name.
    if (name := _name_in(attributes(parent).items(), child)) is not None:
        return Link(f".{name}", child, name)
    if is_a(parent, dict):
        key = _name_in(dict.items(parent), child)
        if type(key) in (str, int) and len(repr(key)) <= _LONGEST_KEY:
            return Link(f"[{key!r}]", child, key if type(key) is str else None)
        return Link("[...]", child)
    kind: Any
    for kind in (list, tuple, deque):
        if is_a(parent, kind):
            index = _name_in(enumerate(kind.__iter__(parent)), child)
            if (fields := getattr(type(parent), "_fields", None)) and index is not None:
                return Link(f".{fields[index]}", child, fields[index])
            return Link(f"[{'...' if index is None else index}]", child)
    # Slots, and the fields of built-in types, such as `__self__` and `__defaults__`.
    for kind in type(parent).__mro__:
        for name, field in vars(kind).items():
            is_builtin = type(field) is GetSetDescriptorType and kind.__module__ == "builtins"
            if (is_builtin or type(field) is MemberDescriptorType) and _read(parent, name) is child:
                return Link(f".{name}", child, name)
    return Link(f".<{type(child).__name__}>", child)


def _without_repeats(links: list[Link]) -> list[Link]:
    """A linked list is named by its head, not by `head.next.next.next`."""
    marks = [(link.text, type(link.value)) for link in links]
    for start, period in itertools.product(range(1, len(links)), (1, 2, 3)):
        unit = marks[start : start + period]
        if marks[start : start + 3 * period] == 3 * unit and len(marks) >= start + 4 * period:
            return links[:start]
    return links
