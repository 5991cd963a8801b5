"""Carries out a plan in JAX: whole ops as they are, and each sweep as a scan."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import primitives

from .. import _planner
from .._planner import Action, Kind
from ._graph import Node, Subgraph, Value, has_effects, sum_dtype
from ._program import Nest, Op, Program, SlotId, Steps, Sweep
from ._rows import Array, Aval, Layout, Rows, filled, put_rows, store_type, take_rows, total_bytes
from ._rule import Combiner, Slice

# Note [Holding XLA to the plan]
# XLA may run things in any order that their data allows, and merges equal computations. Left to
# itself it would allocate the arrays of all sweeps at the start, and share the activations of
# their remainders. So a scalar, the clock, passes through every loop in turn, and what a loop fills
# is made from it. And a single micro-batch is a loop too, which XLA is told not to dissolve.
#
# An op that runs again takes an operand through a `select` on the clock, which has first been made
# to depend on the latest result. Unlike an optimization barrier, that lasts until XLA schedules.
_KEEP_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}

#: A part of a whole value: these rows of it, then those of what is left, and so on.
Window = Sequence[tuple[Layout, Rows]]
#: What a sweep fills: the accumulators of totals, and the stores of what it keeps or gathers.
Filling = dict[SlotId, Array]


class _Context(NamedTuple):
    """What lies around a program: the step, or a row of the sweep whose body it is."""

    #: Gives a window of a leaf.
    read: Callable[[Op, Window], Array]
    #: Takes the operand of an Output op.
    write: Callable[[Op, Array], None]
    #: By the index of a node, the slices of the sweeps around the program.
    slices: Mapping[int, Sequence[Slice]]
    #: A node that reads each value. One that is merged into a total has no other.
    readers: Mapping[Value, Node]
    #: The values that must not be made again. See Note [Ties].
    ties: Collection[Value]


def _take(array: Array, window: Window) -> Array:
    for layout, rows in window:
        array = take_rows(array, layout, rows)
    return array


def _is_plain_array(array: Array) -> bool:
    """Whether it has elements, and is neither a token nor a reference."""
    aval = jax.typeof(array)
    return isinstance(aval, jax.core.ShapedArray) and total_bytes(aval) > 0


class _Emitter:
    """Emits the steps of one program."""

    def __init__(self, program: Program, context: _Context, clock: Array) -> None:
        self.program = program
        self.context = context
        #: See Note [Holding XLA to the plan].
        self.clock = clock
        #: The whole slots, and the split ones that were kept.
        self._wholes: dict[SlotId, Array] = {}
        self._accumulators: Filling = {}
        #: The latest array that is no repeat, and the slots that were made again since.
        self._latest: Array | None = None
        self._remade: set[SlotId] = set()

    def run(self) -> None:
        for action, index in self.program.steps:
            if action == Action.SWEEP:
                self._run_sweep(self.program.sweeps[index])
            else:
                self._run_whole(self.program.ops[index])

    def slices(self, node: Node) -> Sequence[Slice]:
        return self.context.slices.get(node.index, ())

    def read(self, slot: SlotId, window: Window = ()) -> Array:
        """A window of a whole slot, or of a split one that was kept."""
        op, graph = self.program.producer(slot), self.program.graph
        if op.kind == Kind.LEAF:
            return self.context.read(op, window)
        if op.kind != Kind.VIEW:
            return _take(self._wholes[slot], window)
        # Cut the operand of a view, so that the whole result of a broadcast is never made.
        node = self.program.node(op)
        slices, behind, rest = list(self.slices(node)), [], list(window)
        while rest and (cut := graph.cut_for_result(node, rest[0][0], slices)):
            _, rows = rest.pop(0)
            (layout,), _ = graph.layouts(node, cut, slices)
            behind += [(layout, rows)] if layout else []
            slices.append(Slice(cut, rows))
        return _take(graph.run(node, slices, [self.read(op.operands[0], behind)])[0], rest)

    def add_term(self, accumulators: Filling, slot: SlotId, term: Array) -> None:
        program, total = self.program, self.program.slots[slot].total
        assert total is not None
        value = program.slots[slot].value
        while value != program.slots[total].value:  # Through the additions and views between them.
            node = self.context.readers[value]
            if node.rule.is_view:
                (term,) = program.graph.run(node, self.slices(node), [term])
            value = node.results[0]
        term = lax.convert_element_type(term, sum_dtype(program.aval(total)))
        accumulators[total] = jnp.add(accumulators[total], term) if total in accumulators else term

    def _run_whole(self, op: Op) -> None:
        slot = op.first_result
        if op.kind == Kind.TERM:
            self.add_term(self._accumulators, slot, self.read(op.operands[0]))
        elif op.kind == Kind.TOTAL:
            self._wholes[slot] = self._accumulators.pop(slot).astype(self.program.aval(slot).dtype)
        elif op.kind == Kind.OUTPUT:
            self.context.write(op, self.read(op.operands[0]))
        else:
            self._compute(op)

    def _compute(self, op: Op) -> None:
        node, slots = self.program.node(op), self.program.results(op)
        is_repeat = op.first_result in self._wholes
        if is_repeat and (
            has_effects(node.eqn) or any(v in self.context.ties for v in node.results)
        ):
            return
        operands = [self.read(slot) for slot in op.operands[: len(node.operands)]]
        if is_repeat:
            self._delay(op, operands)
        results = self.program.graph.run(node, self.slices(node), operands)
        self._wholes.update(zip(slots, results, strict=True))
        if is_repeat:
            self._remade.update(slots)
        elif not slots:
            self._wholes[op.first_result] = None
        elif _can_tick(results[0]):
            self._latest = results[0]

    def _delay(self, op: Op, operands: list[Array]) -> None:
        """Keeps a repeat from running early, or never. See Note [Holding XLA to the plan]."""
        if self._latest is not None:
            element = lax.slice(self._latest, [0] * self._latest.ndim, [1] * self._latest.ndim)
            self.clock = lax.max(self.clock, (element.reshape(()) == 0).astype(np.int32))
            self._latest = None
            self._remade.clear()
        if any(self._buffer(slot) in self._remade for slot in op.operands):
            return
        sizes = {
            i: total_bytes(jax.typeof(a)) for i, a in enumerate(operands) if _is_plain_array(a)
        }
        if sizes:
            index = min(sizes, key=sizes.__getitem__)
            never, aval = self.clock < 0, jax.typeof(operands[index])
            operands[index] = jnp.where(never, filled(aval, never), operands[index])

    def _buffer(self, slot: SlotId) -> SlotId:
        while (op := self.program.producer(slot)).kind == Kind.VIEW:
            slot = op.operands[0]
        return slot

    def layout_of_store(self, action: Action, slot: SlotId) -> Layout | None:
        """That in which a sweep's output is filled. None for a partial result."""
        op = self.program.producer(slot)
        is_gather = action == Action.REDUCE and op.kind == Kind.GATHER
        return self.program.slots[op.operands[0] if is_gather else slot].split

    def _run_sweep(self, sweep: Sweep) -> None:
        program, zero = self.program, self.clock < 0  # See Note [Holding XLA to the plan].
        filling: Filling = {}
        stores = set()
        for action, slot in program.outputs(sweep.steps):
            total = program.slots[slot].total
            if layout := self.layout_of_store(action, slot):
                filling[slot] = filled(store_type(program.aval(slot), layout), zero)
                stores.add(slot)
            elif total is not None and total in self._accumulators:
                filling[total] = self._accumulators[total]
            elif total is not None and total not in filling:
                aval = program.aval(total)
                is_sum = program.combiner(slot) is Combiner.SUM
                filling[total] = filled(
                    aval.update(dtype=sum_dtype(aval)) if is_sum else aval, zero
                )
        count, remainder = divmod(sweep.rows, sweep.micro_batch)
        filling = self._loop(sweep, filling, 0, sweep.micro_batch, count)
        filling = self._loop(sweep, filling, sweep.rows - remainder, remainder, min(remainder, 1))
        for slot, array in filling.items():
            if slot in stores:
                self._wholes[slot] = lax.reshape(array, program.slots[slot].shape)
            else:
                self._accumulators[slot] = array
        self._remade.clear()

    def _loop(self, sweep: Sweep, filling: Filling, first: int, size: int, count: int) -> Filling:
        Carry = tuple[Array, Array, Filling]

        def body(carry: Carry, _: None) -> tuple[Carry, None]:
            start, clock, before = carry
            turn, clock = _Turn(self, Rows(start, size), dict(before)), lax.max(clock, start)
            if sweep.nest is None:
                turn.run(sweep.steps)
            else:
                clock = turn.run_nest(sweep.steps, sweep.nest, clock)
            return (start + size, clock, turn.filling), None

        if count == 0:
            return filling
        with set_xla_metadata(**_KEEP_LOOP) if count == 1 else contextlib.nullcontext():
            carry = (np.int32(first), self.clock, filling)
            (_, self.clock, filling), _ = lax.scan(body, carry, length=count)
        return filling


def _can_tick(array: Array) -> bool:
    """Whether the clock can depend on it, and stay the same on all devices."""
    aval = jax.typeof(array)
    return (
        _is_plain_array(array)
        and jnp.issubdtype(aval.dtype, jnp.inexact)
        and not (aval.mat.varying or any(aval.sharding.spec))
    )


class _Turn:
    """Emits what a sweep does for one micro-batch."""

    def __init__(self, emitter: _Emitter, rows: Rows, filling: Filling) -> None:
        self.filling = filling
        self._emitter = emitter
        self._program = emitter.program
        self._rows = rows
        self._pieces: dict[tuple[SlotId, Layout | None], Array] = {}

    def run(self, steps: Steps) -> None:
        program = self._program
        for action, index in steps:
            if action == Action.LOAD:
                self._piece(index)
            elif action == Action.KEEP:
                self._put(action, index, self._piece(index))
            elif (op := program.ops[index]).kind == Kind.GATHER:
                self._put(action, op.first_result, self._piece(op.operands[0]))
            else:
                for slot, result in zip(program.results(op), self._compute(op), strict=True):
                    if layout := program.slots[slot].split:
                        self._pieces.setdefault((slot, layout), result)
                    elif action == Action.REDUCE and program.slots[slot].total is not None:
                        self._put(action, slot, result)

    def run_nest(self, steps: Steps, nest: Nest, clock: Array) -> Array:
        """Returns the clock. See Note [Nesting]."""
        program = self._program

        def read(leaf: Op, window: Window) -> Array:
            slot, layout = nest.inputs[leaf.source]
            return self._emitter.read(slot, [(layout, self._rows), *window] if layout else window)

        def write(output: Op, array: Array) -> None:
            self._put(*nest.outputs[output.source], array)

        calls = program.calls(steps)
        readers = {
            program.slots[slot].value: program.node(op)
            for op in calls
            for slot in op.operands
            if program.slots[slot].split
        }
        slices = {program.node(op).index: self._slices(op) for op in calls}
        context = _Context(read, write, slices, readers, self._emitter.context.ties)
        emitter = _Emitter(nest.program, context, clock)
        emitter.run()
        return emitter.clock

    def _slices(self, op: Op) -> list[Slice]:
        assert op.cut is not None
        return [*self._emitter.slices(self._program.node(op)), Slice(op.cut, self._rows)]

    def _piece(self, slot: SlotId) -> Array:
        return self._fetch(slot, self._program.slots[slot].split)

    def _fetch(self, slot: SlotId, layout: Layout | None) -> Array:
        """The micro-batch of a slot in a layout, or with None the whole of it."""
        if (slot, layout) not in self._pieces:
            op = self._program.producer(slot)
            if op.kind == Kind.VIEW and op.cut:
                (piece,) = self._compute(op)
            else:
                piece = self._emitter.read(slot, [(layout, self._rows)] if layout else ())
            self._pieces[slot, layout] = piece
        return self._pieces[slot, layout]

    def _compute(self, op: Op) -> list[Array]:
        graph, node = self._program.graph, self._program.node(op)
        layouts, _ = graph.layouts(node, op.cut, self._emitter.slices(node))
        operands = [self._fetch(*pair) for pair in zip(op.operands, layouts, strict=True)]
        return graph.run(node, self._slices(op), operands)

    def _put(self, action: Action, slot: SlotId, piece: Array) -> None:
        """Keeps, gathers or combines the micro-batch of one of the sweep's outputs."""
        program, filling = self._program, self.filling
        if layout := self._emitter.layout_of_store(action, slot):
            filling[slot] = put_rows(filling[slot], program.aval(slot), layout, self._rows, piece)
        elif (combiner := program.combiner(slot)) is Combiner.SUM:
            self._emitter.add_term(filling, slot, piece)
        else:
            total = program.slots[slot].total
            assert total is not None
            combined = combiner.combine(filling[total], piece)
            filling[total] = lax.select(self._rows.start == 0, piece, combined)


def is_plain(plan: _planner.Plan) -> bool:
    """Whether every op runs whole and once."""
    steps = plan.steps()
    return len(set(steps)) == len(steps) and all(action == Action.RUN for action, _ in steps)


def emit(subgraph: Subgraph, plan: _planner.Plan, inputs: Mapping[Value, Array]) -> list[Array]:
    """The subgraph's roots, computed from its inputs by the plan."""
    graph = subgraph.graph
    program, leaves = Program(graph, plan), {**graph.constants, **inputs}

    def read(leaf: Op, window: Window) -> Array:
        return _take(leaves[program.slots[leaf.first_result].value], window)

    readers = {value: node for node in subgraph.nodes for value in node.operands}
    context = _Context(read, lambda *_: None, {}, readers, set(subgraph.step.ties()))
    emitter = _Emitter(program, context, np.int32(0))
    emitter.run()
    # The program's last root may be the value that orders effects.
    roots = zip(program.roots, subgraph.roots, strict=False)
    return [_with_weakness(emitter.read(slot), graph.avals[value]) for slot, value in roots]


def _with_weakness(array: Array, aval: Aval) -> Array:
    """A loop's carry can lose a weak type, which would change how the caller's code promotes."""
    if getattr(aval, "weak_type", False) == getattr(jax.typeof(array), "weak_type", False):
        return array
    return primitives.convert_element_type_p.bind(
        array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )
