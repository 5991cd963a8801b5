"""The body of a loop or a branch, followed along the batch.

A sweep cannot begin inside a loop, so a body must work on one micro-batch from end to end. Its sums
over the batch stay partial, and may pass only through what is linear in them. That is enough for
the gradients that a backward scan accumulates.
"""

import enum
from collections import defaultdict
from collections.abc import Collection, Sequence

from jax import lax
from jax.extend.core import ClosedJaxpr

from .. import _planner
from ._graph import Graph, Node, Origin, Subgraph, Value
from ._rows import Array, Layout, take_rows, total_bytes
from ._rule import Combiner, Cut, Piece, Slice


class Partial(enum.Enum):
    SUM = enum.auto()


#: What a micro-batch has of a value: some rows, its share of a sum, or with None all of it.
Share = Layout | Partial | None


class Unsplittable(Exception):
    """The body needs all the rows of a value at once."""


def _layout(share: Share) -> Layout | None:
    return share if isinstance(share, Layout) else None


def join(*shares: Share) -> Share:
    """The share to which all of these convert. A whole value converts to any share."""
    distinct = set(shares) - {None}
    if len(distinct) > 1:
        raise Unsplittable
    return distinct.pop() if distinct else None


class _Scope:
    """The arrays of one trace of a body. The body's batch is the factor of the loop's piece."""

    def __init__(self, graph: Graph, cuts: dict[int, Cut | None], piece: Piece) -> None:
        self._graph = graph
        self._cuts = cuts
        self._piece = piece
        self.arrays: dict[tuple[Value, Layout | None], Array] = {
            (value, None): constant for value, constant in graph.constants.items()
        }

    def fetch(self, value: Value, layout: Layout | None) -> Array:
        """The value's micro-batch in a layout, or with None the whole of it."""
        if (value, layout) not in self.arrays:
            self.arrays[value, layout] = self._derive(value, layout)
        return self.arrays[value, layout]

    def _derive(self, value: Value, layout: Layout | None) -> Array:
        node = self._graph.producers.get(value)
        if node is not None and node.rule.is_view and (value, None) not in self.arrays:
            cut = self._cuts[node.index]
            if self._graph.layouts(node, cut)[1] != [layout]:
                # Cut the operand of a broadcast, so that its whole result is never made.
                cut = None if layout is None else self._graph.cut_for_result(node, layout)
            if cut is not None or layout is None:
                return self.run(node, cut)[0]
        assert layout is not None, "wholebatch: a value is needed before it is computed"
        array = self.fetch(value, None)
        for _, cut, rows, _ in self._piece.levels:
            array = take_rows(array, Layout(layout.dim, cut.rows, layout.inner * cut.inner), rows)
        return array

    def run(self, node: Node, cut: Cut | None, once: Collection[int] = ()) -> list[Array]:
        """`once` are the operands that only the first micro-batch adds."""
        layouts, _ = self._graph.layouts(node, cut)
        operands = [self.fetch(*pair) for pair in zip(node.operands, layouts, strict=True)]
        for index in once:
            operands[index] = self._piece.only_once(operands[index])
        slices = [
            Slice(Cut(cut.factor, level.cut.rows, cut.inner * level.cut.inner), level.rows)
            for level in self._piece.levels
            if cut is not None
        ]
        return self._graph.piece(node, slices).run(operands)


class Body:
    """Raises Unsplittable unless the jaxpr can work on these shares of its inputs.

    `origins` says what the first inputs equal at every step, where that is known.

    Attributes:
        outputs: The share that it gives of each output.
        uses: For each input, the layouts in which it is read. None is the whole of it.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        shares: Sequence[Share],
        rows: int,
        platform: str,
        origins: Sequence[Origin | None] = (),
    ):
        graph = Graph(platform)
        self._inputs = []
        for aval, share in zip(jaxpr.in_avals, shares, strict=True):
            value = graph.add_input(aval, _layout(share))
            # An input is whole to the planner. What is computed from it is split.
            copied = _layout(share) and graph.add_function(lax.optimization_barrier, [value], None)
            self._inputs.append(copied[0] if copied else value)
        graph.origins = {v: o for v, o in zip(self._inputs, origins, strict=False) if o is not None}
        self._subgraph = Subgraph(graph, graph.add_jaxpr(jaxpr, self._inputs))
        if graph.effects:
            raise Unsplittable
        cuts = zip(self._subgraph.nodes, self._subgraph.step.batch_cuts(), strict=True)
        self._cuts = {node.index: None if cut is None else Cut(*cut) for node, cut in cuts}
        self._shares: dict[Value, Share] = dict(zip(self._inputs, shares, strict=True))
        self._nodes = [n for n in self._subgraph.nodes if n.results[0] not in self._shares]
        self._once = {node.index: self._follow(node, rows) for node in self._nodes}
        uses = self._find_uses()
        self.uses = [uses[value] for value in self._inputs]
        # A whole result that the body itself reads by rows need not be stacked whole.
        self.outputs = [
            self._shares.get(root) or min(filter(None, uses[root]), default=None)
            for root in self._subgraph.roots
        ]

    def _follow(self, node: Node, rows: int) -> set[int]:
        """Notes the shares of a node's results. Returns the whole operands that it sums."""
        cut = self._cuts[node.index]
        shares = [self._shares.get(value) for value in node.operands]
        wanted, made = self._subgraph.graph.layouts(node, cut)
        if any(
            _layout(share) not in (None, want) for share, want in zip(shares, wanted, strict=True)
        ):
            raise Unsplittable
        partial = {index for index, share in enumerate(shares) if share is Partial.SUM}
        if cut is None and not partial:
            return set()
        groups = node.rule.linear if cut is None else [node.rule.factors[cut.factor].once]
        terms = next((set(group) for group in groups if partial <= set(group)), None)
        if terms is None or (cut is not None and cut.rows != rows):
            raise Unsplittable
        for index, layout in enumerate(made):
            combiner = Combiner.SUM if layout or cut is None else node.rule.combiners[index]
            if combiner not in (Combiner.SUM, Combiner.SAME):
                raise Unsplittable
            if combiner is Combiner.SUM:
                self._shares[node.results[index]] = layout or Partial.SUM
        return terms - partial

    def _find_uses(self) -> dict[Value, set[Layout | None]]:
        graph = self._subgraph.graph
        uses: dict[Value, set[Layout | None]] = defaultdict(set)
        for node in reversed(self._nodes):
            cuts = [self._cuts[node.index]]
            if node.rule.is_view and cuts == [None]:
                cuts = [use and graph.cut_for_result(node, use) for use in uses[node.results[0]]]
            for cut in cuts:
                for value, layout in zip(node.operands, graph.layouts(node, cut)[0], strict=True):
                    uses[value].add(layout)
        return uses

    def origin(self, output: int) -> Origin:
        return self._subgraph.graph, self._subgraph.roots[output]

    def flops(self) -> float:
        """Includes the bytes that it moves, each at the cost that src/plan/cost.h gives a byte."""
        avals = self._subgraph.graph.avals
        nodes = [node for node in self._nodes if not node.rule.is_view]
        moved = sum(total_bytes(avals[value]) for node in nodes for value in node.results)
        return sum(node.rule.flops for node in nodes) + 20.0 * moved

    def peak_bytes(self) -> int:
        return self._subgraph.step.plan(_planner.Limits(1 << 62, None)).peak_bytes

    def run(self, piece: Piece, arrays: Sequence[Array], wanted: Sequence[Share]) -> list[Array]:
        """Gives the `wanted` share of each output, for the micro-batch of the loop around it."""
        scope = _Scope(self._subgraph.graph, self._cuts, piece)
        for value, array in zip(self._inputs, arrays, strict=True):
            scope.arrays[value, _layout(self._shares[value])] = array
        for node in self._nodes:
            if not node.rule.is_view:
                results = scope.run(node, self._cuts[node.index], self._once[node.index])
                for value, result in zip(node.results, results, strict=True):
                    scope.arrays[value, _layout(self._shares.get(value))] = result
        outputs = []
        for root, share in zip(self._subgraph.roots, wanted, strict=True):
            array = scope.fetch(root, _layout(share))
            is_term = share is Partial.SUM and self._shares.get(root) is None
            outputs.append(piece.only_once(array) if is_term else array)
        return outputs
