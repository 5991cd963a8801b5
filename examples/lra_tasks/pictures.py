"""The class of a grey picture, which is read as one sequence of pixels."""

import gzip
import math
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .files import class_folders, find
from .task import Split, Task, hold_out

#: Pictures of shape [count, height, width], and their labels.
Pictures = tuple[NDArray[np.uint8], Sequence[int]]

GREY = np.array([0.2989, 0.587, 0.114])


def side_of(length: int) -> int:
    if (side := math.isqrt(length)) ** 2 != length:
        raise ValueError(f"an image needs a --length that is a square, such as {side**2}")
    return side


def read_picture(path: Path, side: int) -> bytes:
    from PIL import Image

    with Image.open(path) as picture:
        return picture.convert("L").resize((side, side)).tobytes()


def _read_idx(path: Path, rank: int) -> NDArray[np.uint8]:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if data[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(f"it does not hold bytes in {rank} dimensions")
        shape = np.frombuffer(data, ">u4", count=rank, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole IDX file: {error}") from None


def _idx_pictures(root: Path, prefix: str) -> Pictures | None:
    pictures, labels = (find(root, f"{prefix}-{part}?idx*") for part in ("images", "labels"))
    if not pictures or not labels:
        return None
    return _read_idx(pictures, 3), _read_idx(labels, 1).tolist()


class _ArraysOnly(pickle.Unpickler):
    """A pickle may name any function, and CIFAR-10 needs only NumPy's."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if (module.replace("._core", ".core"), name) == ("numpy.core.multiarray", "_reconstruct"):
            return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _read_cifar(path: Path) -> Pictures:
    try:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            colours, labels = records[:, 1:], records[:, 0].tolist()
        else:
            with path.open("rb") as file:
                saved = _ArraysOnly(file, encoding="bytes").load()
            colours, labels = saved[b"data"], saved[b"labels"]
        grey = np.einsum("nchw,c->nhw", colours.reshape(-1, 3, 32, 32), GREY)
    except (ValueError, TypeError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is not a whole batch of CIFAR-10: {error}") from None
    return grey.round().astype(np.uint8), labels


def _cifar(first: Path) -> tuple[Pictures, Pictures]:
    paths = [first.with_stem(f"data_batch_{number}") for number in range(1, 6)]
    pictures, labels = zip(*map(_read_cifar, paths), strict=True)
    training = np.concatenate(pictures), [label for each in labels for label in each]
    return training, _read_cifar(first.with_stem("test_batch"))


def _stripes(side: int) -> Pictures:
    """Noisy waves that run in one of four directions."""
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=1024)
    angle = (labels * np.pi / 4)[:, None, None]
    y, x = np.mgrid[:side, :side]
    wave = np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 2 * np.pi, angle.shape))
    pictures = 128 + 80 * wave + rng.normal(0, 20, wave.shape)
    return pictures.clip(0, 255).astype(np.uint8), labels.tolist()


def _from_arrays(training: Pictures, test: Pictures | None) -> Task:
    def split(source: Pictures, indices: Sequence[int]) -> Split:
        pictures, labels = source
        if len(pictures) != len(labels) or not labels:
            raise ValueError(f"--data has {len(pictures)} pictures and {len(labels)} labels")
        return Split.of(indices, lambda index: ([pictures[index].tobytes()], labels[index]))

    parts = hold_out(range(len(training[1])), 1 if test else 2)
    splits = [split(training, indices) for indices in parts]
    if test:
        splits.append(split(test, range(len(test[1]))))
    return Task(256, max(training[1]) + 1, training[0][0].size, *splits)


def _from_folders(root: Path, side: int) -> Task:
    from PIL import Image

    known = Image.registered_extensions()
    count, parts = class_folders(root, lambda path: path.suffix.lower() in known)
    samples = [[([read_picture(path, side)], label) for path, label in part] for part in parts]
    return Task(256, count, side**2, *(Split(len(each), each.__getitem__) for each in samples))


def image(length: int, root: Path | None = None) -> Task:
    """From CIFAR-10 or IDX files, which keep their size, from class folders, or generated."""
    side = side_of(length)
    if root is None:
        return _from_arrays(_stripes(side), None)
    if first := find(root, "data_batch_1.bin") or find(root, "data_batch_1"):
        return _from_arrays(*_cifar(first))
    if training := _idx_pictures(root, "train"):
        return _from_arrays(training, _idx_pictures(root, "t10k"))
    return _from_folders(root, side)
