"""Finds where a value meets one of its own elements, so that the two stay equal."""

from collections import defaultdict

import jax.numpy as jnp

from ._graph import Node, Subgraph, Value

# Note [Ties]
# The gradient of a maximum asks where `x == x.max()`, and a user may ask where `x >= median(x)`. A
# sweep that computes `x` again can round it differently, and then nothing equals the maximum that
# an earlier sweep found. So what was picked from within a row is picked again beside the
# comparison. If it was picked across rows, `x` is pinned: it is computed once, and kept.

#: Their results are elements of their operands, or follow from one in the same way every time.
_PICKS = """
    abs clamp concatenate convert_element_type copy cummax cummin dynamic_slice gather max min neg
    pad pmax pmin reduce_max reduce_min reduce_window_max reduce_window_min rev scatter scatter-max
    scatter-min select_n slice sort split stack top_k unstack
"""
_COMPARISONS = "eq eq_to ge gt le le_to lt lt_to ne"
#: They tell a difference that is zero from one that is nearly so.
_JUMPS = f"{_COMPARISONS} ceil floor sign sqrt"


def _is_one_of(node: Node, names: str) -> bool:
    return node.eqn.primitive.name in names.split()


def _meetings(subgraph: Subgraph) -> list[Node]:
    """The comparisons, and the subtractions that stand for one."""
    found, sharp = [], set[Value]()
    for node in reversed(subgraph.nodes):
        is_sharp = not sharp.isdisjoint(node.results)
        if _is_one_of(node, _COMPARISONS) or (is_sharp and _is_one_of(node, "sub")):
            found.append(node)
        passes = node.rule.is_view or _is_one_of(node, f"{_PICKS} div mul")
        if _is_one_of(node, _JUMPS) or (is_sharp and passes):
            sharp.update(node.operands)
    return found


class Ties:
    """See Note [Ties].

    Attributes:
        pinned: The split values that only one sweep may compute.
        picked: For a node that has a tie, the values that must be computed again beside it.
    """

    def __init__(self, subgraph: Subgraph) -> None:
        #: The split values whose rounding a value shows, and those of which it shows other rows.
        self._shows: dict[Value, set[Value]] = defaultdict(set)
        self._across: dict[Value, set[Value]] = defaultdict(set)
        for node in subgraph.nodes:
            self._follow(subgraph, node)
        self.pinned: set[Value] = set()
        self.picked: dict[int, set[Value]] = {}
        for node in _meetings(subgraph):
            left, right = (self._shows[value] for value in node.operands)
            both = left & right
            nearest = both.difference(*(self._shows[value] - {value} for value in both))
            across = nearest & self._from_other_rows(subgraph, node)
            self.pinned |= across
            if picked := {v for v in left ^ right if self._shows[v] & (nearest - across)}:
                self.picked[node.index] = picked

    def _from_other_rows(self, subgraph: Subgraph, node: Node) -> set[Value]:
        found = set[Value]()
        layouts = node.operand_layouts(subgraph.cuts[node.index])
        for value, layout in zip(node.operands, layouts, strict=True):
            is_piece = layout is not None and layout == subgraph.splits.get(value)
            found |= self._across[value] if is_piece else self._shows[value]
        return found

    def _follow(self, subgraph: Subgraph, node: Node) -> None:
        is_exact = node.rule.is_view or _is_one_of(node, _PICKS) or not subgraph.cuts[node.index]
        for value, var in zip(node.results, node.eqn.outvars, strict=True):
            if not jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating):
                continue
            if is_exact:
                self._shows[value].update(*(self._shows[operand] for operand in node.operands))
                self._across[value] = self._from_other_rows(subgraph, node)
            is_rounded = bool(self._shows[value]) or not is_exact
            if is_rounded and value in subgraph.splits and not node.rule.is_view:
                self._shows[value].add(value)
