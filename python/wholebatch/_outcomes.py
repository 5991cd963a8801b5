"""Compares the outcomes of two runs of a step, and tells a fault from rounding."""

import contextlib
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

#: What another order of sums usually changes, as a share of a tensor's norm.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-5, torch.float16: 1e-2, torch.bfloat16: 1e-1}
#: A gradient is taken for rounding noise below `_NOISE * tolerance * the norm of all gradients`.
_NOISE = 0.1

# Note [Rounding]
# Plain PyTorch can be the less accurate side. Its float32 softmax over a large vocabulary loses the
# small terms of the sum, alike for nearby weights. So a value also passes if it matches a plain run
# whose reductions and losses are taken in float64, or is far nearer to that than plain PyTorch is.
#
# Some steps magnify rounding far past any fixed tolerance, as when a ReLU flips in a deep network.
# So a difference is held against what plain PyTorch does when its weights are nudged a little.
NUDGE = 0.1  # Times the tolerance. In half precision a smaller one would be rounded away.
_MARGIN = 4  # The factor by which one distance must exceed another to count as larger.
_UNSTEADY = 0.1  # A step that moves by this share under the nudge can confirm nothing.

_UNSTEADY_ADVICE = (
    " But plain PyTorch does not repeat itself either. The step is too sensitive to rounding, and "
    "should be verified in a wider type, or it depends on state that verify cannot restore, such "
    "as a counter or a generator of its own."
)
_HALF_ADVICE = " In half precision, rounding alone can do that. Verify in float32 or float64 too."
_DOUBT_ADVICE = (
    " Rounding moves plain PyTorch about as far, so this shows no fault, but could hide one. "
    "Verify in float64 to be sure."
)
_ABSENT = "absent"

#: Copies of all that a run left behind, by name.
Outcome = dict[str, Any]


def tolerance_of(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype.to_real(), 0.0)


def matches(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        layout = "" if leaf.layout == torch.strided else f" {leaf.layout}"
        return f"a {leaf.dtype}{layout} tensor of shape {tuple(leaf.shape)}"
    return "a float" if isinstance(leaf, float) else repr(leaf)


def _dense(leaf: Any) -> Tensor:
    return leaf.to_dense() if isinstance(leaf, Tensor) else torch.tensor(leaf, dtype=torch.float64)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _distance(a: Any, b: Any) -> float:
    """Infinite between things of different kinds. A NaN or an infinity matches only its like."""
    if _describe(a) != _describe(b):
        return math.inf
    if not isinstance(a, Tensor | float):
        return 0.0
    a, b = _dense(a), _dense(b)
    if torch.equal(a, b):
        return 0.0
    gap = (_widened(a) - _widened(b)).masked_fill_(matches(a, b), 0)
    return math.inf if gap.isnan().any() else float(gap.norm())


def _norm(leaf: Any) -> float:
    """The norm of the finite elements. It is 0 for integers, so that those must match exactly."""
    if isinstance(leaf, float) or (isinstance(leaf, Tensor) and tolerance_of(leaf.dtype)):
        return float(_widened(_dense(leaf)).nan_to_num(0, 0, 0).norm())
    return 0.0


def _noise(expected: Outcome, tolerance: float) -> dict[str, float]:
    """The gaps to overlook because a gradient is all rounding, as a bias's is before BatchNorm.

    Optimizers such as Adam scale that up to a full step, so its parameter may be anywhere.
    """
    norms = {path: _norm(leaf) for path, leaf in expected.items() if path.endswith(".grad")}
    floor = _NOISE * tolerance * math.hypot(*norms.values())
    noisy = [path for path, norm in norms.items() if 0 < norm <= floor]
    steps = [path.removesuffix(".grad") for path in noisy]
    return dict.fromkeys(norms, floor) | dict.fromkeys(steps, sys.float_info.max)


def beyond(actual: Outcome, expected: Outcome, tolerance: float) -> dict[str, float]:
    """The distance of each value that is further from plain PyTorch's than the tolerance."""
    noise = _noise(expected, tolerance)
    distances = {
        path: _distance(actual.get(path, _ABSENT), expected.get(path, _ABSENT))
        for path in expected | actual
    }
    return {
        path: gap
        for path, gap in distances.items()
        if gap > noise.get(path, 0) and gap > tolerance * _norm(expected.get(path))
    }


def unexplained(
    gaps: dict[str, float], actual: Outcome, expected: Outcome, accurate: Outcome, tolerance: float
) -> dict[str, float]:
    """Drops the gaps that are plain PyTorch's own error. See Note [Rounding]."""
    errors = beyond(actual, accurate, tolerance)

    def remains(path: str) -> bool:
        plain_error = _distance(expected.get(path, _ABSENT), accurate.get(path, _ABSENT))
        return math.isinf(plain_error) or _MARGIN * errors[path] > plain_error

    return {path: gap for path, gap in gaps.items() if path in errors and remains(path)}


def _is_unsteady(nudged: Outcome, expected: Outcome) -> bool:
    """Whether the results or the gradients, each taken as one vector, moved by a large share."""
    groups = [
        [path for path in expected if path.startswith("result")],
        [path for path in expected if path.endswith(".grad")],
    ]
    for group in groups:
        paths = [path for path in group if _norm(expected[path]) > 0]
        moved = math.hypot(*(_distance(nudged.get(path), expected[path]) for path in paths))
        if moved > _UNSTEADY * math.hypot(*(_norm(expected[path]) for path in paths)):
            return True
    return False


def _mismatch(paths: list[str], actual: Outcome, expected: Outcome) -> str:
    found, wanted = (outcome.get(paths[0], _ABSENT) for outcome in (actual, expected))
    gap, norm = _distance(found, wanted), _norm(wanted)
    if _describe(found) != _describe(wanted):
        how = f"it is {_describe(found)} in a block, and {_describe(wanted)} in plain PyTorch"
    elif math.isinf(gap):
        how = "its NaNs or infinities are not those of plain PyTorch"
    else:
        how = f"it is {gap / norm:.1e} of its norm" if norm else f"it is {gap:.3g}"
        how += " away from plain PyTorch's"
    others = f" So do {len(paths) - 1} more." if len(paths) > 1 else ""
    return f"wholebatch.verify: {paths[0]} differs: {how}.{others}"


def judge(
    gaps: dict[str, float], actual: Outcome, expected: Outcome, nudged: Outcome, tolerance: float
) -> None:
    """Raises if rounding cannot explain the gaps, and warns if it might. See Note [Rounding]."""
    if _is_unsteady(nudged, expected):
        raise AssertionError(_mismatch(list(gaps), actual, expected) + _UNSTEADY_ADVICE)
    moved = {path: _distance(nudged.get(path), expected.get(path)) for path in gaps}
    if faults := [p for p, gap in gaps.items() if math.isinf(gap) or gap > _MARGIN * moved[p]]:
        advice = _HALF_ADVICE if tolerance >= _TOLERANCES[torch.float16] else ""
        raise AssertionError(_mismatch(faults, actual, expected) + advice)
    # A value that is nothing but rounding noise has no fault to hide.
    if doubts := [path for path in gaps if _MARGIN * moved[path] < _norm(expected[path])]:
        warnings.warn(_mismatch(doubts, actual, expected) + _DOUBT_ADVICE, stacklevel=3)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Has float32 products made in float32, and not in TF32 or bfloat16."""
    backends: Any = torch.backends
    settings = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        # The older switches must agree with those. Reading one raises if it does not.
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
