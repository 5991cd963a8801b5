"""Refuses to go on under another PyTorch than the extension was built for.

PyTorch's C++ interface changes with every release, so loading the extension would end in an
undefined symbol at best.
"""

import torch

_REBUILD = (
    "Rebuild it for the installed PyTorch, from a checkout of wholebatch:\n"
    "    pip install scikit-build-core\n"
    "    pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir ."
)


def _check() -> None:
    try:
        from ._built_for import TORCH_VERSION
    except ModuleNotFoundError:
        raise ImportError(f"wholebatch has not been built. {_REBUILD}") from None
    # The part after "+" names the accelerator, and the interface is the same for all of them.
    if TORCH_VERSION.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"wholebatch was built for PyTorch {TORCH_VERSION}, but {torch.__version__} is "
            f"installed. {_REBUILD}"
        )
    try:
        from . import _C  # noqa: F401
    except ImportError as error:
        if "symbol" not in str(error).lower():
            raise
        raise ImportError(
            f"wholebatch was built for another build of PyTorch {TORCH_VERSION}. {_REBUILD}"
        ) from None


_check()
