"""Flax NNX modules, which a step changes in place. They cross the trace as their state."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

_TAG = "wholebatch"


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Absent:
    """Stands in a tree for the module with this number."""

    index: int


def _is_module(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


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


def _put_modules(modules: tuple[Any, ...], tree: Any) -> Any:
    def is_absent(node: object) -> bool:
        return isinstance(node, _Absent)

    return jax.tree.map(lambda n: modules[n.index] if is_absent(n) else n, tree, is_leaf=is_absent)


def call(fn: Callable[..., Any], state: Any, arguments: Any) -> tuple[Any, Any, Any]:
    """Calls `fn` with its modules put back. Gives its result, and the variables that it changed.

    If it changes more than variables, the modules come last and entire.
    """
    if state is None:
        args, kwargs = arguments
        return fn(*args, **kwargs), None, None
    nnx = sys.modules["flax.nnx"]

    def variables() -> dict[Any, Any]:
        return dict(nnx.to_flat_state(nnx.state(modules)))

    def identities(variable: Any) -> list[int]:
        return [id(leaf) for leaf in jax.tree.leaves(variable)]

    with nnx.update_context(_TAG):
        with nnx.merge_context(_TAG, True) as context:
            modules = context.merge(*state)
        structure = nnx.graphdef(modules)
        before = {path: jax.tree.leaves(variable) for path, variable in variables().items()}
        args, kwargs = _put_modules(modules, arguments)
        absent = {id(module): _Absent(index) for index, module in enumerate(modules)}
        result = jax.tree.map(
            lambda n: absent.get(id(n), n), fn(*args, **kwargs), is_leaf=_is_module
        )
        if nnx.graphdef(modules) != structure:
            with nnx.split_context(_TAG) as context:
                return result, None, context.split(modules)
    changed = {p: v for p, v in variables().items() if identities(v) != identities(before[p])}
    return result, nnx.from_flat_state(changed), None


def finish(modules: tuple[Any, ...], result: Any, changed: Any, entire: Any) -> Any:
    """Makes the changes that `call` gave to the caller's modules, and gives the result."""
    if not modules:
        return result
    nnx = sys.modules["flax.nnx"]
    if changed:
        nnx.update(modules, changed)
    if entire is not None:
        with nnx.update_context(_TAG):
            with nnx.split_context(_TAG) as context:
                context.split(modules)  # Numbers them as `split` did.
            with nnx.merge_context(_TAG, False) as context:
                context.merge(*entire)
    return _put_modules(modules, result)
