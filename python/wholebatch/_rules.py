"""Rules for users' own operators."""

from typing import Any

import torch

from ._extension import _C


def _overload(op: Any) -> Any:
    op = getattr(op, "_opoverload", op)  # What torch.library.custom_op returns.
    if isinstance(op, str):
        namespace, _, full_name = op.partition("::")
        name, _, overload = full_name.partition(".")
        try:
            op = getattr(getattr(torch.ops, namespace), name)
            op = getattr(op, overload) if overload else op
        except AttributeError:
            raise ValueError(
                f'wholebatch.register_rule: there is no operator "{namespace}::{full_name}". '
                'Define it first, and name it as "library::operator".'
            ) from None
    if isinstance(op, torch._ops.OpOverloadPacket):
        if len(overloads := op.overloads()) != 1:
            raise ValueError(
                f"wholebatch.register_rule: {op} has the overloads {overloads}. Name one, such as "
                f"torch.ops.{op}.{overloads[0]}."
            )
        op = getattr(op, overloads[0])
    if not isinstance(op, torch._ops.OpOverload):
        raise TypeError(
            f"wholebatch.register_rule: expected a torch.library operator, but got {op!r}. A plain "
            "function or an autograd.Function needs no rule: the operators that it calls are split."
        )
    return op


def register_rule(op: Any, pattern: str | None) -> None:
    """Says how a `torch.library` operator can be split, so that it runs a micro-batch at a time.

    The operator needs a fake kernel, and its results must depend on its arguments alone. The rule
    is taken on trust, so test it with `check_rule`. docs/custom-operators.md has the notation.

    Args:
        op: The operator, or its name as "library::operator".
        pattern: Such as "x:bk w:kn -> +bn". It replaces any earlier one, and None removes that.

    >>> import torch, wholebatch as wb
    >>> @torch.library.custom_op("example::centre", mutates_args=())
    ... def centre(x: torch.Tensor) -> torch.Tensor:
    ...     return x - x.mean(-1, keepdim=True)
    >>> _ = centre.register_fake(torch.empty_like)
    >>> wb.register_rule(centre, "x:._ -> ._")
    >>> with wb.budget(micro_batch=2, strict=True):
    ...     total = centre(wb.split(torch.ones(5, 3))).sum()
    >>> total
    tensor(0.)
    """
    if pattern is not None and not isinstance(pattern, str):
        raise TypeError(
            f'wholebatch.register_rule: expected a pattern such as "x:bk w:kn -> +bn", but got '
            f"{pattern!r}."
        )
    _C.set_rule(_overload(op), pattern and pattern.encode(errors="replace").decode())
