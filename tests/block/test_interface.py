"""split, keep, wrap and plan on each kind of container, the docstrings, and the import."""

import collections
import dataclasses
import doctest
import sys
import types
from typing import NamedTuple

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_same, snapshot


class Pair(NamedTuple):
    x: torch.Tensor
    note: str


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    note: str = "text"


def batch_encoding(x):
    return pytest.importorskip("transformers").BatchEncoding({"x": x})


#: How to put a tensor into each container, and how to get it back.
CONTAINERS = {
    "tensor": (lambda x: x, lambda tree: tree),
    "tuple": (lambda x: (x, None, 3, torch.tensor(1.0)), lambda tree: tree[0]),
    "list": (lambda x: ["text", x], lambda tree: tree[1]),
    "namedtuple": (lambda x: Pair(x, "text"), lambda tree: tree.x),
    "dict": (lambda x: {"x": x, "names": ["a", "b"]}, lambda tree: tree["x"]),
    "ordered": (lambda x: collections.OrderedDict(x=x), lambda tree: tree["x"]),
    "default": (lambda x: collections.defaultdict(list, x=x), lambda tree: tree["x"]),
    "read-only": (lambda x: types.MappingProxyType({"x": x}), lambda tree: tree["x"]),
    "dataclass": (Record, lambda tree: tree.x),
    "structseq": (lambda x: torch.return_types.max((x, x)), lambda tree: tree.values),
    "nested": (lambda x: {"a": [Record(x)]}, lambda tree: tree["a"][0].x),
    "BatchEncoding": (batch_encoding, lambda tree: tree["x"]),
}
containers = pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)

MEMORY = "1MiB"


@pytest.fixture
def x(device):
    """Too large to be kept unasked under MEMORY."""
    return torch.randn(4000, 16, device=device)


def micro_batches(report):
    return {(sweep.rows, sweep.micro_batch) for sweep in report.sweeps}


@containers
def test_split_and_keep_reach_into_containers(pack, unpack, x):
    batch = pack(x)
    with wb.budget(MEMORY, micro_batch=500) as run:
        assert wb.split(batch) is batch
        out = pack(unpack(batch) * 2)
        assert wb.keep(out) is out
    assert torch.equal(unpack(out), x * 2)
    assert micro_batches(run.report) == {(4000, 500)}


@containers
def test_keep_on_a_device_gives_the_same_kind_of_container(pack, unpack, x):
    with wb.budget(MEMORY):
        out = pack(wb.split(x) * 2)
        moved = wb.keep(out, "cpu")
    assert type(moved) is type(out)
    assert torch.equal(unpack(moved), x.cpu() * 2)


@containers
def test_wrap_splits_arguments_and_keeps_what_is_returned(pack, unpack, x):
    def double(batch):
        return pack(unpack(batch) * 2)

    wrapped = wb.wrap(double, MEMORY, micro_batch=500)
    assert wrapped.report is None and wrapped.__name__ == "double"
    assert torch.equal(unpack(wrapped(pack(x))), x * 2)
    assert torch.equal(unpack(wrapped(batch=pack(x))), x * 2)
    assert micro_batches(wrapped.report) == {(4000, 500)}
    planned = wb.plan(double, pack(x), memory=MEMORY, micro_batch=500)
    assert micro_batches(planned) == {(4000, 500)}


def test_keep_takes_a_modules_parameters(x):
    layer = nn.Module()
    with wb.budget(MEMORY):
        layer._parameters["fast"] = wb.split(x) * 2  # As meta-learning libraries do.
        wb.keep(layer)
    assert torch.equal(layer.fast, x * 2)


def test_outside_a_block_split_and_keep_return_their_argument(x):
    batch = {"x": x}
    assert wb.split(batch) is batch and wb.keep(batch) is batch


def test_one_block_may_split_batches_of_different_sizes(device):
    a, b = torch.randn(9, 3, device=device), torch.randn(3, 5, device=device)
    with wb.budget(micro_batch=2) as run:
        total = wb.split(a).tanh().sum() + wb.split(b, -1).tanh().sum()
    torch.testing.assert_close(total, a.tanh().sum() + b.tanh().sum())
    assert {sweep.rows for sweep in run.report.sweeps} == {9, 5}


def test_a_tensor_made_in_the_block_can_be_split(device):
    with wb.budget(MEMORY):
        counts = wb.split(torch.ones(100_000, 1, device=device))
        total = (counts @ torch.ones(1, 64, device=device)).sum()
    assert total == 6_400_000


@pytest.mark.parametrize("in_dims", [(1, None), [1, None, 0], {"x": 1, "table": None}])
def test_in_dims_go_by_position_or_by_name(in_dims, device):
    def step(x, table, y):
        return (table @ x * y).sum()

    x, table, y = (torch.randn(shape, device=device) for shape in [(3, 8), (5, 3), (8,)])
    wrapped = wb.wrap(step, in_dims=in_dims, micro_batch=2)
    torch.testing.assert_close(wrapped(x, y=y, table=table), step(x, table, y))
    assert micro_batches(wrapped.report) == {(8, 2)}


@pytest.mark.parametrize(
    ("in_dims", "match"),
    [((0,), "1 entries for 2"), ({"z": 1}, r"names \['z'\]"), (0, "y has 3 rows.*x has 4000")],
)
def test_wrong_in_dims_are_named(in_dims, match, x):
    with pytest.raises(ValueError, match=match):
        wb.wrap(lambda x, y: None, in_dims=in_dims)(x, x[:3])


def test_wrap_decorates_a_method(x):
    class Doubler:
        @wb.wrap
        def double(self, x):
            return x * 2

    assert torch.equal(Doubler().double(x), x * 2)


def test_wrap_without_a_function_shows_the_call():
    with pytest.raises(TypeError, match=r'wrap\(step, "2GiB"\)'):
        wb.wrap("2GiB")


def test_plan_changes_nothing_and_foretells_the_run(x):
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(), nn.BatchNorm1d(64)).to(x.device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).tanh().mean().backward()
        optimizer.step()

    before = snapshot(model=model, seed=torch.get_rng_state())
    planned = wb.plan(step, x, memory="3MiB")
    assert_same(snapshot(model=model, seed=torch.get_rng_state()), before, tolerance=0)
    assert not optimizer.state
    wrapped = wb.wrap(step, "3MiB")
    wrapped(x)
    assert wrapped.report.sweeps == planned.sweeps


@pytest.mark.cpu
@pytest.mark.parametrize("module", ["wholebatch", "wholebatch._budget", "wholebatch._wrap"])
def test_the_examples_in_the_docstrings_hold(module):
    failed, attempted = doctest.testmod(sys.modules[module])
    assert attempted > 0 and failed == 0
