"""Refuses to go on under another PyTorch than the extension was built for.

PyTorch's C++ interface changes with every release, so loading the extension would end in an
undefined symbol at best.
"""

import importlib.metadata
import sys

REBUILD = (
    "Rebuild it for the installed PyTorch, from a checkout of wholebatch:\n"
    "    pip install scikit-build-core\n"
    "    pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir ."
)


def _installed() -> str | None:
    if torch := sys.modules.get("torch"):
        return str(torch.__version__)
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def check() -> None:
    """Raises ImportError if another PyTorch is installed. It does not load PyTorch."""
    try:
        from ._built_for import TORCH_VERSION
    except ModuleNotFoundError:
        raise ImportError(f"wholebatch has not been built. {REBUILD}") from None
    installed = _installed() or TORCH_VERSION
    # The part after "+" names the accelerator, and the interface is the same for all of them.
    if TORCH_VERSION.partition("+")[0] != installed.partition("+")[0]:
        raise ImportError(
            f"wholebatch was built for PyTorch {TORCH_VERSION}, but {installed} is installed. "
            f"{REBUILD}"
        )
