"""The rules of JAX's primitives, a module for each family. Importing one registers it."""

from . import calls, collectives, indexing, loops, movement, pointwise, products, random, reductions

__all__ = [
    "calls",
    "collectives",
    "indexing",
    "loops",
    "movement",
    "pointwise",
    "products",
    "random",
    "reductions",
]
