"""Finds a plan for a jaxpr that XLA compiles to no more than the budget."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from .. import _planner
from .._report import Report, report_of
from . import _device, _rules, _sites  # noqa: F401 (The rules register themselves.)
from ._emit import emit, is_plain
from ._graph import Graph, Node, Subgraph
from ._rows import Array, Flat, Layout, total_bytes

# Note [XLA has the last word]
# The planner counts one buffer for each equation, while XLA fuses some away and adds copies of its
# own. So a plan is compiled, and if XLA's figure is over the budget the planner is given less, down
# to the plan that needs the least. If XLA then still has memory that the planner does not see, the
# micro-batch is limited too, down to one row. A BudgetError asks for the lesser of the two figures.
_MOST_TRIES = 6
_MOST_CAPS = 3
_SAFETY = 0.93
#: A traced step is spared the extra compilation if its plan and its largest array are under this
#: share of its budget. XLA expands some primitives a long way: `gamma` to 37 times its result.
_SURELY_FITS = 1 / 64


@dataclass(frozen=True)
class Options:
    memory: int | str | None
    micro_batch: int | None
    strict: bool
    rehearsal: bool = False


@dataclass(frozen=True)
class Fitted:
    #: Jitted. It takes the jaxpr's inputs and gives a list of its outputs.
    function: Any
    report: Report


class _Attempt(NamedTuple):
    plan: _planner.Plan
    limits: _planner.Limits
    function: Any
    peak_bytes: int


def _hides_memory(node: Node) -> bool:
    """Whether it is a loop or a call that the planner has not looked into."""
    has_body = node.eqn.primitive.multiple_results and any(jaxprs_in_params(node.eqn.params))
    return bool(has_body) and not node.rule.workspace


class _Search:
    def __init__(
        self,
        closed: ClosedJaxpr,
        axes: Sequence[int | None],
        device: Any,
        options: Options,
    ) -> None:
        jaxpr, _ = dce_jaxpr(closed.jaxpr, True, instantiate=True)
        self._closed = ClosedJaxpr(jaxpr, closed.consts)
        self._options = options
        self._device = device
        graph = Graph(self._device.platform)
        self._inputs = []
        self._rows = 0
        for aval, axis in zip(closed.in_avals, axes, strict=True):
            rows = 0 if axis is None else aval.shape[axis]
            self._rows = max(self._rows, rows)
            batch = Layout(axis, rows) if axis is not None and rows > 1 else None
            self._inputs.append(graph.add_input(aval, batch))
        self._subgraph = Subgraph(graph, graph.add_jaxpr(self._closed, self._inputs))
        self._step = self._subgraph.step

    def _function(self, plan: _planner.Plan) -> Flat:
        def planned(*arrays: Array) -> list[Array]:
            if is_plain(plan):
                return list(jaxpr_as_fun(self._closed)(*arrays))
            return emit(self._subgraph, plan, dict(zip(self._inputs, arrays, strict=True)))

        return planned

    def _measure(
        self, function: Any, arrays: Sequence[Array], plan: _planner.Plan, budget: int
    ) -> int:
        is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
        largest = max(map(total_bytes, self._subgraph.graph.avals))
        is_roomy = plan.peak_bytes + self._late_bytes() + largest <= _SURELY_FITS * budget
        if is_traced and is_roomy and not any(map(_hides_memory, self._subgraph.nodes)):
            return plan.peak_bytes
        measured = _device.measure(function, self._closed.jaxpr, arrays, self._device)
        return plan.peak_bytes if measured is None else measured

    def _late_bytes(self) -> int:
        """The results that are made after the sweeps, which XLA holds throughout."""
        graph = self._subgraph.graph
        late = 0
        for root in self._subgraph.roots:
            node = graph.producers.get(root)
            while node is not None and node.rule.merges:
                node = graph.producers.get(node.operands[0])
            if node is None or not graph.core.takes_batch(node.index):
                late += total_bytes(graph.avals[root])
        return late

    def _shrink(
        self, arrays: Sequence[Array], finish: Callable[[Flat], Flat], budget: int, most: int | None
    ) -> _Attempt:
        """The first plan that fits, or else the least. See Note [XLA has the last word]."""
        late = self._late_bytes()
        least = functools.cache(lambda: self._step.plan(_planner.Limits(0, most)).least_bytes)
        limit, before = max(budget - late, 0), math.inf
        for tries_left in reversed(range(_MOST_TRIES)):
            plan = self._step.plan(_planner.Limits(limit, most))
            if not plan.fits:
                limit = plan.least_bytes
                plan = self._step.plan(_planner.Limits(limit, most))
            function = jax.jit(finish(self._function(plan)))
            peak = self._measure(function, arrays, plan, budget)
            if peak <= budget or limit <= least():
                break
            # Memory above the smallest plan's grows with the micro-batch, for the planner and XLA.
            floor = least() + late
            share = (budget - floor) / (peak - floor) if budget > floor and tries_left > 1 else 0
            if peak > _SAFETY * before:
                share /= 2  # The last step down was too short to help.
            before = peak
            limit = least() + int(max(plan.peak_bytes - least(), 0) * share * _SAFETY)
        return _Attempt(plan, _planner.Limits(max(limit, 1), most), function, peak)

    def run(self, arrays: Sequence[Array], finish: Callable[[Flat], Flat]) -> Fitted:
        free = _device.free_bytes(self._device)
        budget = _planner.budget_bytes(self._options.memory, free)
        report = self._step.start_report(self._options.strict)
        report.device = "cpu" if self._device.platform == "cpu" else str(self._device)
        report.is_estimate = self._options.rehearsal
        report.budget_bytes = budget

        first = best = self._shrink(arrays, finish, budget, self._options.micro_batch)
        is_blind = first.peak_bytes > first.plan.peak_bytes + self._late_bytes()
        for caps_left in reversed(range(_MOST_CAPS if is_blind else 0)):
            most = best.plan.micro_batch or self._rows
            if best.peak_bytes <= budget or most <= 1:
                break
            most = int(most * _SAFETY * budget / best.peak_bytes) if caps_left else 1
            best = self._shrink(arrays, finish, budget, max(most, 1))
        plan, limits, function, report.peak_bytes = min(first, best, key=lambda a: a.peak_bytes)
        if report.peak_bytes > budget:
            self._step.refuse(report, plan, report.peak_bytes)

        self._step.finish_report(report, plan)
        report.add_sweep_if_none(
            self._rows, min(self._rows, self._options.micro_batch or self._rows)
        )
        doubt = None if report.is_estimate else _planner.doubt_about(budget, free, report.device)
        for warning in (doubt, self._step.cost_warning(plan, limits, budget)):
            if warning is not None:
                _sites.warn(warning)
        return Fitted(function, report_of(report.to_json(), report.to_table()))


def fit(
    closed: ClosedJaxpr,
    axes: Sequence[int | None],
    arrays: Sequence[Array],
    options: Options,
    finish: Callable[[Flat], Flat],
) -> Fitted:
    """`axes` and `arrays` are the batch axis and an example of each input.

    `finish` transforms the planned function before it is jitted.
    """
    return _Search(closed, axes, _device.device_of(arrays), options).run(arrays, finish)
