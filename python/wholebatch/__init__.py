"""Run an unchanged full-batch PyTorch step inside a memory budget, with the full-batch result.

>>> import torch, wholebatch as wb
>>> model, x = torch.nn.Linear(8, 2), torch.randn(1000, 8)
>>> with wb.budget("1MiB") as run:
...     model(wb.split(x)).square().mean().backward()
>>> run.report.peak_bytes <= 1 << 20
True
"""

import importlib
import sys
from typing import TYPE_CHECKING

from ._errors import BudgetError
from ._report import Report

if TYPE_CHECKING:
    from . import distributed, meta, nn, optim
    from . import jax as jax
    from . import keras as keras
    from . import lightning as lightning
    from . import transformers as transformers
    from ._budget import budget, empty_cache, keep, split
    from ._check import check_rule
    from ._rules import register_rule
    from ._verify import verify
    from ._watch import Finding, watch
    from ._wrap import plan, wrap

__all__ = [
    "BudgetError",
    "Finding",
    "Report",
    "budget",
    "check_rule",
    "distributed",
    "empty_cache",
    "keep",
    "meta",
    "nn",
    "optim",
    "plan",
    "register_rule",
    "split",
    "verify",
    "watch",
    "wrap",
]

# What needs PyTorch or another framework is imported at its first use, so that a program loads
# only the frameworks that it runs on.
_HOMES = {
    "Finding": "_watch",
    "budget": "_budget",
    "check_rule": "_check",
    "empty_cache": "_budget",
    "keep": "_budget",
    "plan": "_wrap",
    "register_rule": "_rules",
    "split": "_budget",
    "verify": "_verify",
    "watch": "_watch",
    "wrap": "_wrap",
}
_SUBMODULES = {
    "distributed",
    "jax",
    "keras",
    "lightning",
    "meta",
    "nn",
    "optim",
    "transformers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})


if "torch" in sys.modules:
    importlib.import_module(f"{__name__}._budget")
