"""Runs Python under a mock of CUDA, in which PyTorch's host code runs and kernels do not.

    python tests/cuda_mock.py -m pytest --device cuda tests/cuda

The mock is compiled at its first use. docs/gpu.md says what it shows.
"""

import contextlib
import ctypes
import dataclasses
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent / "cuda" / "mock"
_count = getattr(ctypes.CDLL(None), "cuda_mock_count", None)
is_active = _count is not None


@dataclasses.dataclass
class Counts:
    """In the order of `Counter` in the mock's state.h."""

    launches: int = 0
    waits: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    bytes_on_side_streams: int = 0
    refused_allocations: int = 0
    modules: int = 0


@contextlib.contextmanager
def counting():
    """Yields the counts of what the body did, which are filled in when it ends."""
    _count.restype = ctypes.c_int64
    counts = Counts()
    before = {field.name: _count(i) for i, field in enumerate(dataclasses.fields(counts))}
    try:
        yield counts
    finally:
        for i, (name, start) in enumerate(before.items()):
            setattr(counts, name, _count(i) - start)


def include_folders():
    """The headers that come with PyTorch's build for CUDA 13. Nothing with any other build."""
    spec = importlib.util.find_spec("nvidia")
    roots = map(Path, spec.submodule_search_locations if spec else ())
    folders = [root / name / "include" for root in roots for name in ("cu13", "cudnn")]
    return folders if any((folder / "cublasLt.h").exists() for folder in folders) else []


def build():
    files, folders = sorted(SOURCES.iterdir()), include_folders()
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files)) + str(folders).encode())
    library = SOURCES.parents[2] / "build" / "cuda-mock" / digest.hexdigest()[:16] / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-fPIC", "-shared", f"-Wl,-soname,{library.name}"]
        flags += [f"-isystem{folder}" for folder in folders]
        sources = [file for file in files if file.suffix == ".cpp"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", partial], check=True)
        partial.replace(library)
    return library


if __name__ == "__main__":
    if not include_folders():
        print("Skipped: the CUDA mock needs PyTorch's build for CUDA 13 on Linux.")
        sys.exit()
    environment = os.environ | {"LD_PRELOAD": str(build())}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
