"""Primitives whose result at an index depends on their operands at that index alone."""

from collections.abc import Collection, Iterable

import jax.numpy as jnp

from .._graph import Call, rule_for
from .._rule import Factor, Rule, Run, factor

_NONLINEAR = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1
    expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mulhi ne nextafter not one_minus_square or
    polygamma polynomial population_count pow random_gamma_grad reduce_precision
    regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square tan tanh tanpi threefry2x32 xor zeta
"""


def aligned(call: Call, dims: Iterable[int], run: Run | None = None) -> list[Factor]:
    """A factor for each of these dimensions of the first result, in its place in every array.

    Operands that are scalars, or are broadcast along it, do not contain it.
    """
    factors = []
    for dim in dims:
        size = call.results[0].shape[dim]
        operands = [dim if a.ndim > dim and a.shape[dim] == size else None for a in call.operands]
        factors.append(factor(size, operands, [dim] * len(call.results), run))
    return factors


def all_but(call: Call, dims: Collection[int], run: Run | None = None) -> list[Factor]:
    return aligned(call, (d for d in range(call.results[0].ndim) if d not in dims), run)


def everything(call: Call) -> list[range]:
    """For `Rule.linear`, where the primitive is linear in all its operands together."""
    return [range(len(call.operands))]


@rule_for(*_NONLINEAR.split())
def pointwise(call: Call) -> Rule:
    return Rule(all_but(call, ()), in_place=True)


@rule_for("add", "sub", "neg", "real", "imag", "conj", "complex", "copy")
def _linear(call: Call) -> Rule:
    return Rule(all_but(call, ()), linear=everything(call), in_place=True)


@rule_for("add_any")
def _sum_of_gradients(call: Call) -> Rule:
    # The order of the user's own additions may matter, as in compensated sums, so `add` keeps it.
    merges = all(operand.shape == call.results[0].shape for operand in call.operands)
    return Rule(all_but(call, ()), linear=everything(call), merges=merges, in_place=True)


@rule_for("stop_gradient", "name", "pvary", "xla_metadata_value", "sharding_constraint")
def _identity(call: Call) -> Rule:
    factors = all_but(call, ())
    if call.eqn.primitive.name == "sharding_constraint":
        # The number of devices along a dimension need not divide a micro-batch.
        factors = all_but(call, (), lambda piece, operands: operands)
    return Rule(factors, linear=[[0]], is_view=True)


def _is_inexact(call: Call) -> bool:
    return all(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in call.operands + call.results)


@rule_for("mul")
def _product(call: Call) -> Rule:
    return Rule(all_but(call, ()), linear=[[0], [1]] if _is_inexact(call) else [], in_place=True)


@rule_for("div", "convert_element_type")
def _linear_without_rounding(call: Call) -> Rule:
    return Rule(all_but(call, ()), linear=[[0]] if _is_inexact(call) else [], in_place=True)


@rule_for("select_n")
def _select(call: Call) -> Rule:
    return Rule(all_but(call, ()), linear=[range(1, len(call.operands))], in_place=True)


@rule_for("bitcast_convert_type")
def _bitcast(call: Call) -> Rule:
    # Between types of two widths, the narrower has one more dimension, which is the last.
    return Rule(
        aligned(call, range(min(call.operands[0].ndim, call.results[0].ndim))), in_place=True
    )
