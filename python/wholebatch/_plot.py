"""The pictures of a report and of a watch."""

import itertools
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MIB = 1 << 20
_MOST_LABELS = 20
_LONGEST_LABEL = 90

#: A label and its bytes.
Bar = tuple[str, int]


@dataclass(frozen=True)
class Phase:
    cost: float
    held_bytes: int
    peak_bytes: int
    is_sweep: bool


def _new_figure(height: float = 4) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "wholebatch: plotting needs matplotlib. pip install matplotlib"
        ) from error
    return Figure(figsize=(9, height), layout="constrained")


def _shortened(label: str) -> str:
    """Takes out the middle, which is the start of a path."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"


def _draw_bars(axes: "Axes", title: str, bars: list[Bar]) -> None:
    axes.barh(range(len(bars)), [size / _MIB for _, size in bars], color="#c6dbef")
    for row, (label, _) in enumerate(bars):
        axes.text(
            0.01,
            row,
            _shortened(label),
            va="center",
            fontsize="small",
            transform=axes.get_yaxis_transform(),
            parse_math=False,
            usetex=False,
        )
    axes.set_title(title, fontsize="medium")
    axes.set(xlabel="MiB", yticks=[])
    axes.invert_yaxis()


def draw(
    path: str | os.PathLike[str],
    phases: list[Phase],
    budget_bytes: int,
    peak_bytes: int | None,
    parts: list[Bar],
    largest: list[Bar],
) -> None:
    """`parts` and `largest` are what is in memory at the predicted peak."""
    # A phase that takes no time to speak of can still hold the peak, so each gets some width.
    least = (sum(phase.cost for phase in phases) or 1) / (10 * max(len(phases), 10))
    widths = [phase.cost + least for phase in phases]
    edges = [100 * end / (sum(widths) or 1) for end in itertools.accumulate(widths, initial=0.0)]
    peaks = [phase.peak_bytes / _MIB for phase in phases]
    held = [phase.held_bytes / _MIB for phase in phases]

    if parts:
        figure = _new_figure(height=6.5)
        grid = figure.add_gridspec(2, 2, height_ratios=(2, 1), width_ratios=(1, 3))
        axes = figure.add_subplot(grid[0, :])
        _draw_bars(figure.add_subplot(grid[1, 0]), "at the predicted peak", parts)
        _draw_bars(figure.add_subplot(grid[1, 1]), "the largest tensors", largest)
    else:
        figure = _new_figure()
        axes = figure.subplots()
    if phases:
        axes.stairs(peaks, edges, fill=True, color="#9ecae1", label="work in progress")
        axes.stairs(held, edges, fill=True, color="#3182bd", label="whole and kept values")
    sweeps = [edges[i : i + 2] for i, phase in enumerate(phases) if phase.is_sweep]
    for number, (start, end) in enumerate(sweeps, 1):
        axes.axvline(start, color="black", linewidth=0.4)
        if end - start > 100 / (2 * _MOST_LABELS):
            axes.text(
                (start + end) / 2,
                1.01,
                str(number),
                ha="center",
                transform=axes.get_xaxis_transform(),
            )
    axes.axhline(budget_bytes / _MIB, color="#d62728", label="budget")
    if peak_bytes is not None:
        axes.axhline(peak_bytes / _MIB, color="black", linestyle=":", label="measured peak")
    axes.set_title("sweeps" if sweeps else "the batch fits", fontsize="medium", pad=16)
    axes.set(xlabel="% of the step, by the cost model", ylabel="MiB, as planned", xlim=(0, 100))
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def draw_curve(
    path: str | os.PathLike[str], samples: list[list[int]], marks: list[tuple[int, str]]
) -> None:
    """A sample is a step, then bytes of CPU tensors, of GPU tensors and of all else."""
    figure = _new_figure()
    axes = figure.subplots()
    steps = [sample[0] for sample in samples]
    for column, label in enumerate(("CPU tensors", "GPU tensors", "outside tensors"), 1):
        if any(values := [sample[column] / _MIB for sample in samples]) or column == 1:
            axes.plot(steps, values, label=label)
    for step, holder in marks:
        axes.axvline(step, color="#d62728", linestyle=":", label=f"found: {holder}")
    axes.set(xlabel="step", ylabel="MiB since the watch began")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
