"""Optimizers for long runs and large batches."""

from ._accumulator import Accumulator
from ._ntasgd import NTASGD

__all__ = ["NTASGD", "Accumulator"]
