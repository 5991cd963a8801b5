import json
import os
from dataclasses import dataclass, field

from ._plot import Phase, draw


@dataclass(frozen=True)
class Sweep:
    """One pass along an `axis` of `rows`, `micro_batch` at a time, inside `depth` other sweeps."""

    rows: int
    micro_batch: int
    cause: str
    axis: str = "batch"
    depth: int = 0


@dataclass(frozen=True)
class LargeTensor:
    """A tensor as it is held, and the operator that made it, with the user's line."""

    bytes: int
    shape: list[int]
    cause: str


@dataclass(frozen=True)
class Breakdown:
    """What is in memory at the predicted peak. docs/reference.md describes the fields."""

    gradient_bytes: int = 0
    accumulator_bytes: int = 0
    activation_bytes: int = 0
    weight_copy_bytes: int = 0
    workspace_bytes: int = 0
    graph_bytes: int = 0
    earlier_bytes: int = 0
    largest: list[LargeTensor] = field(default_factory=list)


@dataclass(frozen=True)
class WholeOp:
    """An operator that took a split tensor whole, `count` times, at the user's line `where`."""

    name: str
    where: str
    count: int


@dataclass(frozen=True)
class WholeValue:
    """`count` large values of one shape and line that were not cut into pieces, and why."""

    bytes: int
    shape: list[int]
    cause: str
    reason: str
    count: int


@dataclass(frozen=True, repr=False)
class Report:
    """What a block did. It prints as a table. docs/reference.md describes the fields."""

    device: str
    is_estimate: bool
    budget_bytes: int
    peak_bytes: int
    predicted_bytes: int
    unsplit_bytes: int
    graph_bytes: int
    spilled_bytes: int
    recompute_ratio: float
    counter_draws: int
    collectives: int
    collective_bytes: int
    whole_ops: list[WholeOp]
    sweeps: list[Sweep]
    _phases: list[Phase] = field(compare=False)
    _json: str = field(compare=False)
    _table: str = field(compare=False)
    breakdown: Breakdown = field(default_factory=Breakdown)
    whole_values: list[WholeValue] = field(default_factory=list)

    def to_json(self) -> str:
        """The fields as a JSON object, with the format's `version`."""
        return self._json

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws memory over the step into an image file, with the sweeps and the budget marked.

        Below that are the parts of the predicted peak, and its largest tensors. Needs matplotlib.
        The format follows the file's extension.
        """
        peak = self.breakdown
        parts = {
            "gradients and results": peak.gradient_bytes,
            "accumulators": peak.accumulator_bytes,
            "activations": peak.activation_bytes,
            "copies of weights": peak.weight_copy_bytes,
            "workspace": peak.workspace_bytes,
            "graph": peak.graph_bytes,
            "made earlier": peak.earlier_bytes,
        }
        draw(
            path,
            self._phases,
            self.budget_bytes,
            None if self.is_estimate else self.peak_bytes,
            [(name, size) for name, size in parts.items() if size > 0],
            [(f"{tensor.shape} from {tensor.cause}", tensor.bytes) for tensor in peak.largest],
        )

    def __repr__(self) -> str:
        return self._table


def report_of(text: str, table: str) -> Report:
    """The report that the engine wrote as JSON and as a table."""
    fields = json.loads(text)
    del fields["version"]
    fields["recompute_ratio"] = float(fields["recompute_ratio"])
    fields["whole_ops"] = [WholeOp(**op) for op in fields["whole_ops"]]
    fields["whole_values"] = [WholeValue(**value) for value in fields.get("whole_values", [])]
    fields["sweeps"] = [Sweep(**sweep) for sweep in fields["sweeps"]]
    fields["_phases"] = [Phase(**phase) for phase in fields.pop("phases")]
    parts = fields.pop("breakdown", {})
    largest = [LargeTensor(**tensor) for tensor in parts.pop("largest", [])]
    fields["breakdown"] = Breakdown(**parts, largest=largest)
    return Report(**fields, _json=text, _table=table)
