"""A jaxpr as the planner's graph: calls are seen through, and each equation gets its rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from .. import _planner
from . import _sites
from ._relations import relations
from ._rows import Array, Aval, Layout, item_bytes, only_once, shape_of, to_layout, total_bytes
from ._rule import Combiner, Cut, Factor, Level, Piece, Place, Rule, Slice

Value = int
Origin = tuple["Graph", Value]


@dataclass(frozen=True)
class Call:
    """An equation as its rule sees it."""

    graph: "Graph"
    eqn: JaxprEqn
    values: Sequence[Value]
    #: The equation whose line the user would know: this one, or a call of a library's function.
    site: JaxprEqn

    @property
    def params(self) -> Any:
        return self.eqn.params

    @property
    def operands(self) -> list[Aval]:
        return [var.aval for var in self.eqn.invars]

    @property
    def results(self) -> list[Aval]:
        return [var.aval for var in self.eqn.outvars]


#: Gives a primitive's rule. Or else it adds other nodes in its place, and gives their results.
Entry = Callable[[Call], Rule | list[Value]]
#: By the primitive's name. The modules of `_rules` fill it.
TABLE: dict[str, Entry] = {}


def rule_for(*names: str) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        TABLE.update(dict.fromkeys(names, entry))
        return entry

    return register


@dataclass(frozen=True)
class Node:
    index: int
    eqn: JaxprEqn
    site: JaxprEqn
    rule: Rule
    operands: Sequence[Value]
    results: range


def has_effects(owner: Jaxpr | JaxprEqn) -> bool:
    """Whether it does more than compute. Naming a mesh axis does not count."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in owner.effects)


def sum_dtype(aval: Aval) -> Any:
    """Half precision is summed in float32."""
    is_narrow = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
    return jnp.dtype(jnp.float32) if is_narrow else aval.dtype


def _is_array(aval: Aval) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def _can_cut(factor: Factor, call: Call) -> bool:
    """An empty array has no rows, and a dimension that is spread over devices is theirs to cut."""
    places: list[Place | None] = [*factor.operands, *factor.results]
    return factor.size > 1 and all(
        place is None or (aval.shape[place.dim] > 0 and aval.sharding.spec[place.dim] is None)
        for place, aval in zip(places, call.operands + call.results, strict=True)
    )


class Graph:
    def __init__(self, platform: str) -> None:
        self.platform = platform
        self.core = _planner.Graph()
        self.avals: list[Aval] = []
        self.constants: dict[Value, Array] = {}
        self.producers: dict[Value, Node] = {}
        #: By the planner's numbering, in which inputs are nodes too.
        self.nodes: list[Node | None] = []
        #: The values that were stacked to make a value, where a loop was unrolled.
        self.stacks: dict[Value, list[Value]] = {}
        #: The inputs of a body that are known to equal a value of another graph.
        self.origins: dict[Value, Origin] = {}
        #: Empty, or a value that stands for all effects so far. It keeps them in their order.
        self.effects: list[Value] = []

    def batch(self, value: Value) -> Layout | None:
        return to_layout(self.core.batch(value))

    def node(self, index: int) -> Node:
        node = self.nodes[index]
        assert node is not None
        return node

    def cut_for_result(self, node: Node, layout: Layout, outer: Sequence[Slice] = ()) -> Cut | None:
        """The cut that gives this layout to what the `outer` slices leave of the first result."""
        cut = self.core.cut_for_result(node.index, [each.cut for each in outer], layout)
        return None if cut is None else Cut(*cut)

    def layouts(
        self, node: Node, cut: Cut | None, outer: Sequence[Slice] = ()
    ) -> tuple[list[Layout | None], list[Layout | None]]:
        """Those of the operands and of the results, in what the `outer` slices leave of them."""
        operands, results = self.core.layouts(node.index, [each.cut for each in outer], cut)
        return (
            [to_layout(fields) for fields in operands[: len(node.operands)]],
            [to_layout(fields) for fields in results[: len(node.results)]],
        )

    def piece(self, node: Node, slices: Sequence[Slice]) -> Piece:
        levels = []
        for depth, (cut, rows) in enumerate(slices):
            _, results = self.layouts(node, cut, slices[:depth])
            levels.append(Level(node.rule.factors[cut.factor], cut, rows, results[0]))
        return Piece(node.eqn, levels)

    def run(self, node: Node, slices: Sequence[Slice], operands: Sequence[Array]) -> list[Array]:
        """Computes a piece of a node, or with no slices all of it."""
        operands = list(operands)
        for cut, rows in slices:
            for index in node.rule.factors[cut.factor].once:
                operands[index] = only_once(operands[index], rows)
        return self.piece(node, slices).run(operands)

    def add_input(self, aval: Aval, batch: Layout | None = None) -> Value:
        self.avals.append(aval)
        self.nodes.append(None)
        return self.core.add_input(shape_of(aval), item_bytes(aval), batch)

    def add_constant(self, aval: Aval, constant: Array) -> Value:
        value = self.add_input(aval)
        self.constants[value] = constant
        return value

    def add_jaxpr(
        self, jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[Value], site: JaxprEqn | None = None
    ) -> list[Value]:
        """Adds the equations of a jaxpr. `site` is the equation that calls it."""
        values: dict[Any, Value] = {}
        if isinstance(jaxpr, ClosedJaxpr):
            for var, constant in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True):
                values[var] = self.add_constant(var.aval, constant)
            jaxpr = jaxpr.jaxpr
        values.update(zip(jaxpr.invars, operands, strict=True))
        # JAX traces a library's function once, so the lines in it are those of its first caller.
        if site is not None and not _sites.is_library(jaxpr.debug_info.func_filename or "<frozen"):
            site = None

        def read(var: Any) -> Value:
            return self.add_constant(var.aval, var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            results = self.add_call(Call(self, eqn, [read(v) for v in eqn.invars], site or eqn))
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def add_function(
        self, fn: Callable[..., Any], operands: Sequence[Value], site: JaxprEqn | None
    ) -> list[Value]:
        return self.add_jaxpr(
            jax.make_jaxpr(fn)(*(self.avals[v] for v in operands)), operands, site
        )

    def add_call(self, call: Call) -> list[Value]:
        entry = TABLE.get(call.eqn.primitive.name)
        rule = Rule() if entry is None else entry(call)
        return self.add_node(call, rule) if isinstance(rule, Rule) else rule

    def add_node(self, call: Call, rule: Rule) -> list[Value]:
        is_effect = has_effects(call.eqn)
        if is_effect or not all(map(_is_array, call.operands + call.results)):
            rule = Rule()
        rule.factors = [factor for factor in rule.factors if _can_cut(factor, call)]
        first = len(self.avals)
        results = range(first, first + len(call.results))
        node = Node(len(self.nodes), call.eqn, call.site, rule, call.values, results)
        self.nodes.append(node)
        self.avals += call.results
        self.producers.update(dict.fromkeys(results, node))

        # Workspace is charged to the largest array, which is the likeliest to hold the batch.
        sizes = [total_bytes(aval) for aval in call.operands + call.results]
        workspace = [0] * len(sizes)
        if rule.workspace:
            workspace[sizes.index(max(sizes))] = rule.workspace
        operands = [(v, rule.in_place, workspace[i]) for i, v in enumerate(call.values)]
        types = []
        for index, (aval, relation) in enumerate(
            zip(call.results, relations(call.eqn, rule), strict=True)
        ):
            is_sum = bool(rule.combiners) and rule.combiners[index] is Combiner.SUM
            widens = (is_sum or rule.merges) and sum_dtype(aval) != aval.dtype
            extra = workspace[len(operands) + index]
            sum_bytes = 4 if widens else 0
            types.append((shape_of(aval), item_bytes(aval), sum_bytes, extra, is_sum, relation))
        if is_effect:
            operands += [(value, False, 0) for value in self.effects]
            types.append(((), 0, 0, 0, False, _planner.Relation.MIXES))
            self.effects = [len(self.avals)]
            self.producers[len(self.avals)] = node
            self.avals.append(None)
        factors = [(f.size, f.operands, f.results) for f in rule.factors]
        name = call.eqn.primitive.name
        self.core.add_node(name, operands, types, factors, rule.flops, rule.is_view, rule.merges)
        return list(results)


class Subgraph:
    """The part of a graph that some roots need."""

    def __init__(self, graph: Graph, roots: Sequence[Value]) -> None:
        def site(index: int) -> tuple[str, str]:
            return graph.node(index).eqn.primitive.name, _sites.where(graph.node(index).site)

        self.graph = graph
        self.roots = roots
        self.step = _planner.Step(graph.core, [*roots, *graph.effects], site)
        self.nodes = [graph.node(index) for index in self.step.nodes()]
