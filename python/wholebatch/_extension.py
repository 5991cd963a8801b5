"""Loads PyTorch and then the extension. Everything that needs `_C` takes it from here."""

import torch

# PyTorch's meta kernels would import these at their first call. That is well over 100 MiB of
# modules, in the middle of the first block's budget. Building any optimizer imports the same ones.
import torch._dynamo
import torch.fx.experimental.symbolic_shapes

from . import _torch_version

_torch_version.check()
try:
    from . import _C
except ImportError as error:
    if error.path is None or error.name == __package__:  # It is missing, and did not fail to load.
        raise
    raise ImportError(
        f"wholebatch was built for another build of PyTorch {torch.__version__}. "
        f"{_torch_version.REBUILD}"
    ) from error

__all__ = ["_C"]
