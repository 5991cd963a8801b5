"""A call runs under the default dtype of its own time, without a change to the process's."""

import pytest
import torch

import wholebatch as wb

ODD = 2**24 + 1  # float32 cannot hold it.

CALLS = {
    "div": lambda ids: ids / 3,
    "div by a tensor": lambda ids: ids / (ids + 2),
    "mul": lambda ids: ids * 0.1,
    "complex": lambda ids: ids * 0.1j,
    "sqrt": lambda ids: ids.sqrt(),
    "pow": lambda ids: 1.0000001**ids,
    "logsumexp": lambda ids: ids.logsumexp(1),
    "comparison": lambda ids: ids > ODD - 0.5,
    "linspace": lambda ids: torch.linspace(0, 1, 1 << 16).sum() + ids,
    "full": lambda ids: torch.full((1 << 16,), 0.1)[:3] + ids,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("then", "now"), [(torch.float64, torch.float32), (torch.float32, torch.float64)]
)
def test_a_call_keeps_the_default_dtype_of_its_time(name, then, now):
    ids = torch.arange(21).view(7, 3) + ODD
    torch.set_default_dtype(then)
    expected = CALLS[name](ids)
    with wb.budget(micro_batch=3):
        found = wb.keep(CALLS[name](wb.split(ids)))
        torch.set_default_dtype(now)
    assert found.dtype == expected.dtype
    tolerance = 4 * torch.finfo(then).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


def test_the_default_dtype_is_not_touched_while_a_call_runs():
    seen = set()

    def divide(keys, ids, divisor):
        seen.add(torch.get_default_dtype())
        return torch.ops.aten.div.Tensor.redispatch(keys.remove(key), ids, divisor)

    key = torch._C.DispatchKey.BackendSelect
    with torch.library._scoped_library("aten", "IMPL") as library:
        torch.set_default_dtype(torch.float64)
        with wb.budget(micro_batch=3):
            total = (wb.split(torch.arange(7)) / torch.tensor(2)).sum()
            torch.set_default_dtype(torch.float32)
            library.impl("div.Tensor", divide, "BackendSelect", with_keyset=True)
    assert total.dtype == torch.float64 and total.item() == 10.5
    assert seen == {torch.float32}
