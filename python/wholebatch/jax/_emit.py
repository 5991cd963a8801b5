"""Carries out a plan in JAX: whole ops as they are, and each sweep as a scan."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import primitives

from .. import _planner
from .._planner import Action, Kind
from ._graph import Subgraph, Value, sum_dtype
from ._rows import Array, Aval, Layout, Rows, filled, put_rows, store_type, take_rows
from ._rule import Combiner, bind
from ._scope import Scope
from ._ties import Ties

Steps = Sequence[tuple[Action, int]]

# Note [Holding XLA to the plan]
# XLA may run things in any order that their data allows, and merges equal computations. Left to
# itself it would allocate the arrays of all sweeps at the start, and share the activations of
# their remainders. So a scalar, the clock, passes through every loop in turn, and what a loop fills
# is made from it. And a single micro-batch is a loop too, which XLA is told not to dissolve.
_KEEP_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}


class _Filling(NamedTuple):
    """What a sweep leaves behind, by value."""

    totals: dict[Value, Array]
    gathered: dict[Value, Array]
    kept: dict[Value, Array]


class _Emitter:
    def __init__(
        self, subgraph: Subgraph, ties: Ties, plan: _planner.Plan, inputs: Mapping[Value, Array]
    ) -> None:
        self._subgraph = subgraph
        self._ties = ties
        self._graph = subgraph.graph
        self._plan = plan
        self._ops = plan.ops()
        slots = plan.slots()
        self._values = [value for _, value, _, _ in slots]
        self._totals = [None if total is None else self._values[total] for *_, total in slots]
        self._readers = {value: node for node in subgraph.nodes for value in node.operands}
        self._wholes = {**self._graph.constants, **inputs}
        self._accumulators: dict[Value, Array] = {}
        self._kept: dict[Value, Array] = {}
        self._clock: Array = np.int32(0)

    def run(self) -> list[Array]:
        scope = Scope(self._subgraph, self._wholes)
        sweeps = self._plan.sweeps()
        for action, index in self._plan.steps():
            if action == Action.SWEEP:
                self._run_sweep(*sweeps[index])
            else:
                self._run_whole(scope, index)
        return [scope.fetch(root, None) for root in self._subgraph.roots]

    def _run_whole(self, scope: Scope, op: int) -> None:
        kind, _, operands, slot = self._ops[op]
        value = self._values[slot]
        if kind == Kind.TERM:
            term = scope.fetch(self._values[operands[0]], None)
            self._add_term(self._accumulators, slot, term)
        elif kind == Kind.TOTAL:
            self._wholes[value] = self._accumulators.pop(value).astype(
                self._graph.avals[value].dtype
            )
        else:
            node = self._graph.producers[value]
            self._wholes.update(zip(node.results, scope.run(node, None), strict=True))

    def _add_term(self, accumulators: dict[Value, Array], slot: int, term: Array) -> None:
        value, total = self._values[slot], self._totals[slot]
        assert total is not None
        while value != total:  # Through the additions and transposes between the two.
            node = self._readers[value]
            term = bind(node.eqn, [term])[0] if node.rule.is_view else term
            value = node.results[0]
        term = lax.convert_element_type(term, sum_dtype(self._graph.avals[total]))
        accumulators[total] = jnp.add(accumulators[total], term) if total in accumulators else term

    def _combiner(self, slot: int) -> Combiner:
        node = self._graph.producers[self._values[slot]]
        return node.rule.combiners[self._values[slot] - node.results[0]]

    def _slots(self, op: int) -> range:
        first = self._ops[op][3]
        return range(first, first + len(self._graph.producers[self._values[first]].results))

    def _partial_slots(self, op: int) -> list[int]:
        return [slot for slot in self._slots(op) if self._totals[slot] is not None]

    def _with_ties(self, steps: Steps) -> Steps:
        """Keeps a pinned value when it is first computed, and then loads it. See Note [Ties]."""
        found = [step for step in steps if step[0] == Action.LOAD]
        for action, index in steps:
            found.append((action, index))
            if action in (Action.RUN, Action.REDUCE) and self._ops[index][0] == Kind.COMPUTE:
                found += [
                    (Action.LOAD if self._values[slot] in self._kept else Action.KEEP, slot)
                    for slot in self._slots(index)
                    if self._values[slot] in self._ties.pinned
                ]
        return list(dict.fromkeys(found))

    def _open(self, steps: Steps) -> _Filling:
        zero = self._clock < 0  # See Note [Holding XLA to the plan].
        avals, filling = self._graph.avals, _Filling({}, {}, {})

        def store(value: Value) -> Array:
            return filled(store_type(avals[value], self._subgraph.splits[value]), zero)

        for action, index in steps:
            if action == Action.KEEP:
                filling.kept[self._values[index]] = store(self._values[index])
            elif action == Action.REDUCE and self._ops[index][0] == Kind.GATHER:
                value = self._values[self._ops[index][3]]
                filling.gathered[value] = store(value)
            elif action == Action.REDUCE:
                for slot in self._partial_slots(index):
                    total = self._totals[slot]
                    assert total is not None
                    if total in self._accumulators:
                        filling.totals[total] = self._accumulators[total]
                    elif total not in filling.totals:
                        aval = avals[total]
                        is_sum = self._combiner(slot) is Combiner.SUM
                        aval = aval.update(dtype=sum_dtype(aval)) if is_sum else aval
                        filling.totals[total] = filled(aval, zero)
        return filling

    def _run_sweep(self, rows: int, micro_batch: int, steps: Steps) -> None:
        steps = self._with_ties(steps)
        filling = self._open(steps)
        count, remainder = divmod(rows, micro_batch)
        filling = self._loop(steps, filling, 0, micro_batch, count)
        filling = self._loop(steps, filling, rows - remainder, remainder, min(remainder, 1))
        self._accumulators.update(filling.totals)
        for stores, wholes in ((filling.gathered, self._wholes), (filling.kept, self._kept)):
            for value, store in stores.items():
                wholes[value] = lax.reshape(store, self._graph.avals[value].shape)

    def _loop(self, steps: Steps, filling: _Filling, first: int, size: int, count: int) -> _Filling:
        Carry = tuple[Array, Array, _Filling]

        def body(carry: Carry, _: None) -> tuple[Carry, None]:
            start, clock, before = carry
            after = _Filling(*map(dict, before))
            scope = Scope(self._subgraph, self._wholes, Rows(start, size))
            for action, index in steps:
                self._run_piece(scope, after, action, index)
            return (start + size, lax.max(clock, start), after), None

        if count == 0:
            return filling
        with set_xla_metadata(**_KEEP_LOOP) if count == 1 else contextlib.nullcontext():
            carry = (np.int32(first), self._clock, filling)
            (_, self._clock, filling), _ = lax.scan(body, carry, length=count)
        return filling

    def _run_piece(self, scope: Scope, filling: _Filling, action: Action, index: int) -> None:
        is_op = action in (Action.RUN, Action.REDUCE)
        value = self._values[self._ops[index][3] if is_op else index]
        if is_op and self._ops[index][0] == Kind.COMPUTE:
            self._compute(scope, filling, index, reduces=action == Action.REDUCE)
            return
        layout: Layout = self._subgraph.splits[value]
        if action == Action.LOAD:
            scope.define(value, layout, take_rows(self._kept[value], layout, scope.rows))
        else:
            stores = filling.kept if action == Action.KEEP else filling.gathered
            aval, piece = self._graph.avals[value], scope.fetch(value, layout)
            stores[value] = put_rows(stores[value], aval, layout, scope.rows, piece)

    def _compute(self, scope: Scope, filling: _Filling, op: int, reduces: bool) -> None:
        first = self._ops[op][3]
        node = self._graph.producers[self._values[first]]
        picked = self._ties.picked.get(node.index)
        results = (scope.without(picked) if picked else scope).run(
            node, self._subgraph.cuts[node.index]
        )
        for value, result in zip(node.results, results, strict=True):
            if layout := self._subgraph.splits.get(value):
                scope.define(value, layout, result)
        for slot in self._partial_slots(op) if reduces else ():
            combiner, value, term = self._combiner(slot), self._values[slot], results[slot - first]
            if combiner is Combiner.SUM:
                self._add_term(filling.totals, slot, term)
            else:
                combined = combiner.combine(filling.totals[value], term)
                filling.totals[value] = lax.select(scope.rows.start == 0, term, combined)


def emit(
    subgraph: Subgraph, ties: Ties, plan: _planner.Plan, inputs: Mapping[Value, Array]
) -> list[Array]:
    """The subgraph's roots, computed from its inputs by the plan."""
    arrays = _Emitter(subgraph, ties, plan, inputs).run()
    avals = (subgraph.graph.avals[root] for root in subgraph.roots)
    return [_with_weakness(array, aval) for array, aval in zip(arrays, avals, strict=True)]


def _with_weakness(array: Array, aval: Aval) -> Array:
    """A loop's carry can lose a weak type, which would change how the caller's code promotes."""
    if getattr(aval, "weak_type", False) == getattr(jax.typeof(array), "weak_type", False):
        return array
    return primitives.convert_element_type_p.bind(
        array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )
