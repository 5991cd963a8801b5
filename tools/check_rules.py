"""Checks every rule and lowering against plain PyTorch, on PyTorch's OpInfo samples and our own.

    python tools/check_rules.py [--quick] [--seed N] [--dtype float32] [--libtorch] [name ...]

Each sample runs in float64 with one dimension after another as the batch, in uneven pieces,
forward, backward and double backward. The ATen calls that it makes are then checked alone, which
splits a backward operator along dimensions that its forward never would. Both are repeated on
permuted and channels-last operands, and results must have PyTorch's strides as well as its values.
Operators whose pieces overlap are also cut in space, on those samples and on longer ones.

Importing the OpInfos changes PyTorch's global state, so this runs in a process of its own.
"""

import argparse
import collections
import contextlib
import importlib.util
import itertools
import json
import random
import sys
import unittest
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import rule_samples
import space_samples
import torch
from operator_table import operators_by_entry, overload_named
from torch.utils._python_dispatch import TorchDispatchMode

from wholebatch import _C, _trees
from wholebatch._check import Axis, Case, Outcome

#: Their results are uninitialised memory.
UNINITIALISED = ("empty", "new_empty", "resize")
#: They pass their backward something that has no meaning alone.
OPAQUE = ("_ctc_loss", "_embedding_bag", "mkldnn_rnn_layer")
#: Their kernels read by pointer, whatever the strides.
NEED_THEIR_STRIDES = (
    "flash_attention",
    "adaptive_max_pool3d_backward",
    "fractional_max_pool2d_backward",
    "fractional_max_pool3d_backward",
)
if torch.__version__ < "2.14":
    NEED_THEIR_STRIDES += ("native_group_norm_backward",)
SKIPPED = (*UNINITIALISED, "jiterator")  # That needs a GPU.
#: They fail by themselves when the batch changes the order of sums, with no rule at fault: a
#: singular vector of a repeated value is arbitrary, and so is the rank of a singular matrix.
ILL_CONDITIONED = {"svd_lowrank", "pca_lowrank", "linalg.pinv.singular"}
SLIDING = {name for name, use in _C.table_entries() if use == "halo"}
#: The (tensor, dimension) that holds the batch, where that is not the first of the first.
BATCH_AXES = {
    "nn.functional.ctc_loss": (0, 1),
    "nn.functional.embedding": (1, 0),
    "nn.functional.embedding_bag": (1, 0),
    "nn.functional.multi_head_attention_forward": (0, 1),
}

COMMON_METHODS = """
    __getitem__ gather index_add index_copy index_fill index_put index_reduce index_select
    masked_fill masked_scatter masked_select narrow scatter scatter_add scatter_reduce select
    select_scatter slice_scatter take_along_dim where
    kthvalue median mode nanmedian sort topk
    cummax cummin cumprod cumsum cumulative_trapezoid diff logcumsumexp
    amax amin aminmax linalg.vector_norm logsumexp max mean min nanmean nanquantile nansum norm
    prod quantile std std_mean sum var var_mean
    addbmm addmm addmv addr baddbmm bmm cdist cross dot einsum inner kron matmul mm mv outer
    tensordot
    cat chunk constant_pad_nd diag_embed diagonal expand flatten flip movedim permute repeat
    repeat_interleave reshape roll rot90 split stack tile tril triu unbind unfold
"""


@dataclass(frozen=True)
class Effort:
    samples: int  #: Of one OpInfo.
    axes: int  #: Of one sample.
    calls: int  #: Of one ATen overload.
    layouts: int  #: Of one sample or call.
    spaces: int  #: Random calls of one operator that is cut in space.


QUICK = Effort(samples=1, axes=3, calls=2, layouts=2, spaces=2)
FULL = Effort(samples=16, axes=8, calls=24, layouts=4, spaces=16)


class CallLog(TorchDispatchMode):
    """Collects the calls of operators that have an entry of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Case] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        entry = _C.table_entry_of(func)
        if entry not in ("", "pointwise") and not entry.startswith(UNINITIALISED + OPAQUE):
            self.calls.append(Case(func, *_trees.map_tensors(torch.Tensor.detach, (args, kwargs))))
        return func(*args, **kwargs)


@dataclass
class Checker:
    effort: Effort
    seed: int
    dtype: torch.dtype
    checks: int = 0
    failures: list[str] = field(default_factory=list)
    used: set[tuple[str, str]] = field(default_factory=set)
    #: For each entry that counts for coverage, the operators that keep it from being split.
    lacking: dict[str, list[str]] = field(default_factory=dict)
    calls: collections.defaultdict = field(default_factory=lambda: collections.defaultdict(set))

    def check(
        self, name: str, case: Case, order: int, axis: Axis, halos: bool = False
    ) -> Outcome | None:
        self.checks += 1
        try:
            outcome = case.check(order, axis, strides=case.reference is None, halos=halos)
        except Exception as error:
            shown = _trees.map_tensors(lambda tensor: tensor.shape, (case.args, case.kwargs))
            self.failures.append(f"{name}{shown}, {axis}, order {order}: {error!s:.400}")
            return None
        self.used |= {(_C.table_entry_of(overload_named(op)), use) for op, use in outcome.uses}
        return outcome

    def check_calls_of(self, case: Case, order: int, rng: random.Random) -> None:
        with CallLog() as log:
            case.run_plain(order)
        for call in log.calls:
            seen = self.calls[call.function]
            shapes = tuple(tensor.shape for tensor in call.tensors())
            axes, merged = list(call.axes()), list(call.axes(merged=True))
            if axes and shapes not in seen and len(seen) < self.effort.calls:
                seen.add(shapes)
                for axis in axes + rng.sample(merged, min(2, len(merged))):
                    self.check(str(call.function), call, 0, axis)
                for axis in axes if _C.table_entry_of(call.function) in SLIDING else ():
                    self.check(str(call.function), call, 0, axis, halos=True)
                self.check_layouts(str(call.function), call, rng, highest_order=0)

    def check_layouts(self, name: str, case: Case, rng: random.Random, highest_order: int) -> None:
        for variant in itertools.islice(layouts_of(name, case, rng), self.effort.layouts):
            variant.highest_order = highest_order
            with contextlib.suppress(RuntimeError):  # PyTorch itself refuses it.
                order = min(variant.orders()[0], highest_order)
                self.check(name, variant, order, rng.choice(list(variant.axes())))

    def check_own(self, name: str, case: Case) -> None:
        # A call that a CPU can run only by its lowering needs the batch in its input.
        axes = [axis for axis in case.axes() if case.reference is None or axis.tensor == 0]
        for order in case.orders():
            for axis in axes[: 3 * self.effort.axes]:
                self.check(name, case, order, axis)

    def check_space(self, name: str, case: Case, axis: Axis) -> None:
        for order in case.orders():
            outcome = self.check(name, case, order, axis, halos=True)
            if outcome and outcome.whole_ops and order < 2:
                self.failures.append(f"{name}, {axis}: {outcome.whole_ops} ran whole")

    def check_opinfo(self, info) -> None:
        name = info.full_name
        rng = random.Random(f"{self.seed} {name}")
        cases = list(cases_of(info, self.dtype, rng))
        pointwise = type(info).__name__.endswith("UfuncInfo")
        for case in cases[: 1 + self.effort.samples // 8 if pointwise else self.effort.samples]:
            orders = case.orders()
            axes = [*case.axes(), *case.axes(merged=True)]
            for i, axis in enumerate(rng.sample(axes, min(len(axes), self.effort.axes))):
                self.check(name, case, orders[-1 - i % len(orders)], axis)
            self.check_layouts(name, case, rng, highest_order=1)
            if info.inplace_variant is not None and isinstance(case.args[0], torch.Tensor):
                variant = Case(partial(in_place, info), case.args, case.kwargs)
                with contextlib.suppress(RuntimeError):  # PyTorch itself refuses it.
                    self.check(name, variant, variant.orders()[0], rng.choice(list(case.axes())))
            self.check_calls_of(case, orders[0], rng)
        if counts_for_coverage(info) and cases:
            self.lacking[name] = self.find_lacking(name, rule_samples.batched(name) + cases)

    def find_lacking(self, name: str, cases: list[Case]) -> list[str]:
        """Nothing if some sample splits along the batch of its input, in both directions."""
        whole_ops = {"no sample has a batch"}
        for case in cases[:12]:
            for axis in case.axes():
                if (axis.tensor, axis.dim) == BATCH_AXES.get(name, (0, 0)):
                    outcome = self.check(name, case, case.orders()[0], axis)
                    whole_ops = outcome.whole_ops if outcome else {"a check failed"}
            if not whole_ops:
                break
        return sorted(whole_ops)


def counts_for_coverage(info) -> bool:
    is_common = info.name.startswith("nn.functional.") or info.name in COMMON_METHODS.split()
    return is_common and info.supports_autograd


def in_place(info, tensor: torch.Tensor, *args, **kwargs) -> torch.Tensor:
    return info.inplace_variant(tensor.clone(), *args, **kwargs)


def reversed_dims(rank: int) -> list[int]:
    return list(range(rank))[::-1]


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1] if rank > 2 else list(range(rank))


def reordered(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """A copy that has these dimensions from the outermost to the innermost in memory."""
    copy = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor.detach())
    return copy.requires_grad_(tensor.requires_grad)


def layouts_of(name: str, case: Case, rng: random.Random) -> Iterator[Case]:
    """The same call with other strides: first for all of its tensors, and then for one."""
    tensors = case.tensors()
    if any(word in name for word in NEED_THEIR_STRIDES) or any(
        tensor.layout != torch.strided for tensor in tensors
    ):
        return
    for chosen in (tensors, [rng.choice(tensors)])[: len(tensors)]:
        for order in (reversed_dims, channels_last):
            copies = {id(x): reordered(x, order(x.dim())) for x in chosen}
            if any(copies[id(x)].stride() != x.stride() for x in chosen):
                swap = partial(lambda copies, x: copies.get(id(x), x), copies)
                yield Case(case.function, *_trees.map_tensors(swap, (case.args, case.kwargs)))


def cases_of(info, preferred: torch.dtype, rng: random.Random) -> Iterator[Case]:
    """The samples in random order, but those with more dimensions to split first."""
    device = torch.get_default_device().type
    dtypes = info.supported_dtypes(device)
    dtype = next((d for d in (preferred, torch.complex128, torch.long) if d in dtypes), None)
    if dtype is None or info.name.startswith(SKIPPED) or info.full_name in ILL_CONDITIONED:
        return
    torch.default_generator.manual_seed(rng.getrandbits(32))
    wants_grad = info.supports_autograd and dtype != torch.long
    samples = info.sample_inputs_func(info, device, dtype, wants_grad)
    cases = [
        Case(info.op, (sample.input, *sample.args), sample.kwargs)
        for sample in itertools.islice(samples, 200)
    ]
    rng.shuffle(cases)
    breadth = {id(case): min(3, sum(axis.tensor == 0 for axis in case.axes())) for case in cases}
    cases.sort(key=lambda case: -breadth[id(case)])
    yield from (case for case in cases if any(case.axes()) and is_small(case))


def is_small(case: Case) -> bool:
    return sum(tensor.numel() for tensor in case.tensors()) < 20_000


def survey(effort: Effort, seed: int, dtype: torch.dtype, names: list[str], shard: range) -> dict:
    if importlib.util.find_spec("expecttest") is None:  # The OpInfos import it for its base class.
        sys.modules["expecttest"] = unittest
    from torch.testing._internal.common_methods_invocations import op_db

    def is_wanted(name: str) -> bool:
        is_named = not names or any(wanted in name for wanted in names)
        return is_named and zlib.crc32(name.encode()) in shard

    checker = Checker(effort, seed, dtype)
    for info in op_db:
        if is_wanted(info.full_name):
            checker.check_opinfo(info)
    torch.default_generator.manual_seed(seed)
    for name, case in rule_samples.cases():
        if is_wanted(name):
            checker.check_own(name, case)
    for name, case, axis in space_samples.cases(seed, effort.spaces):
        if is_wanted(name):
            checker.check_space(name, case, axis)
    reachable = operators_by_entry()
    entries = set() if names or shard.step > 1 else _C.table_entries()
    return {
        "checks": checker.checks,
        "failures": checker.failures,
        "entries": len(entries),
        "unexercised": sorted(
            f"{use} of {name}" for name, use in entries - checker.used if name in reachable
        ),
        "unreachable": sorted({name for name, _ in entries} - reachable.keys()),
        "lacking": checker.lacking,
    }


def show(summary: dict) -> None:
    for failure in summary["failures"]:
        print("FAILED", failure)
    for entry in summary["unexercised"]:
        print("NOT EXERCISED", entry)
    for group, is_functional in (("nn.functional entries", True), ("tensor methods", False)):
        lacking = {
            n: ops for n, ops in summary["lacking"].items() if n.startswith("nn.") == is_functional
        }
        missing = {name: ops for name, ops in lacking.items() if ops}
        print(f"{len(lacking) - len(missing)} of {len(lacking)} {group} split along the batch")
        for name, ops in missing.items():
            print(f"  {name}: {', '.join(ops)}")
    checks, entries, failed = summary["checks"], summary["entries"], len(summary["failures"])
    print(f"{checks} checks of {entries} rules, lowerings, expansions and halos, {failed} failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="check only the samples whose names contain these")
    parser.add_argument("--quick", action="store_true", help="fewer samples and dimensions")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float64", help="of the OpInfo samples")
    parser.add_argument("--libtorch", action="store_true", help="without Python's meta kernels")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shard", default="0/1", help="I/N takes part I of N parts of the samples")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.libtorch:
        torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    effort = QUICK if options.quick else FULL
    if options.device != "cpu":
        torch.set_default_device(options.device)
        torch.backends.cudnn.allow_tf32 = False
    part, parts = map(int, options.shard.split("/"))
    shard = range(part, 1 << 32, parts)
    summary = survey(effort, options.seed, getattr(torch, options.dtype), options.names, shard)
    if options.json:
        print(json.dumps(summary))
    else:
        show(summary)
    return 1 if summary["failures"] or summary["unexercised"] else 0


if __name__ == "__main__":
    sys.exit(main())
