"""How a primitive's results come from its operands. See Note [Ties] in src/passes/ties.h."""

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from .._planner import Relation
from ._rows import Aval
from ._rule import Rule

_NAMES = {
    Relation.FOLLOWS: """
        abs add add_any all_gather all_gather_invariant all_to_all clamp concatenate
        convert_element_type copy div dynamic_update_slice fma fmuladd max min mul neg
        optimization_barrier pad reduce_precision select_n stack sub tile
    """,
    Relation.SELECTS: """
        cummax cummin dynamic_slice gather pmax pmin reduce reduce_max reduce_min reduce_window
        reduce_window_max reduce_window_min rev scatter scatter-max scatter-min slice sort split
        top_k unstack
    """,
    # The last four tell a difference that is zero from one that is nearly so.
    Relation.COMPARES: "eq eq_to ge gt le le_to lt lt_to ne ceil floor sign sqrt",
}
_RELATIONS = {name: relation for relation, names in _NAMES.items() for name in names.split()}


def _is_real(aval: Aval) -> bool:
    return bool(jnp.issubdtype(getattr(aval, "dtype", bool), jnp.floating))


def relations(eqn: JaxprEqn, rule: Rule) -> list[Relation]:
    """One for each result. What has no rule may select, for all that is known of it."""
    unknown = Relation.MIXES if rule.factors else Relation.SELECTS
    relation = _RELATIONS.get(eqn.primitive.name, unknown)
    if not any(_is_real(var.aval) for var in eqn.invars):
        relation = Relation.MIXES
    # Indices and masks are not rounded.
    return [
        relation if relation == Relation.COMPARES or _is_real(var.aval) else Relation.MIXES
        for var in eqn.outvars
    ]
