"""Changes that send no operator, or that only a kernel makes: versions, sizes and rebindings."""

import copy
import ctypes

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, snapshot

pytestmark = pytest.mark.usefixtures("float64")

LIBRARY = torch.library.Library("unseen", "DEF")
LIBRARY.define("halve(Tensor(a!) x) -> ()")


@torch.library.impl(LIBRARY, "halve", "CompositeExplicitAutograd")
def halve(x):
    x.mul_(0.5)


WRITES = {
    "scalar": lambda t: torch._foreach_mul_([t], 2),
    "list": lambda t: torch._foreach_add_([t], [t.cos()]),
    "unary": lambda t: torch._foreach_zero_([t]),
    "twice listed": lambda t: torch._foreach_mul_([t, t], 2),
    "copy": lambda t: torch._foreach_copy_([t], [t.cos()]),
    "foreign": torch.ops.unseen.halve,
}


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).to(device)


@pytest.fixture
def x(device):
    return torch.randn(10, 4, device=device)


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("target", ["weight", "activation"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_saved_tensor_fails_backward(write, target, enabled, model, x):
    if x.is_cuda and not enabled:
        pytest.skip("PyTorch's own unary list operators count no write on CUDA")
    match = "modified by an inplace operation"
    with pytest.raises(RuntimeError, match=match), wb.budget(micro_batch=3, enabled=enabled):
        hidden = model[:3](wb.split(x))
        loss = model[3](hidden).sum()
        with torch.no_grad():
            write(model[3].weight if target == "weight" else hidden)
        loss.backward()


def test_a_list_operator_on_a_view_is_differentiated(x):
    def step(x):
        view = (wb.split(x) + 0).view(-1)
        torch._foreach_mul_([view], 2)
        view.square().sum().backward()
        return view._version

    assert_exact(step, x.requires_grad_(), micro_batch=3)


def test_a_list_operator_works_on_inference_tensors(x):
    def step(x):
        with torch.inference_mode():
            doubled = wb.split(x) * 2
            torch._foreach_add_([doubled], 1)
            return doubled.sum()

    assert_exact(step, x, micro_batch=3)


def refill(tensor, storage, values, between=0):
    size = storage.nbytes()
    storage.resize_(between)
    storage.resize_(size)
    tensor.data.copy_(values)


@pytest.mark.parametrize("between", [0, 8, 4096])
@pytest.mark.parametrize("is_updated", [False, True])
def test_a_storage_may_be_freed_and_refilled(between, is_updated, model, x):
    def step(model, x):
        weight = model[0].weight
        storage = weight.untyped_storage()
        if is_updated:
            weight.data.add_(wb.split(x).mean())
        loss = model(wb.split(x)).square().sum()
        refill(weight, storage, weight.detach() * 2, between)
        (loss + model(x).sum()).backward()

    assert_exact(step, model, x, micro_batch=3)


def test_weights_may_be_loaded_only_while_they_are_used(model, x):
    def step(model, x):
        weight = model[3].weight
        values, size = weight.detach().clone(), weight.untyped_storage().nbytes()
        loss = model(wb.split(x)).square().sum()
        for use in (loss.backward, lambda: None):
            weight.untyped_storage().resize_(0)
            weight.untyped_storage().resize_(size)
            weight.data.copy_(values)
            use()

    assert_exact(step, model, x, micro_batch=3)


@pytest.mark.parametrize("refills", [False, True])
def test_a_failed_block_gives_a_freed_storage_back(refills, model, x):
    weight, before = model[0].weight, snapshot(model=model)
    storage = weight.untyped_storage()
    with pytest.raises(KeyError), wb.budget():
        weight.data[0].zero_()
        model(wb.split(x)).sum().backward()
        refill(weight, storage, torch.ones_like(weight)) if refills else storage.resize_(0)
        raise KeyError
    assert_same(snapshot(model=model), before, tolerance=0)


def test_a_failed_block_frees_a_storage_that_it_filled(device):
    weight = torch.ones(4, device=device)
    weight.untyped_storage().resize_(0)
    with pytest.raises(KeyError), wb.budget():
        weight.untyped_storage().resize_(32)
        weight.fill_(2)
        raise KeyError
    assert weight.untyped_storage().nbytes() == 0


@pytest.mark.cpu
@pytest.mark.parametrize(
    "address_of", [torch.Tensor.data_ptr, lambda t: t.untyped_storage().data_ptr()]
)
@pytest.mark.parametrize("is_taken_first", [False, True])
def test_a_write_by_address_is_noticed(address_of, is_taken_first):
    weight = torch.ones(4)
    with pytest.raises(RuntimeError, match="overwritten before it was used"), wb.budget():
        address = address_of(weight) if is_taken_first else None
        wb.keep((wb.split(torch.ones(10, 4)) * weight).sum())
        ctypes.memset(address or address_of(weight), 0, 8)


CONVERSIONS = {
    "float": nn.Module.float,
    "there and back": lambda model: model.half().double(),
    "meta": lambda model: model.to("meta"),
    "empty": lambda model: model.to_empty(device="cpu"),
    "assign": lambda model: model.load_state_dict(
        {name: value * 2 for name, value in model.state_dict().items()}, assign=True
    ),
}


@pytest.fixture(params=[False, True], ids=["set_data", "overwrite"])
def conversion_style(request):
    torch.__future__.set_overwrite_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_overwrite_module_params_on_conversion(False)


@pytest.mark.usefixtures("conversion_style")
@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_failed_block_undoes_a_conversion(convert, model, x):
    model(x).sum().backward()
    before, members = snapshot(model=model), [*model.parameters(), *model.buffers()]
    with pytest.raises(KeyError), wb.budget():
        model(wb.split(x)).sum().backward()
        convert(model)
        raise KeyError
    assert_same(snapshot(model=model), before, tolerance=0)
    assert list(map(id, (*model.parameters(), *model.buffers()))) == list(map(id, members))


@pytest.mark.usefixtures("conversion_style")
def test_a_conversion_in_a_block_that_ends_well_stays(model, x):
    def step(model, x):
        model(wb.split(x)).square().sum().backward()
        model.float()

    assert_exact(step, model, x, micro_batch=3)


def test_a_failed_block_undoes_loading_an_optimizer(model, x):
    optimizer = torch.optim.Adam(model.parameters())
    states = []
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
        states.append(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(KeyError), wb.budget():
        optimizer.load_state_dict(states[0])
        raise KeyError
    assert_same(snapshot(state=optimizer.state_dict()), snapshot(state=states[1]), tolerance=0)


@pytest.mark.parametrize("replace", [nn.Module.register_buffer, setattr])
def test_a_failed_block_restores_a_deleted_member(replace, model, x):
    before, mean = snapshot(model=model), model[1].running_mean
    with pytest.raises(KeyError), wb.budget():
        del model[1].running_mean
        replace(model[1], "running_mean", model[0](wb.split(x)).mean(0).detach())
        raise KeyError
    assert model[1].running_mean is mean
    assert_same(snapshot(model=model), before, tolerance=0)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda tensor: tensor.mul_(2)])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_failed_block_restores_a_sparse_tensor(layout, write):
    blocks = (2, 2) if layout.startswith("b") else None
    sparse = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    with pytest.raises(KeyError), wb.budget():
        write(sparse)
        raise KeyError
    assert torch.equal(sparse.to_dense(), torch.eye(4))
