"""Fixed vectors that tell a model where a token is."""

import math

import numpy as np
from numpy.typing import NDArray


def fixed_positions(kind: str, length: int, width: int) -> NDArray[np.float64]:
    """A vector for the learnt token in front, and one for each of `length` others.

    "sinusoid" has waves along the sequence. "grid" takes the sequence for a square picture, and has
    waves along its rows, its columns and its diagonals.
    """
    waves = -(-width // 2)
    if kind == "sinusoid":
        angles = np.arange(length + 1)[:, None] / 10_000 ** np.linspace(0, 1, waves)
    else:
        y, x = np.divmod(np.arange(-1, length)[:, None], side := math.isqrt(length))
        frequency, eighth = np.divmod(np.arange(waves), 4)
        along = x * np.cos(eighth * np.pi / 4) + y * np.sin(eighth * np.pi / 4)
        angles = along * (frequency + 1) * np.pi / side
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)[:, :width]
