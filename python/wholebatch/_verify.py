"""Checks a user's own step against plain PyTorch."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import _trees, _wrappers
from ._joined import JoinedBatch, from_all
from ._limits import Memory
from ._outcomes import NUDGE, Outcome, beyond, full_precision, judge, tolerance_of, unexplained
from ._report import Report
from ._start import Start, local
from ._wrap import plan, with_dims, wrap


class _Precision(TorchFunctionMode):
    """Finds the tolerance of the narrowest type that a step computes in, autocast's included."""

    tolerance = tolerance_of(torch.float64)

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and (result.requires_grad or not torch.is_grad_enabled()):
            self.tolerance = max(self.tolerance, tolerance_of(result.dtype))
        return result

    def watching(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn, updated=())
        def call(*args: Any) -> Any:
            with self:
                return fn(*args)

        return call


class _WideSums(TorchFunctionMode):
    """Takes float32 reductions and losses in float64. See Note [Rounding]."""

    _NAMES = re.compile(
        r"(log_)?softmax|logsumexp|(nan)?(sum|mean)|cumsum|var|std|(linalg_)?(vector_)?norm"
        r"|\w*cross_entropy\w*|kl_div|\w+_loss"
    )

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_narrow = type(result) is Tensor and result.dtype == torch.float32
        is_sum = self._NAMES.fullmatch(getattr(func, "__name__", ""))
        if not is_narrow or not is_sum or kwargs.get("out") is not None:
            return result
        kwargs = {name: self._widened(value) for name, value in kwargs.items()}
        return func(*map(self._widened, args), **kwargs).float()

    @staticmethod
    def _widened(value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.double()
        return torch.float64 if value is torch.float32 else value


def _named(tree: Any, root: str) -> Iterator[tuple[str, Any]]:
    for path, leaf in _trees.leaves(tree, root):
        if isinstance(leaf, nn.Module):
            yield from leaf.named_buffers(path)
            yield from leaf.named_parameters(path)
        elif leaf is None or isinstance(leaf, Tensor | int | float):
            yield path, leaf


def _outcome(result: Any, model: Any, args: tuple[Any, ...], start: Start) -> Outcome:
    """In the order in which a fault spreads: results, gradients, and then what they updated."""
    state = [*_named(model, "model"), *_named(args, "args")]
    grads = [
        (f"{path}.grad", start.first_grads.get(id(leaf), leaf.grad))
        for path, leaf in state
        if isinstance(leaf, Tensor) and leaf.is_leaf
    ]
    return {
        path: local(leaf).detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
        for path, leaf in (*_named(result, "result"), *grads, *state)
    }


def _nudge(model: Any, share: float) -> None:
    generator = torch.Generator().manual_seed(0)  # The step's own draws must stay as they are.
    for tensor in _trees.tensors(model):
        if tensor.is_floating_point() and (
            tensor.requires_grad or isinstance(tensor, nn.Parameter)
        ):
            data = local(tensor).data
            noise = torch.randn(data.shape, generator=generator, device="cpu").to(data)
            data.addcmul_(data, noise, value=share)


def _check_arguments(model: Any, options: dict[str, Any]) -> None:
    if not any(isinstance(leaf, nn.Module | Tensor) for _, leaf in _trees.leaves(model, "")):
        raise TypeError(
            "wholebatch.verify: `model` must be a module, or a tuple, list or mapping of modules "
            f"and tensors, but it is {type(model).__name__}."
        )
    if any(map(nn.parameter.is_lazy, _trees.tensors(model))):
        raise ValueError(
            "wholebatch.verify: the model has lazy parameters, so it has no state to start from "
            "yet. Call it once first."
        )
    if not options.get("enabled", True) or options.get("random", "torch") != "torch":
        raise ValueError(
            "wholebatch.verify: the comparison needs a block that draws the numbers of plain "
            "PyTorch. Leave out `enabled` and `random`."
        )


def verify(
    fn: Callable[..., Any],
    *args: Any,
    model: Any,
    memory: Memory = None,
    in_dims: Any = 0,
    **options: Any,
) -> Report:
    """Runs a step as plain PyTorch and as `wrap(fn, ...)` would, and compares the two.

    Both runs start from the present state, which is put back afterwards: parameters, gradients,
    buffers, arguments, the state of optimizers that step, and the global random generators. Other
    Python state is not, and `fn` is called up to five times. The batch must fit without a budget.
    TF32 is off meanwhile, since its rounding would hide a small fault.

    Args:
        fn: The full-batch step.
        model: All that the step trains: a module, or a tree of modules and tensors.
        memory: As for `wrap`, and so are the other options. Random draws are PyTorch's own, and
            are held whole. With neither `memory` nor `micro_batch`, the batch is cut in three.
            With `batch_across`, all processes make the call with their own rows as `args`. Each
            runs plain PyTorch on all rows, from rank 0's generators, and all raise or none.

    Returns:
        The block's report.

    Raises:
        AssertionError: Names the first result, gradient, buffer or parameter that differs by more
            than rounding explains. A large difference that it may explain gets a warning.

    >>> import torch, wholebatch as wb
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))
    >>> def step(x):
    ...     model(x).relu().mean().backward()
    >>> wb.verify(step, torch.randn(100, 8), model=model, micro_batch=30).whole_ops
    []
    """
    wrap(fn, memory, in_dims=in_dims, **options)  # Reports a bad option before anything runs.
    _check_arguments(model, options)
    options["random"] = "torch"
    group = options.get("batch_across")
    joined = None if group is None else JoinedBatch(with_dims(fn, in_dims, args, {}), group)
    start, precision = Start(model, args, group), _Precision()

    def from_each(value: Any) -> list[Any]:
        return [value] if group is None else from_all(value, group)

    def run_plain(*, nudge: float = 0, wide_sums: bool = False) -> Outcome:
        with start.trial(), full_precision(), _wrappers.uncompiled():
            if nudge:
                _nudge(model, nudge)
            with _WideSums() if wide_sums else contextlib.nullcontext():
                result = fn(*(args if joined is None else joined.arguments()))
            return _outcome(result, model, args, start)

    expected = run_plain()
    if memory is None and options.get("micro_batch") is None:
        with start.trial():
            sweeps = plan(fn, *args, in_dims=in_dims, **options).sweeps
        options["micro_batch"] = min((sweep.rows for sweep in sweeps), default=0) // 3 + 1
    with start.trial(), full_precision():
        step = wrap(precision.watching(fn), memory, in_dims=in_dims, **options)
        actual = _outcome(step(*args), model, args, start)

    tolerance = max(from_each(precision.tolerance))
    gaps = beyond(actual, expected, tolerance)
    if tolerance >= tolerance_of(torch.float32) and any(from_each(bool(gaps))):
        gaps = unexplained(gaps, actual, expected, run_plain(wide_sums=True), tolerance)
    if any(from_each(bool(gaps))):
        nudged, fault = run_plain(nudge=NUDGE * tolerance), None
        try:
            if gaps:
                judge(gaps, actual, expected, nudged, tolerance)
        except AssertionError as error:
            fault = str(error) + ("" if group is None else f" This is on rank {group.rank()}.")
        if fault := next(filter(None, from_each(fault)), None):
            raise AssertionError(fault)
    assert step.report is not None
    return step.report
