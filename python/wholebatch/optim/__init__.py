"""Optimizers for long runs and large batches."""

from ._ntasgd import NTASGD

__all__ = ["NTASGD"]
