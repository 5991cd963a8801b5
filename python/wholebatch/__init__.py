"""Run an unchanged full-batch PyTorch step inside a memory budget, with the full-batch result.

>>> import torch, wholebatch as wb
>>> model, x = torch.nn.Linear(8, 2), torch.randn(1000, 8)
>>> with wb.budget("1MiB") as run:
...     model(wb.split(x)).square().mean().backward()
>>> run.report.peak_bytes <= 1 << 20
True
"""

from . import _torch_version  # noqa: F401  (must come before anything loads the extension)

# isort: split
from . import _preload, meta  # noqa: F401
from ._budget import budget, empty_cache, keep, split
from ._check import check_rule
from ._errors import BudgetError
from ._report import Report
from ._rules import register_rule
from ._verify import verify
from ._wrap import plan, wrap

__all__ = [
    "BudgetError",
    "Report",
    "budget",
    "check_rule",
    "empty_cache",
    "keep",
    "meta",
    "plan",
    "register_rule",
    "split",
    "verify",
    "wrap",
]
