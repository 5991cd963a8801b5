"""What differs between the releases of JAX in how an equation is read.

Rules go by a primitive's name, so one for a primitive that a release lacks is never used there.
"""

from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_rules


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are the same at every step, and how many it then carries."""
    if jax.__version_info__ < (0, 11):
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried, _ = eqn.params["ft_in"].unpack()
    return len(fixed), len(carried)


def callee(eqn: JaxprEqn, parameter: str) -> Any:
    """The jaxpr of a call. Some primitives moved it from `parameter` to `call_jaxpr` in 0.11."""
    return eqn.params[parameter if parameter in eqn.params else "call_jaxpr"]


def pruned(eqn: JaxprEqn, used: list[bool]) -> tuple[list[bool], JaxprEqn | None]:
    """Which operands the `used` results need, and the equation without the rest."""
    live = [[True] * len(eqn.invars)] if jax.__version_info__ >= (0, 12) else []
    read, smaller = dce_rules[eqn.primitive](used, *live, eqn)
    return read, smaller


def is_partitionable(eqn: JaxprEqn) -> bool:
    """Whether `jax_threefry_partitionable` was on where the equation was traced."""
    with eqn.ctx.manager:
        return bool(jax.config.jax_threefry_partitionable)
