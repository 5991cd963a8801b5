"""Refuses a release of PyTorch, or of a host library, that is too old.

An adapter overrides methods of its host. A release that lacks one never calls the override, and
would run its steps without a budget. This module loads no library.
"""

import importlib.metadata
import re
import sys

#: By the name of the module. The extras in pyproject.toml have the same. PyTorch has no bound
#: there, so that pip never replaces the user's.
FLOORS = {
    "accelerate": "1.3",
    "jax": "0.10",
    "keras": "3.7",
    "lightning": "2.2",
    "pytorch_lightning": "2.2",
    "torch": "2.11",
    "transformers": "5",
}
#: Earlier releases call `jax.spmd_mode`, which no supported JAX has.
KERAS_ON_JAX = "3.10"


def _found(name: str) -> str | None:
    """The version that is loaded, or else the one that is installed."""
    if version := getattr(sys.modules.get(name), "__version__", None):
        return str(version)
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def release(version: str) -> tuple[int, ...]:
    """The leading numbers, so that a development build counts as the release that it leads to."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def require(*names: str, floor: str | None = None) -> None:
    """Raises ImportError if the library is too old. One that is not installed passes.

    Several names are those under which one library is published, and any of them will do. `floor`
    is for a use that needs more than `FLOORS` has.
    """
    floor = floor or FLOORS[names[0]]
    found = {name: version for name in names if (version := _found(name))}
    if not found or any(release(version) >= release(floor) for version in found.values()):
        return
    name, version = next(iter(found.items()))
    raise ImportError(
        f"wholebatch: {name} {version} is installed, and wholebatch needs {floor} or later. "
        f'Upgrade it: pip install --upgrade "{name}>={floor}"'
    )
