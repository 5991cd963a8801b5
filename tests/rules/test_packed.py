"""Packed sequences, which run padded and are cut by sequences."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import wholebatch as wb
from support import assert_exact, assert_same, plain_peak, random_plans, run_step

pytestmark = pytest.mark.values

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "lstm_without_bias": lambda: nn.LSTM(3, 4, bias=False),
    "lstm_with_projection": lambda: nn.LSTM(3, 5, 2, proj_size=4, bidirectional=True),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bidirectional=True),
}
LENGTHS = [2, 6, 1, 4, 4, 1, 5]


def first_states(rnn):
    count = rnn.num_layers * (1 + rnn.bidirectional)
    h, c = (
        torch.randn(count, len(LENGTHS), width, requires_grad=True)
        for width in (rnn.proj_size or rnn.hidden_size, rnn.hidden_size)
    )
    return (h, c) if isinstance(rnn, nn.LSTM) else h


def run(rnn, x, states=None, second_order=False):
    packed = pack_padded_sequence(wb.split(x).sin(), LENGTHS, True, enforce_sorted=False)
    packed, last = rnn(packed, states)
    padded, lengths = pad_packed_sequence(packed, True, padding_value=0.5, total_length=8)
    last = last if isinstance(last, tuple) else (last,)
    loss = sum(part.sin().square().sum() for part in (padded, *last))
    if second_order:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return packed.data, packed.batch_sizes, padded, padded.stride(), lengths, last


def sequences():
    """What lies in the padding must not matter."""
    x = torch.randn(len(LENGTHS), 7, 3)
    x[torch.arange(7) >= torch.tensor(LENGTHS)[:, None]] = 1e30
    return x.requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_outputs_last_states_and_gradients(name, dtype):
    torch.set_default_dtype(dtype)
    rnn = LAYERS[name]()
    args = rnn, sequences(), first_states(rnn)
    for micro_batch in (1, 3):
        assert_exact(run, *args, micro_batch=micro_batch, strict=True)
    expected, _ = run_step(run, *args, enabled=False)
    for seed in range(3):
        with random_plans(seed):
            assert_same(run_step(run, *args)[0], expected)


@pytest.mark.cpu
def test_second_derivatives(float64):
    assert_exact(
        lambda *args: run(*args, second_order=True), LAYERS["lstm"](), sequences(), micro_batch=3
    )


def test_a_relu_cannot_overflow_in_the_padding():
    rnn = nn.RNN(3, 4, nonlinearity="relu")
    nn.init.constant_(rnn.weight_hh_l0, 1e6)

    def step(rnn, x):
        rnn(pack_padded_sequence(wb.split(x), [9, 1]))[0].data[1].sum().backward()

    x = torch.zeros(9, 2, 3)
    x[0, 1] = 1e3 * rnn.weight_ih_l0[0].detach().sign()
    nn.init.constant_(rnn.bias_hh_l0, -1)
    assert_exact(step, rnn, x, micro_batch=1)


@pytest.mark.cpu
def test_autocast_and_forward_mode_on_a_cpu():
    def step(rnn, x):
        def outputs(x):
            return rnn(PackedSequence(x, torch.tensor([2, 1, 1])))[0].data

        with torch.autocast("cpu"):
            dtype = outputs(wb.split(x)).dtype
        with forward_ad.dual_level():
            return dtype, forward_ad.unpack_dual(outputs(forward_ad.make_dual(x, x.cos()))).tangent

    assert_exact(step, nn.LSTM(3, 4), torch.randn(4, 3), micro_batch=1)


def test_dropout_between_layers(float64):
    args = nn.GRU(3, 4, 3, dropout=0.4), sequences()
    assert_exact(run, *args, micro_batch=3, random="torch")
    whole, report = run_step(run, *args)
    assert report.counter_draws > 0
    assert_same(run_step(run, *args, micro_batch=2, strict=True)[0], whole)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([3, 4], "sorted in decreasing order"), ([3, 0], "greater than 0"), ([3], "len.lengths")],
)
def test_faulty_lengths_get_pytorchs_error(lengths, message):
    with pytest.raises(RuntimeError, match=message), wb.budget(micro_batch=1):
        pack_padded_sequence(wb.split(torch.randn(2, 4, 3)).sin(), lengths, batch_first=True)


def test_a_batch_that_is_packed_already_is_cut_by_sequences(device):
    def step(rnn, packed):
        rnn(wb.split(packed))[1][0].square().sum().backward()

    lengths = torch.randint(1, 40, (128,), device="cpu")
    packed = pack_padded_sequence(torch.randn(40, 128, 8), lengths, enforce_sorted=False)
    args = nn.LSTM(8, 64, 2), packed
    memory = plain_peak(step, args, device) // 5
    assert assert_exact(step, *args, memory=memory, strict=True).peak_bytes <= memory
