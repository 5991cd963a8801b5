"""The body of a loop or a branch, followed along the batch.

A sweep cannot begin inside a loop, so a body must work on one micro-batch from end to end. Its sums
over the batch stay partial, and may pass only through what is linear in them. That is enough for
the gradients that a backward scan accumulates.
"""

import enum
from collections import defaultdict
from collections.abc import Sequence

from jax import lax
from jax.extend.core import ClosedJaxpr

from .. import _planner
from ._graph import Graph, Node, Origin, Subgraph, Value
from ._rows import Array, Layout, only_once, total_bytes
from ._rule import Combiner, Piece
from ._scope import Scope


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
        cut = self._subgraph.cuts[node.index]
        shares = [self._shares.get(value) for value in node.operands]
        wanted = node.operand_layouts(cut)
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
        for index, layout in enumerate(node.result_layouts(cut)):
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
            cuts = [self._subgraph.cuts[node.index]]
            if node.rule.is_view and cuts == [None]:
                cuts = [use and graph.cut_for_result(node, use) for use in uses[node.results[0]]]
            for cut in cuts:
                for value, layout in zip(node.operands, node.operand_layouts(cut), strict=True):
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
        scope = Scope(self._subgraph, self._subgraph.graph.constants, piece.rows, piece.cut)
        for value, array in zip(self._inputs, arrays, strict=True):
            scope.define(value, _layout(self._shares[value]), array)
        for node in self._nodes:
            if not node.rule.is_view:
                results = scope.run(node, self._subgraph.cuts[node.index], self._once[node.index])
                for value, result in zip(node.results, results, strict=True):
                    scope.define(value, _layout(self._shares.get(value)), result)
        outputs = []
        for root, share in zip(self._subgraph.roots, wanted, strict=True):
            array = scope.fetch(root, _layout(share))
            is_term = share is Partial.SUM and self._shares.get(root) is None
            outputs.append(only_once(array, piece.rows) if is_term else array)
        return outputs
