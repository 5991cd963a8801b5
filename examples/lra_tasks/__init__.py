"""The tasks, flags and training loop that lra.py and lra_flax.py share. It loads no framework."""

from .documents import retrieval, text
from .expressions import WORDS, listops
from .flags import parse
from .paths import pathfinder
from .pictures import image
from .positions import fixed_positions
from .task import PADDING, Batch, Task
from .training import Arrays, train

__all__ = [
    "PADDING",
    "WORDS",
    "Arrays",
    "Batch",
    "Task",
    "fixed_positions",
    "image",
    "listops",
    "parse",
    "pathfinder",
    "retrieval",
    "text",
    "train",
]
