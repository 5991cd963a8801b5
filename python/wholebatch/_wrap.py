"""The block as a function transformation."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, cast

import torch

from ._budget import budget, keep, split_together
from ._limits import Memory
from ._report import Report
from ._wrapped import Wrapped, check_callable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        return []


def _takes(fn: Callable[..., Any], name: str) -> bool:
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in _parameters(fn))


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    parameters = _parameters(fn)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def with_dims(
    fn: Callable[..., Any], in_dims: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Each argument with its `dim`, by name. The positional ones come first."""
    names = _argument_names(fn, len(args))
    arguments = dict(zip(names, args, strict=True)) | kwargs
    if isinstance(in_dims, Mapping):
        dims = dict(in_dims)
        if unknown := [name for name in dims if name not in arguments and not _takes(fn, name)]:
            raise ValueError(
                f"wholebatch: in_dims names {unknown}, but the arguments are {list(arguments)}. "
                "Use the names of the function's parameters."
            )
    elif isinstance(in_dims, tuple | list):
        if len(args) > len(in_dims):
            raise ValueError(
                f"wholebatch: in_dims has {len(in_dims)} entries for {len(args)} positional "
                "arguments. Give one integer, or an integer or None for each argument."
            )
        dims = dict(zip(_argument_names(fn, len(in_dims)), in_dims, strict=True))
    else:
        dims = dict.fromkeys(arguments, in_dims)
    return {name: (value, dims.get(name, 0)) for name, value in arguments.items()}


def _call_split(
    fn: Callable[..., Result], in_dims: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Result:
    batch = split_together(with_dims(fn, in_dims, args, kwargs))
    positional = list(batch.values())[: len(args)]
    return keep(fn(*positional, **{name: batch[name] for name in kwargs}))


def wrap(
    fn: Callable[Arguments, Result], memory: Memory = None, *, in_dims: Any = 0, **options: Any
) -> Wrapped[Arguments, Result]:
    """Makes each call of `fn` a block that splits the arguments and keeps what is returned.

    Args:
        fn: The full-batch step.
        memory: As for `budget`, and so are the other options.
        in_dims: The batch axis of all arguments, or a tuple with one for each parameter, or a
            mapping from parameter names. Each entry is a `dim` of `split`, and is 0 if left out.

    >>> import torch, wholebatch as wb
    >>> model = torch.nn.Linear(8, 1)
    >>> def step(x):
    ...     model(x).square().mean().backward()
    >>> step = wb.wrap(step, "64MiB", micro_batch=10)
    >>> step(torch.randn(100, 8))
    >>> step.report.sweeps[0].micro_batch
    10
    """
    check_callable(fn)
    budget(memory, **options)  # A bad option is reported here and not at the first call.

    @functools.wraps(fn, updated=())
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with budget(memory, **options) as run:
            result = _call_split(fn, in_dims, args, kwargs)
        wrapped.report = run.report
        return result

    wrapped = cast(Wrapped[Arguments, Result], call)
    wrapped.report = None
    return wrapped


def plan(
    fn: Callable[..., Any], *args: Any, memory: Memory = None, in_dims: Any = 0, **options: Any
) -> Report:
    """The report that `wrap(fn, ...)(*args)` would give, without the work. It changes nothing.

    Only what `fn` reads in mid-step is computed, so look at `predicted_bytes` and not at
    `peak_bytes`. If the step does not fit, BudgetError says what it needs.

    >>> import torch, wholebatch as wb
    >>> model = torch.nn.Linear(8, 4096)
    >>> report = wb.plan(lambda x: model(x).tanh().sum().backward(), torch.randn(10_000, 8),
    ...                  memory="16MiB")
    >>> report.predicted_bytes <= 16 << 20 < report.unsplit_bytes, model.weight.grad
    (True, None)
    """
    check_callable(fn)
    if not options.pop("enabled", True):
        raise ValueError("wholebatch: plan has nothing to report with enabled=False. Leave it out.")
    block = budget(memory, **options)
    block._options.rehearsal = True
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), block:
        _call_split(fn, in_dims, args, {})
    assert block.report is not None
    return block.report
