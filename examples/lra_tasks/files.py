"""Finds and reads the files that --data names."""

import codecs
from collections.abc import Callable
from pathlib import Path

from .task import Sample, Split, hold_out

#: A file, and the number of its class.
Labelled = tuple[Path, int]


def find(root: Path, pattern: str) -> Path | None:
    """Looks in `root` and two levels below, so that the whole of a download may be named."""
    found = (path for depth in range(3) for path in sorted(root.glob("*/" * depth + pattern)))
    return next(found, None)


def table(path: Path, read: Callable[[list[bytes]], Sample], header: bytes = b"") -> Split:
    """A sample for each line of tab-separated fields. All are checked now, and none is held."""

    def fields(line: bytes) -> list[bytes]:
        return line.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\t")

    offsets, offset = [], 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if b"\0" in line[:4] or b"\r" in line.rstrip():
                    raise ValueError("save the file in UTF-8, with Unix or Windows line ends")
                if b"\t".join(fields(line)) not in (b"", header):
                    read(fields(line))
                    offsets.append(offset)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            offset += len(line)
    if not offsets:
        raise ValueError(f"{path} has no samples")

    def read_at(offset: int) -> Sample:
        with path.open("rb") as file:
            file.seek(offset)
            return read(fields(file.readline()))

    return Split.of(offsets, read_at)


def _classes(root: Path, is_wanted: Callable[[Path], bool]) -> dict[str, list[Path]]:
    def is_shown(path: Path) -> bool:
        return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)

    classes = {
        folder.name: files
        for folder in sorted(root.iterdir())
        if (
            files := [
                f for f in sorted(folder.rglob("*")) if f.is_file() and is_shown(f) and is_wanted(f)
            ]
        )
    }
    classes.pop("unsup", None)  # IMDb's reviews without a label.
    if len(classes) < 2:
        raise ValueError(f"{root} must hold a folder of files for each class, and two at least")
    return classes


def class_folders(
    root: Path, is_wanted: Callable[[Path], bool] = lambda _: True
) -> tuple[int, list[list[Labelled]]]:
    """The number of classes, and the files of the three splits.

    Folders named train, test and val are kept as they are. A tenth of each class is held out for a
    split that has none.
    """
    has_splits = (root / "train").is_dir() and (root / "test").is_dir()
    classes = _classes(root / "train" if has_splits else root, is_wanted)
    splits: dict[str, list[Labelled]] = {"train": [], "val": [], "test": []}
    given = [name for name in ("val", "test") if has_splits and (root / name).is_dir()]
    for name in given:
        for kind, files in _classes(root / name, is_wanted).items():
            if kind not in classes:
                raise ValueError(f"{root / name} has the class {kind}, which train lacks")
            splits[name] += [(file, list(classes).index(kind)) for file in files]
    rest = [name for name in splits if name not in given]
    for label, files in enumerate(classes.values()):
        for name, held in zip(rest, hold_out(files, len(rest) - 1), strict=True):
            splits[name] += [(file, label) for file in held]
    return len(classes), list(splits.values())
