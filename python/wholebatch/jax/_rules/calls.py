"""Calls, which are seen through: derivatives were taken before the step was traced."""

import jax
from jax import lax

from .. import _compat
from .._graph import Call, Value, rule_for
from .._rows import Array
from .._rule import Place, Rule, factor
from .pointwise import all_but

#: The parameter that holds what is called.
_CALLEES = {
    "jit": "jaxpr",
    "composite": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "jaxpr",
    "linear_call": "callee",
    "remat_opt": "fwd_jaxpr",
}


@rule_for(*_CALLEES)
def _call(call: Call) -> Rule | list[Value]:
    callee = _compat.callee(call.eqn, _CALLEES[call.eqn.primitive.name])
    inner = [var.aval for var in getattr(callee, "jaxpr", callee).outvars]
    pairs = zip(inner, call.results, strict=True)
    if any(hasattr(a, "mat") and any(a.sharding.spec) != any(b.sharding.spec) for a, b in pairs):
        return Rule()  # It moves its results between devices.
    return call.graph.add_jaxpr(callee, call.values, call.site)


@rule_for("call_hi_primitive")
def _expand(call: Call) -> Rule | list[Value]:
    """A primitive that is defined by a function of others, as `searchsorted` and `ldexp` are."""
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in call.operands + call.results):
        return Rule()

    def expanded(*arrays: Array) -> list[Array]:
        with call.eqn.ctx.manager:
            return list(call.eqn.primitive.to_lojax(*arrays, **call.params))

    return call.graph.add_function(expanded, call.values, call.site)


@rule_for("custom_linear_solve")
def _solve(call: Call) -> list[Value]:
    counts = call.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    operands = [*call.values[first : first + counts.solve], *call.values[sum(counts) :]]
    return call.graph.add_jaxpr(call.params["jaxprs"].solve, operands, call.site)


@rule_for("remat2")
def _remat(call: Call) -> list[Value]:
    """As in JAX, a barrier keeps XLA from sharing the recomputation with the forward pass."""
    graph, values = call.graph, list(call.values)
    if call.params["differentiated"] and call.params["prevent_cse"] is not False:
        batched = [index for index, value in enumerate(values) if graph.batch(value)]
        held = graph.add_function(
            lambda *arrays: lax.optimization_barrier(arrays),
            [values[i] for i in batched],
            call.site,
        )
        for index, value in zip(batched, held, strict=True):
            values[index] = value
    return graph.add_jaxpr(call.params["jaxpr"], values, call.site)


@rule_for("device_put")
def _device_put(call: Call) -> Rule | list[Value]:
    moves = any(device is not None for device in call.params["devices"])
    return Rule() if moves else list(call.values)


@rule_for("optimization_barrier")
def _barrier(call: Call) -> Rule | list[Value]:
    """Each result is its operand. Operands that share a batch are cut together."""
    graph = call.graph
    if len(call.values) == 1:
        return Rule(all_but(call, ()), linear=[[0]], in_place=True)
    batches = [graph.batch(value) for value in call.values]
    places = [Place(batch.dim, batch.inner) for batch in batches if batch]
    rows = {batch.rows if batch else None for batch in batches}
    if rows <= {None}:
        return Rule()
    if len(rows) == 1:
        return Rule([factor(rows.pop() or 0, places, places)])
    return [graph.add_function(lax.optimization_barrier, [v], call.site)[0] for v in call.values]
