"""Loads what PyTorch's meta kernels would import at their first call.

That is well over 100 MiB of modules, which would otherwise arrive in the middle of the first
block's budget. Building any optimizer imports the same ones.
"""

import torch._dynamo
import torch.fx.experimental.symbolic_shapes  # noqa: F401
