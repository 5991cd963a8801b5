"""Every alias sees every write, and a late read sees what was there when it was recorded."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*quantize")]

# Each case gets `x`, a split [7, 4], and `w`, a real [4, 4].


def input_overwritten_after_use(x, w):
    first = x @ w
    x.mul_(2)
    w.add_(1)
    return first, x @ w


def weight_rebound_and_then_written(x, w):
    first = x @ w
    w.data = w + 1
    w.mul_(2)
    return first, x @ w


def empty_write(x, w):
    first = x @ w
    w[:0].add_(x.sum())
    return first


def overlapping_writes_to_a_real_tensor(x, w):
    w[0] = x.sum(0)
    w[:, 1] += x.mean(0)
    w[3].fill_(2)
    w.view(-1)[2:6].mul_(x[0])
    return w.t() @ x.t()


def rows_written_one_at_a_time(x, w):
    out = torch.zeros(7, 4, device=x.device)
    for row in range(7):
        out[row] = x[row] @ w + out[row - 1]
    return out


def copies_part_ways(x, w):
    hidden = x @ w
    first, second = hidden.clone(), hidden.clone()
    first.add_(1)
    return hidden, first, second, hidden.clone()


def read_and_then_written(x, w):
    total = (x @ w).sum(0)
    scaled = x * total
    seen = total.tolist()
    total.numpy(force=True)
    total.zero_()
    return seen, scaled, total


def shape_changed_in_place(x, w):
    hidden = x @ w
    alias = hidden.view(-1)
    hidden.t_().unsqueeze_(0).mul_(2)
    hidden.squeeze_().as_strided_((7, 2), (4, 2), 1).add_(1)
    return hidden, alias


def shrunk_and_grown(x, w):
    hidden = x @ w
    before = hidden + 1
    hidden.resize_(3, 4).mul_(2)
    hidden.resize_(9, 4)[7:].fill_(5)
    return before, hidden


def input_grown_after_use(x, w):
    first = x @ w
    w.resize_(500, 4).fill_(3)
    return first


def storage_replaced(x, w):
    first = x @ w
    w.set_(x.t() @ x)
    other = torch.empty(0, device=x.device).set_(first.untyped_storage(), 4, (6, 4))
    other.add_(1)
    (x * 2).set_()
    return first, other, x @ w


def out_arguments(x, w):
    fresh, index = torch.empty(0, device=x.device), torch.empty(0, device=x.device).long()
    torch.mm(x, w, out=fresh)
    torch.sum(fresh, 0, out=w[1])
    torch.add(x, fresh, out=x)
    return fresh, torch.max(x, 1, out=(torch.empty_like(x[:, 0]), index))[0], index


def out_of_another_dtype(x, w):
    return torch.add(x.float(), 1, out=torch.empty_like(x))


def out_emptied_for_reuse(x, w):
    first, alias = x @ w, w.view(-1)
    torch.ones(4, 4, out=w.resize_(0))
    second = x @ w
    torch.sum(x, 0, out=w.resize_(0))
    return first, second, alias


def out_with_the_strides_of_its_input(x, w):
    out = torch.empty(28, device=x.device)
    torch.add(x.t(), 1, out=out[:0])
    return out


def out_lists(x, w):
    pieces = [torch.empty(7, 2, device=x.device) for _ in range(2)]
    torch.split_copy(x @ w, 2, 1, out=pieces)
    return pieces


def tensor_listed_twice(x, w):
    total = x.sum(0)
    torch._foreach_mul_([w[0], w[0]], total[0])
    return total


def conjugate_views(x, w):
    numbers = torch.view_as_complex((x @ w).view(7, 2, 2))
    numbers.conj()[:, 0].mul_(1j)
    numbers.conj().imag.add_(1)
    return numbers, numbers.conj() * numbers, torch.tensor(numbers.conj().tolist())


def one_operand_twice_at_once(x, w):
    hidden = x @ w
    return torch.equal(hidden, hidden), hidden[hidden > 0]


def expanded_target(x, w):
    total = x.sum(0)
    total.expand(3, 4).fill_(2)
    return total


def tensors_as_numbers(x, w):
    total, best = x.sum(0), x[:, 0].argmax()
    return torch.tensor([total[0], total[1]]), list(range(7))[best], x[best], x[: best + 1]


def callbacks_by_element(x, w):
    return (x @ w).cpu().apply_(abs), x.cpu() + 0


def deep_copies(x, w):
    hidden = x @ w
    w[0] += x.sum(0)
    copies = copy.deepcopy([hidden, hidden[2:], w, x, nn.Parameter(hidden)])
    copies[0].add_(1)
    return hidden, copies


def shallow_copies(x, w):
    hidden = x @ w
    copy.copy(hidden).add_(1)
    return hidden


def copies_on_write(x, w):
    snapshot = w._lazy_clone()
    w[0] += x.sum(0)
    return snapshot


def pickles(x, w):
    w[0] += x.sum(0)
    stored = pickle.dumps([x @ w, w, x])
    torch.save([x @ w, x], file := io.BytesIO())
    w.zero_()
    return pickle.loads(stored), torch.load(io.BytesIO(file.getvalue()))


def sparse_values(x, w):
    total = x.sum(0)
    scaled = x * total
    index = torch.arange(4, device=x.device)[None]
    sparse = torch.sparse_coo_tensor(index, total, (5,), check_invariants=False)
    sparse._values().mul_(x.mean())
    before = x * sparse._values()
    sparse.mul_(2)
    return scaled, before, sparse


def quantized(x, w):
    return torch.quantize_per_tensor((x @ w).float(), 0.1, 0, torch.qint8).dequantize()


def error_caught_inside_the_block(x, w):
    hidden = x @ w
    with pytest.raises(RuntimeError):
        hidden.add_(torch.ones(5, device=x.device))
    with pytest.raises(RuntimeError):
        hidden @ hidden
    with pytest.raises(RuntimeError):
        hidden.item()
    return hidden * 2


def many_short_lived_tensors(x, w):
    for _ in range(100):
        x = (x @ w).tanh() + torch.ones(4, device=x.device)
        w[0, 0] = x.mean()
    return x


# These go through NumPy, so they run on the CPU.


def array_sees_later_writes(x, w):
    hidden = x @ w
    array = hidden.numpy()
    hidden.add_(x)
    return array.tolist(), np.array([hidden.sum(), hidden.mean()]).tolist()


def tensor_sees_writes_to_its_array(x, w):
    hidden = x @ w
    hidden.numpy()[0] = 1
    return hidden * 2


def array_written_through_a_passing_tensor(x, w):
    array = np.zeros((7, 4))
    torch.from_numpy(array).copy_(x @ w)
    return torch.from_numpy(array) + 1


def memory_under_two_tensors(x, w):
    twin = torch.from_dlpack(w)
    twin[0] = x.sum(0)
    seen = w.tolist()
    twin[1] = x.mean(0)
    return seen, w + 1


def moved_to_shared_memory(x, w):
    first = x @ w
    return first, (first * 2).share_memory_(), x.share_memory_() + 1


CASES = [
    input_overwritten_after_use,
    weight_rebound_and_then_written,
    empty_write,
    overlapping_writes_to_a_real_tensor,
    rows_written_one_at_a_time,
    copies_part_ways,
    read_and_then_written,
    shape_changed_in_place,
    shrunk_and_grown,
    input_grown_after_use,
    storage_replaced,
    out_arguments,
    out_of_another_dtype,
    out_emptied_for_reuse,
    out_with_the_strides_of_its_input,
    out_lists,
    tensor_listed_twice,
    conjugate_views,
    one_operand_twice_at_once,
    expanded_target,
    tensors_as_numbers,
    callbacks_by_element,
    deep_copies,
    shallow_copies,
    copies_on_write,
    pickles,
    sparse_values,
    quantized,
    error_caught_inside_the_block,
    many_short_lived_tensors,
]
CPU_CASES = [
    array_sees_later_writes,
    tensor_sees_writes_to_its_array,
    array_written_through_a_passing_tensor,
    memory_under_two_tensors,
    moved_to_shared_memory,
]


def operands(case, device):
    device = "cpu" if case in CPU_CASES else device
    return torch.randn(7, 4, device=device), torch.randn(4, 4, device=device) / 2


@pytest.mark.parametrize("case", CASES + CPU_CASES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_aliases_behave_as_in_plain_pytorch(case, mode, device):
    with mode():
        assert_exact(lambda x, w: case(wb.split(x), w), *operands(case, device), micro_batch=3)


@pytest.mark.parametrize("case", CASES + CPU_CASES)
def test_a_failure_undoes_it(case, device):
    x, w = operands(case, device)
    before = x.clone(), w.clone()
    with pytest.raises(ZeroDivisionError), wb.budget(micro_batch=3):
        case(wb.split(x), w)
        _ = 1 / 0
    torch.testing.assert_close((x, w), before, rtol=0, atol=0)


def test_a_write_reaches_an_array_whose_tensor_is_gone():
    x, array = torch.randn(7, 4), np.zeros((9, 4))
    with wb.budget(micro_batch=3):
        torch.from_numpy(array[2:]).copy_(wb.split(x) * 2)
    assert array.tolist() == [[0] * 4] * 2 + (x * 2).tolist()


def test_changing_metadata_computes_nothing(device):
    x = torch.ones(4000, 1, device=device)
    with wb.budget("1MiB"):
        wide = wb.split(x).expand(-1, 100) * 2
        wide.resize_(4000, 10, 10).transpose_(1, 2)
        total = x.new_empty(0).set_(wide).sum()
        shape = wide.to("meta").shape
    assert total == 800_000 and shape == (4000, 10, 10)


OVERLAPPING = {
    "row": lambda h: h.sub_(h[0]),
    "shift": lambda h: h[1:].copy_(h[:-1]),
    "transpose": lambda h: h[:4].add_(h[:4].T),
    "permutation": lambda h: h.index_put_([torch.arange(7).flip(0)], h),
    "out": lambda h: torch.add(h[:-1], 1, out=h[1:]),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_a_write_over_its_own_operand_is_refused(name):
    for enabled in (False, True):
        with pytest.raises(RuntimeError, match="single memory"), wb.budget(enabled=enabled):
            OVERLAPPING[name](wb.split(torch.randn(7, 4)) * 2)


@pytest.mark.cpu
def test_a_write_to_overlapping_windows_is_made_for_each():
    def step(x):
        hidden = wb.split(x) * 2
        hidden.unfold(1, 2, 1).add_(1)
        return hidden

    assert_exact(step, torch.randn(7, 4), micro_batch=3)


def test_a_sparse_tensor_sees_a_write_to_its_values():
    values, x = torch.ones(4), torch.randn(7, 4)
    diagonal = torch.sparse_coo_tensor(torch.arange(4).repeat(2, 1), values, check_invariants=False)
    with wb.budget(micro_batch=3):
        values.copy_(wb.split(x).sum(0))
        product = diagonal @ torch.ones(4, 1)
    torch.testing.assert_close(product[:, 0], x.sum(0))


def test_a_pending_tensor_goes_through_dlpack():
    assert_exact(lambda x: torch.from_dlpack(wb.split(x) * 2).sum(), torch.randn(7, 4))


def test_a_rebound_view_is_not_changed_by_a_write_to_its_old_base():
    def step(x, base, other):
        view = base[1]
        view.data = other
        total = (wb.split(x) * view).sum()
        base.add_(1)
        return total

    assert_exact(step, torch.randn(7, 4), torch.randn(2, 4), torch.randn(4), micro_batch=3)
