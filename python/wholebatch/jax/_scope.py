"""Evaluating the nodes of a graph, whole or for one micro-batch."""

from collections.abc import Collection, Mapping

from ._graph import Node, Subgraph, Value
from ._rows import Array, Layout, Rows, only_once, take_rows
from ._rule import Cut, Piece, bind


class Scope:
    """The arrays of one trace: the step's top level, or the body of a loop.

    Args:
        wholes: The whole values that exist outside it.
        rows: Its micro-batch, if it has one.
        within: The cut of the loop whose body this is. The subgraph's batch is that cut's factor.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        wholes: Mapping[Value, Array],
        rows: Rows | None = None,
        within: Cut | None = None,
    ) -> None:
        self._subgraph = subgraph
        self._wholes = wholes
        self._rows = rows
        self._within = within
        self._arrays: dict[tuple[Value, Layout | None], Array] = {}

    @property
    def rows(self) -> Rows:
        assert self._rows is not None
        return self._rows

    def define(self, value: Value, layout: Layout | None, array: Array) -> None:
        self._arrays[value, layout] = array

    def without(self, values: Collection[Value]) -> "Scope":
        """A copy that computes these values again, and so every view."""
        scope = Scope(self._subgraph, self._wholes, self._rows, self._within)
        for (value, layout), array in self._arrays.items():
            node = self._subgraph.graph.producers.get(value)
            if value not in values and not (node and node.rule.is_view):
                scope.define(value, layout, array)
        return scope

    def fetch(self, value: Value, layout: Layout | None) -> Array:
        """The value's micro-batch in a layout, or with None the whole of it."""
        if layout is None and value in self._wholes:
            return self._wholes[value]
        if (value, layout) not in self._arrays:
            self._arrays[value, layout] = self._derive(value, layout)
        return self._arrays[value, layout]

    def _derive(self, value: Value, layout: Layout | None) -> Array:
        graph = self._subgraph.graph
        node = graph.producers.get(value)
        exists = value in self._wholes or (value, None) in self._arrays
        is_piece = layout is not None and layout == self._subgraph.splits.get(value)
        if node is not None and is_piece:
            return self.run(node, self._subgraph.cuts[node.index])[value - node.results[0]]
        if node is not None and node.rule.is_view and not exists:
            # Cut the operand of a broadcast, so that its whole result is never made.
            cut = None if layout is None else graph.cut_for_result(node, layout)
            if cut is not None or layout is None:
                return self.run(node, cut)[0]
        assert layout is not None, "wholebatch: a value is needed before it is computed"
        if self._within is not None:
            layout = Layout(layout.dim, self._within.rows, layout.inner * self._within.inner)
        return take_rows(self.fetch(value, None), layout, self.rows)

    def run(self, node: Node, cut: Cut | None, once: Collection[int] | None = None) -> list[Array]:
        """`once` are the operands that only the first micro-batch adds, if not the rule's."""
        layouts = node.operand_layouts(cut)
        operands = [self.fetch(*pair) for pair in zip(node.operands, layouts, strict=True)]
        if once is None:
            once = () if cut is None else node.rule.factors[cut.factor].once
        for index in once:
            operands[index] = only_once(operands[index], self.rows)
        if cut is None:
            return bind(node.eqn, operands)
        if self._within is not None:
            cut = Cut(cut.factor, self._within.rows, cut.inner * self._within.inner)
        piece = Piece(node.eqn, node.rule.factors[cut.factor], cut, self.rows)
        return list(piece.factor.run(piece, operands) if piece.factor.run else piece.bind(operands))
