"""PyTorch's wrappers of a parallel model, in a block. All use of their internals is in here.

A wrapper communicates from hooks, at moments when a block has computed nothing yet. So while a
block is open, `patches` sends the few methods that do so to the block's `Wrappers` instead.
"""

from . import patches
from .wrappers import Wrappers

__all__ = ["Wrappers", "patches"]
