"""Exchanges between devices. All devices sweep in step, so they can exchange a micro-batch."""

from .._graph import Call, rule_for
from .._rule import Rule, factor
from .pointwise import all_but


@rule_for("psum", "psum_invariant", "pmax", "pmin", "ppermute")
def _elementwise(call: Call) -> Rule:
    # Under vmap an axis can be a dimension of the operand.
    if len(call.operands) != 1 or any(isinstance(a, int) for a in call.params.get("axes", ())):
        return Rule()
    is_linear = call.eqn.primitive.name not in ("pmax", "pmin")
    return Rule(all_but(call, ()), linear=[[0]] if is_linear else [])


@rule_for("all_gather", "all_gather_invariant", "reduce_scatter")
def _gather_or_scatter(call: Call) -> Rule:
    """The devices are a dimension of their own, or with `tiled` the outermost part of one."""
    gathers = "all_gather_dimension" in call.params
    axis = call.params["all_gather_dimension" if gathers else "scatter_dimension"]
    factors = []
    for dim, size in enumerate((call.operands if gathers else call.results)[0].shape):
        other = dim + (dim >= axis and not call.params["tiled"])
        factors.append(factor(size, [dim], [other]) if gathers else factor(size, [other], [dim]))
    return Rule(factors, linear=[[0]])


@rule_for("all_to_all")
def _all_to_all(call: Call) -> Rule:
    if not call.params["tiled"]:
        return Rule()
    return Rule(all_but(call, [call.params["split_axis"], call.params["concat_axis"]]))
