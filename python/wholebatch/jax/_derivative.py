"""Differentiating a wrapped step.

The sweeps have lost the step's custom derivatives, and differentiating a scan would store every
micro-batch. So the derivative is taken of the step as it was traced, and is planned in its turn.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from ._graph import has_effects
from ._rows import Array, Flat

#: Wraps a function of arrays, given their batch axes.
Wrap = Callable[[Flat, tuple[int | None, ...]], Flat]


def _refuse(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "wholebatch: a wrapped step with side effects cannot be differentiated. Take the gradient "
        "inside it: wrap(jax.grad(loss), ...)."
    )


_constant = jax.custom_jvp(lambda array: array)
_constant.defjvp(_refuse)


def differentiable(
    closed: ClosedJaxpr, axes: Sequence[int | None], wrap: Wrap, function: Flat
) -> Flat:
    """`function`, which computes what `closed` does, with the reverse derivative of `closed`."""
    if has_effects(closed.jaxpr):
        return lambda *arrays: function(
            *(a if isinstance(a, jax.Ref) else _constant(a) for a in arrays)
        )

    @functools.cache
    def backward_step(varied: tuple[int, ...], used: tuple[int, ...]) -> Flat:
        def pull_back(*arrays: Array) -> list[Array]:
            inputs = dict(enumerate(arrays[: len(axes)]))

            def step(changed: dict[int, Array]) -> list[Array]:
                outputs = jaxpr_as_fun(closed)(*(inputs | changed).values())
                return [outputs[index] for index in used]

            _, transposed = jax.vjp(step, {index: inputs[index] for index in varied})
            return list(transposed(list(arrays[len(axes) :]))[0].values())

        return wrap(pull_back, (*axes, *[None] * len(used)))

    def forward(*primals: Any) -> tuple[list[Array], Any]:
        arrays = [primal.value for primal in primals]
        # The keys of a dictionary are static.
        varied = {index: None for index, primal in enumerate(primals) if primal.perturbed}
        return result(*arrays), (arrays, varied)

    def backward(saved: Any, cotangents: list[Array]) -> tuple[Array, ...]:
        arrays, varied = saved
        used = {i: each for i, each in enumerate(cotangents) if not isinstance(each, SymbolicZero)}
        gradients = backward_step(tuple(varied), tuple(used))(*arrays, *used.values())
        found = dict(zip(varied, gradients, strict=True))
        return tuple(found.get(index) for index in range(len(arrays)))

    result = jax.custom_vjp(function)
    result.defvjp(forward, backward, symbolic_zeros=True)

    # `jit` keeps a trace for as long as its function lives, and the trace refers to `result`.
    def wholebatch_step(*arrays: Array) -> list[Array]:
        return list(result(*arrays))

    return wholebatch_step
