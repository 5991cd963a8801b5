"""The function transformation."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from .. import _planner
from .._limits import Memory, checked_memory, checked_micro_batch
from .._report import Report
from .._wrapped import Wrapped, check_callable
from . import _device, _nnx
from ._arguments import Arguments, Static, checked_in_axes
from ._derivative import differentiable
from ._fit import Fitted, Options, fit
from ._rows import Array, Flat

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_CACHED = 64


class _Trace(NamedTuple):
    closed: ClosedJaxpr
    results: Any
    arrays: list[Array]
    axes: list[int | None]


def _is_input(constant: Array) -> bool:
    """Whether a value that the step closes over becomes an input. Indices stay constants."""
    if not _device.is_concrete(constant):
        return True
    return isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, jnp.inexact)


def _is_under_jit() -> bool:
    return not _device.is_concrete(jax.lax.iota(jnp.int32, 1))


def _with_inputs_lifted(closed: ClosedJaxpr) -> ClosedJaxpr:
    jaxpr = closed.jaxpr
    pairs = list(zip(jaxpr.constvars, closed.consts, strict=True))
    kept = {var: constant for var, constant in pairs if not _is_input(constant)}
    lifted = jaxpr.replace(
        constvars=list(kept),
        invars=[*jaxpr.invars, *(var for var, _ in pairs if var not in kept)],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return ClosedJaxpr(lifted, list(kept.values()))


class _Step:
    """A function with its options, and the plans that it has had."""

    def __init__(self, fn: Callable[..., Any], in_axes: Any, options: Options) -> None:
        self._fn = fn
        self._in_axes = checked_in_axes(in_axes)
        self._options = options
        self._traces_numbers = True
        # JAX keeps the jaxpr for as long as it would keep a jitted function's.
        self._make_jaxpr = jax.make_jaxpr(self._flat, static_argnums=0, return_shape=True)
        self._plans: dict[Hashable, Fitted] = {}

    def _flat(self, static: Static, *arrays: Array) -> Any:
        args, kwargs, state = static.fill(arrays)
        return _nnx.call(self._fn, state, (args, kwargs))

    def _trace_with(self, arguments: Arguments, numbers: bool) -> _Trace:
        static, arrays, axes = arguments.parted(numbers)
        try:
            hash(static)
        except TypeError:
            make_jaxpr = jax.make_jaxpr(functools.partial(self._flat, static), return_shape=True)
        else:
            make_jaxpr = functools.partial(self._make_jaxpr, static)
        closed, shapes = make_jaxpr(*arrays)
        lifted = list(filter(_is_input, closed.consts))
        return _Trace(
            closed, jax.tree.structure(shapes), arrays + lifted, axes + [None] * len(lifted)
        )

    def _trace(self, arguments: Arguments) -> _Trace:
        """Numbers are traced if the step allows it, so that a new one needs no new plan.

        One that is still a number under `jit` is meant to be static.
        """
        tries = self._traces_numbers and arguments.has_numbers() and not _is_under_jit()
        if tries:
            with contextlib.suppress(Exception):  # If that was not the cause, it is raised below.
                return self._trace_with(arguments, numbers=True)
        try:
            trace = self._trace_with(arguments, numbers=False)
        except (TypeError, ValueError) as error:
            if uneven := arguments.uneven_batches():
                raise ValueError(
                    f"wholebatch: {uneven}, and the step fails on them: {error}"
                ) from error
            raise
        self._traces_numbers &= not tries
        return trace

    def prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Callable[[], Any], Report]:
        """Plans a call. Returns the function that runs it, and its report."""
        modules, (args, kwargs) = _nnx.take_modules((args, kwargs))
        trace = self._trace(Arguments(self._in_axes, args, kwargs, _nnx.split(modules)))
        key = (trace.closed.jaxpr, tuple(trace.axes), _device.device_of(trace.arrays).platform)
        if (fitted := self._plans.get(key)) is None:
            closed, axes = _with_inputs_lifted(trace.closed), trace.axes
            wrap_backward = functools.partial(_wrap_flat, self._options)
            finish = functools.partial(differentiable, closed, axes, wrap_backward)
            fitted = fit(closed, axes, trace.arrays, self._options, finish)
            # A jaxpr that closes over tracers is not seen again, and would keep them alive.
            if all(map(_device.is_concrete, trace.closed.consts)):
                self._plans = dict([*self._plans.items(), (key, fitted)][-_MOST_CACHED:])

        def run() -> Any:
            results = fitted.function(*trace.arrays)
            return _nnx.finish(modules, *jax.tree.unflatten(trace.results, results))

        return run, fitted.report


def _wrap_flat(options: Options, fn: Flat, axes: tuple[int | None, ...]) -> Flat:
    step = _Step(fn, axes, options)
    return lambda *arrays: step.prepare(arrays, {})[0]()


def _options(memory: Memory, micro_batch: int | None, strict: bool) -> Options:
    options = Options(checked_memory(memory), checked_micro_batch(micro_batch), bool(strict))
    # A bad option is reported here and not at the first call.
    _planner.budget_bytes(options.memory, 0)
    _planner.check_micro_batch(options.micro_batch)
    return options


def wrap(
    fn: Callable[Parameters, Result],
    memory: Memory = None,
    *,
    in_axes: Any,
    micro_batch: int | None = None,
    strict: bool = False,
) -> Wrapped[Parameters, Result]:
    """A function that gives what `fn` gives, and works through the batch inside a memory budget.

    It can be jitted, and inside `pmap` or `shard_map` the budget is that of each device. Its
    `report` is that of the last call, or under `jit` of the last trace.

    Args:
        fn: A pure function of pytrees, typically a train step with `value_and_grad` inside.
        memory: The most that XLA may take for the step's temporaries and results: bytes, text such
            as "2GiB", or a share of what is free, such as "80%". None takes what is safely free.
        in_axes: The batch axis of each argument, or None where it has none, as in `jax.vmap`.
        micro_batch: The most rows of a micro-batch.
        strict: Raise where a primitive would take a split array whole for want of a rule.

    >>> import jax, jax.numpy as jnp, wholebatch.jax
    >>> def step(w, x):
    ...     loss, gradient = jax.value_and_grad(lambda w: jnp.tanh(x @ w).mean())(w)
    ...     return w - 0.1 * gradient, loss
    >>> step = wholebatch.jax.wrap(step, "64MiB", in_axes=(None, 0), micro_batch=32)
    >>> w, loss = jax.jit(step)(jnp.ones((8, 4)), jnp.ones((100, 8)))
    >>> step.report.sweeps[0].micro_batch
    32
    """
    check_callable(fn)
    step = _Step(fn, in_axes, _options(memory, micro_batch, strict))

    @functools.wraps(fn, updated=())
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        run, report = step.prepare(args, kwargs)
        result: Result = run()
        wrapped.report = report
        return result

    wrapped = cast(Wrapped[Parameters, Result], call)
    wrapped.report = None
    return wrapped


def plan(
    fn: Callable[..., Any],
    *args: Any,
    memory: Memory = None,
    in_axes: Any,
    micro_batch: int | None = None,
    strict: bool = False,
) -> Report:
    """The report that `wrap(fn, ...)(*args)` would give. The step is compiled, and not run.

    A `jax.ShapeDtypeStruct` can stand for an array. If the step does not fit, BudgetError says
    what it needs.

    >>> import jax, jax.numpy as jnp, wholebatch.jax
    >>> gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    >>> w, x = jnp.ones((8, 4096)), jax.ShapeDtypeStruct((10_000, 8), jnp.float32)
    >>> report = wholebatch.jax.plan(gradient, w, x, memory="16MiB", in_axes=(None, 0))
    >>> report.peak_bytes <= 16 << 20 < report.unsplit_bytes
    True
    """
    check_callable(fn)
    options = dataclasses.replace(_options(memory, micro_batch, strict), rehearsal=True)
    return _Step(fn, in_axes, options).prepare(args, {})[1]
