"""Pathfinder: whether a dashed path joins the two marks in a picture.

The generator puts the ends of two paths on the corners of a square, and marks two corners that are
next to each other. The paths are drawn before the label is chosen, and the marks are always one
side apart. So neither the paths nor the marks alone say anything about the label.

A point is a complex number, in pixels.
"""

import cmath
import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .files import Labelled, find
from .pictures import read_picture, side_of
from .task import Sample, Split, Task, hold_out

Curve = NDArray[np.complex128]

SIZES = {"train": 160_000, "val": 20_000, "test": 20_000}
SMALLEST_SIDE = 8
INK, MARK = 128, 255
#: The least distance between two curves, so that no pixel of one touches the other.
GAP = 2.9
DASH, PERIOD = 2, 4
PIXELS_FOR_A_DISTRACTOR = 200


def _curve(rng: random.Random, start: complex, end: complex, bend: float) -> Curve:
    """A cubic Bezier curve, whose control points stray by up to `bend` times its span."""
    span = end - start
    a, b = (start + span * complex(along, rng.uniform(-bend, bend)) for along in (1 / 3, 2 / 3))
    t = np.linspace(0, 1, 2 + int(4 * abs(span)))
    return start * (1 - t) ** 3 + 3 * t * (1 - t) * (a * (1 - t) + b * t) + end * t**3


def _fits(curve: Curve, others: list[Curve], side: int) -> bool:
    coordinates = curve.view(np.float64)
    is_inside = coordinates.min() >= 0 and coordinates.max() <= side - 1
    return bool(is_inside) and all(abs(curve[:, None] - each).min() >= GAP for each in others)


def _point(rng: random.Random, side: int, margin: float = 0) -> complex:
    return complex(*(rng.uniform(margin, side - 1 - margin) for _ in range(2)))


def draw_curves(rng: random.Random, side: int) -> list[Curve]:
    """Two paths along opposite sides of a square, and then the distractors."""
    turn = cmath.rect(side / 8**0.5, rng.uniform(0, 2 * cmath.pi))
    centre = _point(rng, side, margin=max(abs(turn.real), abs(turn.imag)) + 0.01)
    a, b, c, d = (centre + turn * 1j**quarter for quarter in range(4))
    # The square is never drawn again, or its place would tell which of its sides have the paths.
    while True:
        curves = [_curve(rng, *ends, bend=min(1, side / 32)) for ends in ((a, b), (c, d))]
        if _fits(curves[0], [], side) and _fits(curves[1], curves[:1], side):
            break
    wanted = side**2 // PIXELS_FOR_A_DISTRACTOR
    for _ in range(10 * wanted):
        start = _point(rng, side)
        curve = _curve(rng, start, start + cmath.rect(8, rng.uniform(0, 2 * cmath.pi)), 0.5)
        if len(curves) < 2 + wanted and _fits(curve, curves, side):
            curves.append(curve)
    return curves


def draw(rng: random.Random, side: int) -> Sample:
    curves = draw_curves(rng, side)
    picture = np.zeros((side, side), np.uint8)
    for curve in curves:
        travelled = np.abs(np.diff(curve, prepend=curve[0])).cumsum() + rng.uniform(0, PERIOD)
        inked = curve[travelled % PERIOD < DASH].round()
        picture[inked.imag.astype(int), inked.real.astype(int)] = INK
    corners = [curves[0][0], curves[0][-1], curves[1][0], curves[1][-1]]
    first = rng.randrange(4)
    y, x = np.ogrid[:side, :side]
    for corner in (corners[first], corners[(first + 1) % 4]):
        picture[abs(x + 1j * y - corner.round()) <= side / 22] = MARK
    return [picture.tobytes()], int(first % 2 == 0)


def _released(folder: Path) -> list[Labelled]:
    """Despite their names, the files in metadata are text: folder, file, number, label and more."""
    found = []
    for path in sorted(folder.glob("metadata/[!.]*.npy")):
        for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
            match line.split():
                case [place, name, _, "0" | "1" as label, *_]:
                    if (folder / place / name).stat().st_size:  # The release has an empty one.
                        found.append((folder / place / name, int(label)))
                case [_, *_]:
                    raise ValueError(f"{path}, line {number}: expected a picture and its label")
    if not found:
        raise ValueError(f"{folder / 'metadata'} names no pictures")
    return found


def pathfinder(length: int, root: Path | None = None) -> Task:
    """From the benchmark's hard pictures, from the folder of another level, or generated."""
    if (side := side_of(length)) < SMALLEST_SIDE:
        raise ValueError(f"Pathfinder needs a --length of {SMALLEST_SIDE**2} or more")
    if root is None:
        splits = [Split.generated(*each, lambda rng: draw(rng, side)) for each in SIZES.items()]
        return Task(256, 2, length, *splits)
    hard = "curv_contour_length_14"
    folder = root if (root / "metadata").is_dir() else find(root, f"pathfinder{side}/{hard}")
    if not (folder := folder or next(root.glob(hard), None)):
        raise ValueError(f"{root} holds neither metadata nor pathfinder{side}/{hard}")

    def read(file: Labelled) -> Sample:
        return [read_picture(file[0], side)], file[1]

    return Task(256, 2, length, *(Split.of(part, read) for part in hold_out(_released(folder), 2)))
