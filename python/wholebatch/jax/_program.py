"""A plan's ops, slots and sweeps, with their fields named. See src/plan/program.h and plan.h."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import _planner
from .._planner import Action, Kind
from ._graph import Graph, Node, Value
from ._rows import Aval, Layout, to_layout
from ._rule import Combiner, Cut

SlotId = int
Steps = Sequence[tuple[Action, int]]


class Op(NamedTuple):
    kind: Kind
    cut: Cut | None
    operands: Sequence[SlotId]
    first_result: SlotId
    #: In a nested sweep's body, which input a Leaf is, or which output an Output.
    source: int


class Slot(NamedTuple):
    op: int
    #: A leaf of a nested sweep's body has none that is valid.
    value: Value
    shape: tuple[int, ...]
    split: Layout | None
    total: SlotId | None


class Nest(NamedTuple):
    """What a nested sweep does for one row. See Note [Nesting]."""

    inputs: Sequence[tuple[SlotId, Layout | None]]
    outputs: Steps
    program: "Program"


class Sweep(NamedTuple):
    rows: int
    micro_batch: int
    steps: Steps
    nest: Nest | None


class Program:
    def __init__(self, graph: Graph, plan: _planner.Plan) -> None:
        self.graph = graph
        self.steps = plan.steps()
        self.roots = plan.roots()
        self.ops = [
            Op(kind, None if cut is None else Cut(*cut), operands, first_result, source)
            for kind, cut, operands, first_result, source in plan.ops()
        ]
        self.slots = [
            Slot(op, value, tuple(shape), to_layout(split), total)
            for op, value, shape, split, total in plan.slots()
        ]
        self.sweeps = []
        for rows, micro_batch, steps, body in plan.sweeps():
            nest = None
            if body is not None:
                inputs = [(slot, to_layout(layout)) for slot, layout in body[0]]
                nest = Nest(inputs, body[1], Program(graph, body[2]))
            self.sweeps.append(Sweep(rows, micro_batch, steps, nest))

    def producer(self, slot: SlotId) -> Op:
        return self.ops[self.slots[slot].op]

    def node(self, op: Op) -> Node:
        return self.graph.producers[self.slots[op.first_result].value]

    def results(self, op: Op) -> range:
        """Those that are arrays, and so not the one that orders effects."""
        count = len(self.node(op).results) if op.kind == Kind.COMPUTE else 1
        return range(op.first_result, op.first_result + count)

    def aval(self, slot: SlotId) -> Aval:
        return self.graph.avals[self.slots[slot].value].update(shape=self.slots[slot].shape)

    def combiner(self, slot: SlotId) -> Combiner:
        op = self.producer(slot)
        return self.node(op).rule.combiners[slot - op.first_result]

    def outputs(self, steps: Steps) -> Steps:
        """What a sweep leaves behind: the slots that it keeps, gathers or combines."""
        found: list[tuple[Action, int]] = []
        for action, index in steps:
            if action == Action.KEEP:
                found.append((action, index))
            elif action == Action.REDUCE:
                op = self.ops[index]
                found += [
                    (action, slot)
                    for slot in self.results(op)
                    if op.kind == Kind.GATHER or self.slots[slot].total is not None
                ]
        return found

    def calls(self, steps: Steps) -> list[Op]:
        """The ops that a sweep computes, and the split views that it reads."""
        found = {index for action, index in steps if action in (Action.RUN, Action.REDUCE)}
        stack = list(found)
        while stack:
            for operand in self.ops[stack.pop()].operands:
                index = self.slots[operand].op
                is_split_view = self.slots[operand].split and self.ops[index].kind == Kind.VIEW
                if is_split_view and index not in found:
                    found.add(index)
                    stack.append(index)
        return [self.ops[index] for index in found if self.ops[index].kind != Kind.GATHER]
