"""A jaxpr as the planner's graph: calls are seen through, and each equation gets its rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from .. import _planner
from . import _sites
from ._rows import Array, Aval, Layout, item_bytes, shape_of, to_layout, total_bytes
from ._rule import Combiner, Cut, Factor, Place, Rule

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

    def operand_layouts(self, cut: Cut | None) -> list[Layout | None]:
        if cut is None:
            return [None] * len(self.operands)
        return [cut.at(place) for place in self.rule.factors[cut.factor].operands]

    def result_layouts(self, cut: Cut | None) -> list[Layout | None]:
        if cut is None:
            return [None] * len(self.results)
        return [cut.at(place) for place in self.rule.factors[cut.factor].results]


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

    def cut_for_result(self, node: Node, layout: Layout) -> Cut | None:
        cut = self.core.cut_for_result(node.index, 0, layout)
        return None if cut is None else Cut(*cut)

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
        for index, aval in enumerate(call.results):
            is_sum = bool(rule.combiners) and rule.combiners[index] is Combiner.SUM
            widens = (is_sum or rule.merges) and sum_dtype(aval) != aval.dtype
            extra = workspace[len(operands) + index]
            types.append((shape_of(aval), item_bytes(aval), 4 if widens else 0, extra, is_sum))
        if is_effect:
            operands += [(value, False, 0) for value in self.effects]
            types.append(((), 0, 0, 0, False))
            self.effects = [len(self.avals)]
            self.producers[len(self.avals)] = node
            self.avals.append(None)
        factors = [(f.size, f.operands, f.results) for f in rule.factors]
        name = call.eqn.primitive.name
        self.core.add_node(name, operands, types, factors, rule.flops, rule.is_view, rule.merges)
        return list(results)


class Subgraph:
    """The part of a graph that some roots need, with its final cuts."""

    def __init__(self, graph: Graph, roots: Sequence[Value]) -> None:
        def site(index: int) -> tuple[str, str]:
            return graph.node(index).eqn.primitive.name, _sites.where(graph.node(index).site)

        self.graph = graph
        self.roots = roots
        self.step = _planner.Step(graph.core, [*roots, *graph.effects], site)
        cuts = self.step.cuts()
        self.nodes = [graph.node(index) for index in cuts]
        self.cuts: dict[int, Cut | None] = {}
        #: The layout of each value that is computed a micro-batch at a time.
        self.splits: dict[Value, Layout] = {}
        for node in self.nodes:
            fields = cuts[node.index]
            cut = self.cuts[node.index] = None if fields is None else Cut(*fields)
            layouts = zip(node.results, node.result_layouts(cut), strict=True)
            self.splits.update({value: layout for value, layout in layouts if layout})
