"""The operators that only CUDA has. Under the mock these show errors, shapes and strides."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import wholebatch as wb
from support import assert_exact, assert_same, random_plans, run_step

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:wholebatch. under a budget")]

#: Half precision rounds each result to 11 or 8 bits, and several results lie on each path.
HALF_TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 4e-2}
FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
RNNS = {
    "lstm": lambda: nn.LSTM(8, 16, 2, batch_first=True),
    "projected": lambda: nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True, proj_size=8),
    "gru": lambda: nn.GRU(8, 16, 2, batch_first=True, bias=False),
    "relu": lambda: nn.RNN(8, 16, nonlinearity="relu", batch_first=True),
}


@contextlib.contextmanager
def kernels_called():
    """Yields the names of the operators that ran, which are filled in when the body ends."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.update(event.name.removeprefix("aten::") for event in profile.events())


def squares(model, x, autocast=None):
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        y = model(wb.split(x))
    y = y[0] if isinstance(y, tuple) else y
    (y.float() if autocast else y).square().mean().backward()
    return y


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", RNNS)
def test_an_rnn_goes_through_cudnn_a_micro_batch_at_a_time(name, dtype):
    model, x = RNNS[name]().to(dtype), torch.randn(11, 5, 8, dtype=dtype, requires_grad=True)
    assert_exact(squares, model, x, micro_batch=4, strict=True)
    with kernels_called() as names:
        run_step(squares, model, x, micro_batch=4)
    assert "_cudnn_rnn_backward" in names and not any("fused" in name for name in names)


@pytest.mark.parametrize("dtype", HALF_TOLERANCE)
@pytest.mark.parametrize("name", RNNS)
def test_an_rnn_runs_under_autocast(name, dtype):
    options = {"tolerance": HALF_TOLERANCE[dtype], "micro_batch": 4, "strict": True}
    assert_exact(squares, RNNS[name](), torch.randn(11, 5, 8), dtype, **options)


@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_an_rnn_reads_weights_that_the_block_has_updated(autocast):
    def step(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            squares(model, x, autocast)
            optimizer.step()

    tolerance = HALF_TOLERANCE.get(autocast)
    assert_exact(step, RNNS["lstm"](), torch.randn(11, 5, 8), tolerance=tolerance, micro_batch=4)


def test_an_rnn_has_the_same_dropout_under_any_budget(float64):
    model, x = nn.LSTM(8, 16, 3, batch_first=True, dropout=0.3), torch.randn(11, 5, 8)
    assert_same(*(run_step(squares, model, x, micro_batch=n, strict=True)[0] for n in (4, 11)))


def test_packed_sequences_are_cut_by_sequences(float64):
    def step(model, x):
        packed = nn.utils.rnn.pack_padded_sequence(wb.split(x), [5, 4, 4, 2], batch_first=True)
        model(packed)[0].data.square().sum().backward()

    assert_exact(step, RNNS["lstm"](), torch.randn(4, 5, 8), micro_batch=2, strict=True)


def attend(q, k, v, kernel, **options):
    with sdpa_kernel(FUSED[kernel]):
        heads = (x.transpose(1, 2) for x in wb.split((q, k, v)))
        out = F.scaled_dot_product_attention(*heads, **options)
    merged = out.transpose(1, 2).view(*q.shape[:2], -1)
    (merged.float() * torch.linspace(-1, 1, merged.size(-1))).sum().backward()
    return merged


def heads(dtype):
    return [torch.randn(7, 192, 4, 64, dtype=dtype, requires_grad=True) for _ in "qkv"]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", HALF_TOLERANCE)
@pytest.mark.parametrize("kernel", FUSED)
def test_fused_attention_gives_the_result_of_the_whole_batch(kernel, dtype, is_causal):
    def step(*qkv):
        return attend(*qkv, kernel, is_causal=is_causal)

    assert_exact(step, *heads(dtype), tolerance=HALF_TOLERANCE[dtype], micro_batch=3, strict=True)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kernel", FUSED)
def test_attention_with_dropout_keeps_its_strides_and_its_mask(kernel, is_causal):
    def step(*qkv):
        return attend(*qkv, kernel, is_causal=is_causal, dropout_p=0.25)

    qkv = heads(torch.float16)
    runs = [run_step(step, *qkv, micro_batch=n, strict=True)[0] for n in (3, 7)]
    assert_same(*runs, HALF_TOLERANCE[torch.float16])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_batch_norm_takes_the_halves_of_aten(dtype, memory_format):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh())
    model = model.to(dtype, memory_format=memory_format)
    x = torch.randn(11, 3, 9, 9, dtype=dtype).contiguous(memory_format=memory_format)
    assert_exact(squares, model, x, micro_batch=4, strict=True)
    with kernels_called() as names:
        run_step(squares, model, x, micro_batch=4)
    assert {"batch_norm_elemt", "batch_norm_backward_reduce", "batch_norm_backward_elemt"} <= names


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALF_TOLERANCE])
def test_a_sum_of_many_rows_is_that_of_pytorch(dtype):
    def step(x):
        return wb.split(x).sum((0, 1)), x.sum(0, keepdim=True)

    x = torch.rand(2500, 2, 96, dtype=dtype)
    assert_exact(step, x, tolerance=HALF_TOLERANCE.get(dtype), micro_batch=1200, strict=True)


@pytest.mark.values
def test_seeding_repeats_a_mask_and_each_draw_has_its_own():
    def step(x):
        return F.dropout(wb.split(x)), F.dropout(x)

    x = torch.ones(64, 4096)
    first, again, other = (run_step(step, x, seed=s, micro_batch=9)[0] for s in (0, 0, 1))
    assert_same(first, again, 0)
    for path, mask in (("result.0", other["result.0"]), ("result.1", first["result.0"])):
        assert (first[path] == mask).float().mean().item() == pytest.approx(0.5, abs=0.01)


def test_the_gradient_of_an_embedding_repeats():
    model, ids = nn.Embedding(5, 64), torch.randint(5, (64, 512))
    with kernels_called() as names:
        first, second = (run_step(squares, model, ids, micro_batch=9)[0] for _ in range(2))
    assert "index_add_" not in names
    assert_same(first, second, 0)


def test_a_write_by_pointer_does_not_change_what_was_read_before():
    class Pointer:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__

    x, scale, zeros = (
        torch.tensor(v, device="cpu").cuda() for v in ([1.0] * 4, [2.0] * 4, [0.0] * 4)
    )
    with wb.budget(micro_batch=2):
        before = wb.keep(scale.clone()), wb.keep(wb.split(x) * scale)
        pointer = Pointer(scale)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch.as_tensor(pointer, device="cuda").copy_(zeros)
    assert before[0].tolist() == [2.0] * 4 and scale.tolist() == [0.0] * 4


@pytest.mark.parametrize("pinned", [False, True])
def test_a_batch_on_the_host_is_moved_a_micro_batch_at_a_time(float64, pinned):
    def step(model):
        return squares(lambda rows: model(rows.to("cuda", non_blocking=True)), x)

    x = torch.randn(4099, 512, device="cpu", pin_memory=pinned)
    model = nn.Sequential(nn.Linear(512, 256), nn.BatchNorm1d(256), nn.Tanh())
    assert_exact(step, model, micro_batch=500, strict=True)


def test_spills_to_the_host_come_back_as_they_left(float64):
    def step(model, x):
        model(wb.split(x)).square().mean().backward()

    model = nn.Sequential(
        *(m for _ in range(6) for m in (nn.Linear(512, 512), nn.BatchNorm1d(512)))
    )
    spilled = []
    for seed in range(8):
        with random_plans(seed):
            spilled.append(
                assert_exact(step, model, torch.randn(2048, 512), spill="host").spilled_bytes
            )
    assert any(spilled)


def test_a_group_of_one_process_gives_the_plain_result(float64, one_process):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())

    def step(model, x):
        squares(model, x)

    assert_exact(step, model, torch.randn(11, 4), micro_batch=4, batch_across=one_process)
