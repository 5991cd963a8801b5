"""Loads PyTorch and then the engine for it. Everything that needs `_C` takes it from here."""

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torch

# PyTorch's meta kernels would import these at their first call. That is well over 100 MiB of
# modules, in the middle of the first block's budget. Building any optimizer imports the same ones.
import torch._dynamo
import torch.fx.experimental.symbolic_shapes

from . import _engines, _host_versions

_WAY_OUT = (
    "Compile one, which takes a C++20 compiler and a few minutes, once:\n"
    "    python -m wholebatch.build"
)


def _load(version: str) -> ModuleType:
    _host_versions.require("torch")
    file = _engines.find(version)
    if file is None:
        known = ", ".join(_engines.bundled()) or "none"
        raise ImportError(
            f"wholebatch has no engine for PyTorch {version}. It came with: {known}. {_WAY_OUT}"
        )
    spec = importlib.util.spec_from_file_location(f"{__package__}._C", file)
    assert spec is not None and spec.loader is not None
    try:
        engine = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(engine)
    except ImportError as error:
        raise ImportError(
            f"wholebatch's engine does not load with this build of PyTorch {version}: {error}\n"
            f"{_WAY_OUT}"
        ) from error
    return engine


if TYPE_CHECKING:
    from . import _C
else:
    _C = sys.modules[f"{__package__}._C"] = _load(str(torch.__version__))

__all__ = ["_C"]
