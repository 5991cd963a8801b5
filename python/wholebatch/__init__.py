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
from . import meta
from ._budget import budget, empty_cache, keep, split
from ._errors import BudgetError
from ._report import Report
from ._wrap import plan, wrap

__all__ = [
    "BudgetError",
    "Report",
    "budget",
    "empty_cache",
    "keep",
    "meta",
    "plan",
    "split",
    "wrap",
]
