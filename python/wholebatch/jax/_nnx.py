"""Flax NNX modules, which a step changes in place. They cross the trace as their state."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Absent:
    """Stands in the arguments for the module with this number."""

    index: int


def _is_module(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree)


def take_modules(arguments: Any) -> tuple[tuple[Any, ...], Any]:
    """The modules, optimizers and the like in a tree, and the tree without them."""
    modules: list[Any] = []

    def take(node: Any) -> Any:
        if not _is_module(node):
            return node
        modules.append(node)
        return _Absent(len(modules) - 1)

    if "flax.nnx" in sys.modules and any(map(_is_module, jax.tree.leaves(arguments, _is_module))):
        arguments = jax.tree.map(take, arguments, is_leaf=_is_module)
    return tuple(modules), arguments


def split(modules: tuple[Any, ...]) -> Any:
    return sys.modules["flax.nnx"].split(modules) if modules else None


def call(fn: Callable[..., Any], state: Any, arguments: Any) -> tuple[Any, Any]:
    """Calls `fn` with its modules put back. Gives its result, and the variables that it changed."""
    if state is None:
        args, kwargs = arguments
        return fn(*args, **kwargs), None
    nnx = sys.modules["flax.nnx"]
    modules = nnx.merge(*state, copy=True)

    def variables() -> dict[Any, Any]:
        return dict(nnx.to_flat_state(nnx.state(modules)))

    def identities(variable: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    def is_absent(node: object) -> bool:
        return isinstance(node, _Absent)

    before = {path: jax.tree.leaves(variable) for path, variable in variables().items()}
    args, kwargs = jax.tree.map(
        lambda node: modules[node.index] if is_absent(node) else node, arguments, is_leaf=is_absent
    )
    result = fn(*args, **kwargs)
    changed = {p: v for p, v in variables().items() if identities(v) != identities(before.get(p))}
    return result, nnx.from_flat_state(changed)


def update(modules: tuple[Any, ...], changed: Any) -> None:
    if changed:
        sys.modules["flax.nnx"].update(modules, changed)
