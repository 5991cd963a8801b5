"""What `split` marks in objects that are no containers."""

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact, import_geometric


class Batch:
    def __init__(self, **members):
        vars(self).update(members)


class Slotted:
    __slots__ = ("mask", "tensors")


def rows_swept(batch, *tensors):
    """For each tensor, the rows of the batch along which a sum of it is cut."""
    found = []
    for tensor in tensors:
        with wb.budget(micro_batch=2) as run:
            assert wb.split(batch) is batch
            total = (tensor * 2).sum()
        assert total.shape == ()
        cut = [sweep for sweep in run.report.sweeps if "aten::sum" in sweep.cause]
        found.append(cut[0].rows if cut else None)
    return found


def test_the_tensors_with_the_commonest_length_are_the_batch():
    inner = Slotted()
    inner.tensors = torch.ones(6, 3)
    x, y, table = torch.ones(6, 4), torch.ones(6), torch.ones(9, 6)
    batch = Batch(x=x, more={"y": [y]}, table=table, inner=inner, name="", count=torch.tensor(1))
    batch.more["itself"] = [batch, batch.more]
    assert rows_swept(batch, x, y, inner.tensors, table) == [6, 6, 6, None]


def test_the_tensors_beside_an_object_give_the_length():
    x, a, b, c = torch.ones(5), torch.ones(7), torch.ones(7), torch.ones(5)
    assert rows_swept((x, Batch(a=a, b=b, c=c)), a, c) == [None, 5]


def test_nothing_in_an_object_is_an_error():
    class Odd:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise KeyError(name)

    x = torch.ones(5)
    batch = Batch(x=x, odd=Odd(), lazy=nn.UninitializedBuffer(), meta=torch.ones(5, device="meta"))
    batch.records = [{"label": row} for row in range(100_000)]
    assert rows_swept(batch, x) == [5]


def test_an_object_with_a_model_is_not_data():
    x, weights = torch.ones(5), torch.ones(5)
    assert rows_swept((x, Batch(model=nn.Linear(1, 1), weights=weights)), x, weights) == [5, None]


@pytest.mark.values
def test_a_graph_has_nodes_and_edges():
    data = import_geometric().data
    graphs = [data.Data(torch.ones(n, 2), torch.zeros(2, 3 * n).long()) for n in (3, 4)]
    batch = data.Batch.from_data_list(graphs)
    assert rows_swept(batch, batch.x, batch.edge_index) == [7, 21]
    mixed = data.HeteroData({"a": {"x": torch.ones(5, 2)}, "b": {"x": torch.ones(8, 2)}})
    assert rows_swept(mixed, mixed["a"].x, mixed["b"].x) == [5, 8]


@pytest.mark.values
def test_sparse_tensors_are_passed_over(float64):
    def step(layer, x, adjacency):
        x, adjacency = wb.split((x, adjacency))
        (adjacency @ layer(x)).square().sum().backward()

    adjacency = torch.randn(4, 9).relu().to_sparse()
    assert_exact(step, nn.Linear(3, 2), torch.randn(9, 3), adjacency, micro_batch=2, strict=True)
