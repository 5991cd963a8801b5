"""Checks rules by numbers: the same call, unsplit and in uneven pieces, with two derivatives."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _trees
from ._budget import budget, keep, split
from ._extension import _C

Results = dict[str, Tensor | None]

_ORDERS = ("result", "gradient", "second derivative")
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5}
_AMPLE_MEMORY = "1GiB"


class Axis(NamedTuple):
    """A choice of batch: in dimension `dim` of a call's tensor, which is [outer, rows, inner]."""

    tensor: int
    dim: int
    rows: int
    outer: int = 1

    def __str__(self) -> str:
        return f"{self.rows} rows in dimension {self.dim} of tensor {self.tensor}"

    @property
    def micro_batch(self) -> int:
        """Makes few pieces, the last of them shorter than the rest."""
        sizes = range(max(2, self.rows // 3), self.rows)
        return next((size for size in sizes if self.rows % size), 1)


class Outcome(NamedTuple):
    #: The operators that took the batch whole.
    whole_ops: set[str]
    #: ("namespace::name.overload", "rule", "lowering", "expansion" or "halo") for what was used.
    uses: set[tuple[str, str]]


def _fresh(tensor: Tensor) -> Tensor:
    """A leaf with the same values and strides, in memory of its own."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        copy = tensor.detach().clone()
    else:
        memory = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call, unused-ignore]
        copy = tensor.new_empty(0).set_(
            memory, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    return copy.requires_grad_(tensor.requires_grad)


def _derivatives(
    outputs: list[Tensor | None], leaves: list[Tensor], generator: torch.Generator, again: bool
) -> list[Tensor | None]:
    live = [output for output in outputs if output is not None and output.requires_grad]
    if not live or not leaves:
        return []
    weights = [
        torch.randn(y.shape, dtype=y.dtype, device="cpu", generator=generator).to(y.device)
        for y in live
    ]
    if again:  # So that the second derivative is also taken with respect to these.
        leaves.extend(weight.requires_grad_() for weight in weights)
    # As in a real step, each gradient has the batch where its output has.
    grads = [
        weight + torch.zeros_like(output) for weight, output in zip(weights, live, strict=True)
    ]
    return list(torch.autograd.grad(live, leaves, grads, create_graph=again, allow_unused=True))


def _assert_close(name: str, actual: Tensor | None, expected: Tensor | None, slack: float) -> None:
    if (
        name.startswith(_ORDERS[2])
        and (present := actual if expected is None else expected) is not None
    ):
        # Under any dispatch mode, PyTorch takes other formulas for a few gradients, such as that of
        # prod. One formula may then have no derivative where the other's is zero.
        actual, expected = (
            torch.zeros_like(present) if x is None else x for x in (actual, expected)
        )
    if actual is None or expected is None:
        if actual is not expected:
            raise AssertionError(f"{name} is None in only one of the two runs")
        return
    tolerance = 0.0
    if expected.is_floating_point() or expected.is_complex():
        tolerance = max(slack, _TOLERANCES.get(expected.dtype.to_real(), 2e-2))
    sizes = expected.detach().to_dense().abs().nan_to_num(0, 0) if tolerance else torch.zeros(0)
    scale = max(1.0, sizes.max().item()) if sizes.numel() else 1.0
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=tolerance * scale,
        equal_nan=True,
        msg=lambda details: f"{name} differs. {details}",
    )


def _assert_same_strides(name: str, actual: Tensor | None, expected: Tensor | None) -> None:
    """They decide whether `reshape` makes a view or a copy."""
    if actual is None or expected is None or expected.layout != torch.strided:
        return
    found, wanted = (_memory_order(tensor) for tensor in (actual, expected))
    if found != wanted and expected.numel() > 0:
        raise AssertionError(
            f"{name} has the strides {actual.stride()} in place of {expected.stride()}"
        )


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted((dim for dim, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)


@dataclass
class Case:
    """A call to be checked. `reference` stands in for a function that only runs in a block."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reference: Callable[..., Any] | None = None
    highest_order: int = 2

    def tensors(self) -> list[Tensor]:
        return list(_trees.tensors((self.args, self.kwargs)))

    def axes(self, merged: bool = False) -> Iterator[Axis]:
        """Each dimension as the batch, or with `merged` as the batch and a factor of two."""
        for index, tensor in enumerate(self.tensors()):
            if tensor.layout != torch.strided or tensor.numel() == 0:
                continue
            for dim, size in enumerate(tensor.shape):
                if size < 2 or tensor.stride(dim) == 0:
                    continue
                if not merged:
                    yield Axis(index, dim, size)
                elif size % 2 == 0 and size > 2:
                    yield from (Axis(index, dim, size // 2, outer) for outer in (2, 1))

    def _evaluate(
        self, function: Callable[..., Any], arguments: Any, order: int, axis: Axis | None
    ) -> Results:
        """The results, their derivatives up to `order`, and the arguments afterwards."""
        tensors = list(_trees.tensors(arguments))
        if axis is not None:
            factored = tensors[axis.tensor].unflatten(axis.dim, (axis.outer, axis.rows, -1))
            split(factored, axis.dim + 1)
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        generator = torch.Generator().manual_seed(0)
        levels: list[list[Tensor | None]] = [
            list(_trees.tensors(function(*arguments[0], **arguments[1])))
        ]
        for level in range(order):
            levels.append(_derivatives(levels[-1], leaves, generator, again=level + 1 < order))
        results: Results = {f"argument {i}": tensor for i, tensor in enumerate(tensors)}
        for kind, items in zip(_ORDERS, levels, strict=False):
            results |= {f"{kind} {i}": item for i, item in enumerate(items)}
        return keep(results)

    def run_plain(self, order: int) -> Results:
        arguments = _trees.map_tensors(_fresh, (self.args, self.kwargs))
        with _seeded():
            return self._evaluate(self.reference or self.function, arguments, order, None)

    def run_split(self, order: int, axis: Axis, micro_batch: int) -> tuple[Results, budget]:
        arguments = _trees.map_tensors(_fresh, (self.args, self.kwargs))
        with _seeded(), budget(_AMPLE_MEMORY, micro_batch=micro_batch) as block:
            return self._evaluate(self.function, arguments, order, axis), block

    def orders(self) -> list[int]:
        """The orders of derivative to check. PyTorch runs other kernels when a second follows."""
        self.run_plain(0)
        orders = []
        if any(tensor.requires_grad for tensor in self.tensors()):
            with contextlib.suppress(RuntimeError):  # There is no such derivative.
                for order in range(1, self.highest_order + 1):
                    self.run_plain(order)
                    orders.append(order)
        return orders or [0]

    def check(
        self, order: int, axis: Axis, *, strides: bool = False, halos: bool = False
    ) -> Outcome:
        """Raises `AssertionError` unless pieces along the axis give the unsplit results.

        With `strides`, the results must also order their dimensions in memory as PyTorch's do.
        With `halos`, the axis also passes through operators whose pieces overlap.
        """
        runs: list[tuple[Results, budget]] = []
        with _sliding_batch() if halos else contextlib.nullcontext():
            uses = _C.uses_during(
                lambda: runs.append(self.run_split(order, axis, axis.micro_batch))
            )
        actual, block = runs[0]
        assert block.report is not None
        # Counter-based draws are not PyTorch's numbers, but they are the same under any budget.
        is_random = block.report.counter_draws > 0
        expected = self.run_split(order, axis, axis.rows)[0] if is_random else self.run_plain(order)
        if actual.keys() != expected.keys():
            raise AssertionError(f"there are {list(actual)} in place of {list(expected)}")
        floats = [
            item for item in expected.values() if item is not None and item.is_floating_point()
        ]
        slack = max((_TOLERANCES.get(item.dtype, 2e-2) for item in floats), default=0.0)
        for name, value in expected.items():
            _assert_close(name, actual[name], value, slack)
        if strides:
            plain = self.run_plain(0) if is_random else expected
            for name, value in plain.items():
                if name.startswith(_ORDERS[0]):
                    _assert_same_strides(name, actual[name], value)
        return Outcome({op.name for op in block.report.whole_ops}, uses)


@contextlib.contextmanager
def _sliding_batch() -> Iterator[None]:
    _C.set_trial(batch_slides=True)
    try:
        yield
    finally:
        _C.set_trial()


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Both runs draw the same numbers, and the caller's generators are left as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in devices)]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(0)
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def check_rule(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[tuple[int, int]]:
    """Checks that `function(*args, **kwargs)` gives the same results however it is split.

    Each dimension of each tensor is taken as the batch in turn, in uneven pieces. Results are
    compared with plain PyTorch, and so are first and second derivatives, where they exist, for the
    tensors that require a gradient. Pass small float64 tensors whose dimensions are 3 or more.

    Returns:
        The (tensor, dimension) pairs along which no operator took the batch whole. Tensors count
        from 0, in the order in which they are given.

    Raises:
        AssertionError: If a result differs, or if there is no such pair.

    >>> import torch, wholebatch as wb
    >>> wb.check_rule(torch.cumsum, torch.randn(5, 3, dtype=torch.float64).requires_grad_(), 1)
    [(0, 0)]
    """
    case = Case(function, args, kwargs)
    orders = case.orders()
    splittable, whole_ops = [], set()
    for axis in case.axes():
        try:
            outcomes = [case.check(order, axis) for order in orders]
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(
                f"wholebatch.check_rule: with {axis} as the batch, in pieces of "
                f"{axis.micro_batch}: {error}"
            ) from error
        whole = set().union(*(outcome.whole_ops for outcome in outcomes))
        whole_ops |= whole
        if not whole and any(outcome.uses for outcome in outcomes):
            splittable.append((axis.tensor, axis.dim))
    if not splittable:
        raise AssertionError(
            "wholebatch.check_rule: no dimension of these arguments could be split throughout. "
            + (
                f"{', '.join(sorted(whole_ops))} took the batch whole. Each needs a fake kernel, "
                "and a rule whose ranks and sizes fit the call."
                if whole_ops
                else "Pass tensors with a dimension of 2 or more."
            )
        )
    return splittable
