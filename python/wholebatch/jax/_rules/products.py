"""Matrix products, convolutions and linear algebra."""

from .._graph import Call, rule_for
from .._rows import Array, total_bytes
from .._rule import Combiner, Piece, Place, Rule, Run, factor


@rule_for("dot_general")
def _dot(call: Call) -> Rule:
    lhs, rhs = call.operands
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = call.params["dimension_numbers"]
    # The result has the batch dimensions, then what is left of each operand.
    kept: list[tuple[int | None, int | None]] = list(zip(lhs_batch, rhs_batch, strict=True))
    kept += [(dim, None) for dim in range(lhs.ndim) if dim not in (*lhs_summed, *lhs_batch)]
    kept += [(None, dim) for dim in range(rhs.ndim) if dim not in (*rhs_summed, *rhs_batch)]
    factors = [factor(call.results[0].shape[to], dims, [to]) for to, dims in enumerate(kept)]
    flops = 2.0 * call.results[0].size
    for dims in zip(lhs_summed, rhs_summed, strict=True):
        factors.append(factor(lhs.shape[dims[0]], dims, [None]))
        flops *= lhs.shape[dims[0]]
    return Rule(factors, [Combiner.SUM], linear=[[0], [1]], flops=flops)


def _with_fewer(name: str) -> Run:
    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        return piece.bind(operands, **{name: piece.shrink(piece.eqn.params[name])})

    return run


@rule_for("conv_general_dilated")
def _convolution(call: Call) -> Rule:
    """Groups are outermost in what they divide: `vmap` puts its axis there, over the weights too.

    The gradient of the weights is a convolution whose input features are the batch.
    """
    (lhs, rhs), result = call.operands, call.results[0]
    (lhs_batch, lhs_in), (rhs_out, rhs_in), (batch, out) = (
        map(int, spec[:2]) for spec in call.params["dimension_numbers"]
    )
    feature_groups, batch_groups = (
        call.params["feature_group_count"],
        call.params["batch_group_count"],
    )
    width = rhs.shape[rhs_out] // (feature_groups * batch_groups)
    factors = [
        factor(result.shape[batch], [lhs_batch, None], [batch]),
        factor(rhs.shape[rhs_in], [lhs_in, rhs_in], [None]),
        factor(width, [None, rhs_out], [out]),
    ]
    for name, place in (
        ("feature_group_count", Place(lhs_in, rhs.shape[rhs_in])),
        ("batch_group_count", Place(lhs_batch, result.shape[batch])),
    ):
        places = [place, Place(rhs_out, width)]
        factors.append(factor(call.params[name], places, [Place(out, width)], _with_fewer(name)))
    flops = 2.0 * result.size * rhs.size / max(rhs.shape[rhs_out], 1)
    workspace = max(total_bytes(lhs), total_bytes(result))
    return Rule(factors, [Combiner.SUM], linear=[[0], [1]], flops=flops, workspace=workspace)


def _stacked(call: Call, rank: int) -> Rule:
    """The dimensions before the last `rank` of the first operand hold separate problems."""
    first, counts = call.operands[0], (len(call.operands), len(call.results))
    leading = enumerate(first.shape[:-rank])
    factors = [factor(size, [dim] * counts[0], [dim] * counts[1]) for dim, size in leading]
    return Rule(factors, flops=float(first.size * first.shape[-1]), workspace=total_bytes(first))


@rule_for("cholesky", "eig", "eigh", "lu", "qr", "svd")
def _decomposition(call: Call) -> Rule:
    return _stacked(call, 2)


@rule_for("lu_pivots_to_permutation", "tridiagonal_solve")
def _on_vectors(call: Call) -> Rule:
    return _stacked(call, 1)


@rule_for("triangular_solve")
def _triangular_solve(call: Call) -> Rule:
    rule, rhs = _stacked(call, 2), call.operands[1]
    free = rhs.ndim - (1 if call.params["left_side"] else 2)
    rule.factors.append(factor(rhs.shape[free], [None, free], [free]))
    return rule
