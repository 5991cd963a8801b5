"""Says where the engines are, and which of them serves a version of PyTorch.

An engine is the extension `_C`, compiled for one PyTorch. The package holds each of its own in
`_engines/<version>`, and `python -m wholebatch.build` puts others into a cache. This module loads
neither PyTorch nor an engine.
"""

import hashlib
import os
import re
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from . import __path__ as _package_folders
from ._host_versions import release

FILE_NAME = f"_C{EXTENSION_SUFFIXES[0]}"


def _in_package(name: str) -> Path:
    """An editable install keeps what was built apart from the Python files."""
    paths = [Path(folder, name) for folder in _package_folders]
    if found := next((path for path in paths if path.is_dir()), None):
        return found
    raise ImportError(
        f"wholebatch has not been built in {paths[0].parent}. Install it from its checkout: "
        "pip install ."
    )


def sources() -> Path:
    """The CMake project that the package was built from."""
    return _in_package("_source")


def interface(version: str) -> str:
    """Names the C++ interface of a PyTorch. Versions with the same name can share an engine.

    Patch releases and accelerators leave the interface as it is. Each nightly build and each build
    from source has its own.
    """
    final = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return final[1] if final else version


def bundled() -> dict[str, Path]:
    """The package's own engines by interface, oldest first."""
    files = _in_package("_engines").glob(f"*/{FILE_NAME}")
    ordered = sorted(files, key=lambda file: release(file.parent.name))
    return {interface(file.parent.name): file for file in ordered}


def _cache(version: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "wholebatch", f"torch-{version}").absolute()


def place_in_cache(version: str) -> Path:
    """Where an engine goes that is compiled from this package's sources, and from no others."""
    root, digest = sources(), hashlib.sha256()
    for file in sorted(root.rglob("*")):
        if file.is_file():
            digest.update(file.read_bytes())
    return _cache(version) / digest.hexdigest()[:16] / FILE_NAME


def find(version: str) -> Path | None:
    """The engine for this PyTorch. One in the cache was built for just that, and comes first."""
    if os.path.isdir(_cache(version)) and os.path.isfile(cached := place_in_cache(version)):
        return cached
    return bundled().get(interface(version))
