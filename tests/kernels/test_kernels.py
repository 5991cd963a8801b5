"""The engine's own loops and fusions, against ATen."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb
from support import assert_exact, assert_same, random_plans, run_step
from wholebatch import _C

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["single", "double"])


def calls_of(step, *args, **options):
    """The names of the kernels that the step's evaluation runs."""
    block = wb.budget(**options).__enter__()
    step(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        block.__exit__(None, None, None)
    return {event.name for event in profile.events()}


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(params=["avx2", "avx512", "blas"])
def products(request, device):
    """Each way of multiplying that this processor can run, whichever it would choose."""
    if (device.type != "cpu" and request.param != "blas") or not _C.try_products(request.param):
        pytest.skip(f"needs a processor with {request.param}")
    yield
    _C.try_products("")


def matrix(*shape, dtype, transposed=False, zeros=0.0):
    values = torch.randn(*shape, dtype=dtype) * (torch.rand(*shape) >= zeros)
    return values.mT.contiguous().mT if transposed else values


# Around the edges of tiles, panels, slices and blocks, for both widths of vector.
SHAPES = [(1, 1, 1), (7, 3, 5), (12, 1, 8), (13, 65, 17), (67, 257, 33), (520, 70, 130)]
SHAPES += [(30, 600, 256), (262, 49, 1100), (1100, 300, 24)]
SHAPES += [(1, 785, 131), (2, 33, 3), (2, 300, 1030), (37, 1, 65), (5, 2, 130), (700, 2, 500)]


@DTYPES
@pytest.mark.parametrize("zeros", [0.0, 0.7, 0.9, 1.0])
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
@pytest.mark.usefixtures("products")
def test_products_in_every_layout(rows, depth, columns, zeros, dtype):
    def step(x, w, bias, full, column):
        x = wb.split(x)
        return x @ w, torch.addmm(bias, x, w), torch.addmm(full, x, w), torch.addmm(column, x, w)

    for left, right in itertools.product([False, True], repeat=2):
        x = matrix(rows, depth, dtype=dtype, transposed=left, zeros=zeros)
        w = matrix(depth, columns, dtype=dtype, transposed=right)
        addends = [matrix(*s, dtype=dtype) for s in [(columns,), (rows, columns), (rows, 1)]]
        assert_exact(step, x, w, *addends)


@DTYPES
@pytest.mark.parametrize("zeros", [0.0, 0.7, 0.9])
@pytest.mark.usefixtures("products")
def test_batched_products_and_sums_over_the_batch(zeros, dtype):
    def step(x, w, shared, bias):
        x, w = wb.split((x, w))
        rows = x.flatten(0, 1)
        return x @ w, x.bmm(shared.expand_as(w)), bias.baddbmm(x, w), rows.T @ rows[:, 3:]

    x, w = matrix(7, 100, 131, dtype=dtype, zeros=zeros), matrix(7, 131, 128, dtype=dtype)
    assert_exact(step, x, w, w[0].clone(), matrix(1, 1, 128, dtype=dtype), micro_batch=3)


@pytest.mark.cpu
@pytest.mark.parametrize("way", ["dense", "onednn"])
def test_the_products_that_benchmarks_compare_are_right(way):
    def step(x, w, bias):
        x = wb.split(x)
        return torch.addmm(bias, x, w), x.T @ x, x.view(-1, 5, 10) @ x.view(-1, 10, 5)

    if not _C.try_products(way):
        pytest.skip(f"needs {way}")
    try:
        assert_exact(
            step, torch.randn(40, 50), torch.randn(50, 30), torch.randn(30), micro_batch=15
        )
    finally:
        _C.try_products("")


@pytest.mark.cpu
@DTYPES
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_pointwise_convolution_of_channels_last_is_a_product(has_bias, dtype):
    def step(layer, x):
        layer(wb.split(x)).sin().sum().backward()

    layer = torch.nn.Conv2d(8, 20, 1, bias=has_bias, dtype=dtype)
    x = torch.randn(7, 6, 5, 8, dtype=dtype).permute(0, 3, 1, 2).requires_grad_()
    assert_exact(step, layer, x, micro_batch=3)
    for seed in range(12):
        with random_plans(seed):
            assert_exact(step, layer, x)
    assert "aten::_convolution" not in calls_of(step, layer, x, micro_batch=3)


@pytest.mark.cpu
@pytest.mark.parametrize("arguments", [{"bias": torch.ones(1)}, {"dilation": 0}])
def test_a_pointwise_convolution_refuses_what_aten_refuses(arguments):
    x = torch.randn(6, 4, 4, 3).permute(0, 3, 1, 2)
    with pytest.raises(RuntimeError, match=next(iter(arguments))), wb.budget(micro_batch=2):
        F.conv2d(wb.split(x), torch.randn(4, 3, 1, 1), **arguments).sum().item()


@pytest.mark.cpu
@DTYPES
@pytest.mark.parametrize(("size", "padding"), [(3, 0), (3, 4), (7, 3), ((2, 5), (0, 2))])
def test_the_filters_of_a_depthwise_convolution_of_channels_last(size, padding, dtype):
    def step(layer, x):
        layer(wb.split(x)).sin().sum().backward()

    layer = torch.nn.Conv2d(19, 19, size, padding=padding, groups=19, dtype=dtype)
    x = torch.randn(5, 12, 3, 19, dtype=dtype).permute(0, 3, 1, 2)
    with threads(2):
        assert_exact(step, layer, x, micro_batch=3)
    for seed in range(12):
        with random_plans(seed):
            assert_exact(step, layer, x)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.usefixtures("products")
def test_a_zero_still_meets_what_is_not_finite(bad):
    x, w = matrix(300, 200, dtype=torch.float32, zeros=0.9), torch.randn(200, 128)
    assert_exact(lambda x, w: wb.split(x) @ w, x.index_fill(1, torch.tensor(3), bad), w)
    w[17, 5] = bad
    assert_exact(lambda x, w: wb.split(x) @ w, x, w)


@pytest.mark.parametrize("micro_batch", [1, 2])
@pytest.mark.parametrize("value", [1.0, math.inf, math.nan])
@pytest.mark.usefixtures("products")
def test_outer_products_add_up_over_the_batch(value, micro_batch):
    def step(x, y):
        x, y = wb.split((x, y))
        return x.T @ y

    x, y = matrix(7, 50, dtype=torch.float64, zeros=0.6), matrix(7, 70, dtype=torch.float64)
    y[4, 9] = value
    assert_exact(step, x, y, micro_batch=micro_batch)


@DTYPES
@pytest.mark.parametrize("shape", [(7, 8), (70, 33), (9, 40, 600), (5, 3, 4, 300)])
def test_sums_over_leading_dimensions(shape, dtype):
    def step(x, time_major):
        x, time_major = wb.split(x), wb.split(time_major, dim=1)
        leading = tuple(range(x.dim() - 1))
        return x.sum(0), x.sum(leading, keepdim=True), x[1:].sum(0), time_major.sum((1, 0))

    x = torch.rand(shape, dtype=dtype)
    for micro_batch in (1, 3, 34):
        with threads(2):
            assert_exact(step, x, x.transpose(0, 1).contiguous(), micro_batch=micro_batch)


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="BLAS multiplies")
def test_a_sparse_product_has_the_same_bits_on_any_number_of_threads():
    x, w = matrix(700, 300, dtype=torch.float32, zeros=0.6), torch.randn(300, 256)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(run_step(lambda x, w: wb.split(x) @ w, x, w)[0])
    assert_same(*results, tolerance=0)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.usefixtures("products")
def test_threads_share_the_work_of_every_loop(count, float64):
    def step(x, w, y):
        x, y = wb.split((x, y))
        pooled = F.max_pool2d(x, 2)
        mixed = (pooled @ pooled.mT).softmax(-1) @ pooled
        F.cross_entropy(mixed.relu().flatten(0, 1) @ w, y.flatten()).backward()

    x, w = torch.randn(5, 300, 260, requires_grad=True), torch.randn(130, 270, requires_grad=True)
    with threads(count):
        assert_exact(step, x, w, torch.randint(270, (5, 150)), micro_batch=3)


SOFTMAXES = {
    "plain": lambda x: x.softmax(-1),
    "log": lambda x: x.log_softmax(-1),
    "safe": lambda x: torch._safe_softmax(x, -1),
}


@DTYPES
@pytest.mark.parametrize("width", [1, 5, 16, 17, 63, 1030, 5000])
@pytest.mark.parametrize("kind", SOFTMAXES)
def test_softmax_on_ordinary_and_extreme_rows(kind, width, dtype):
    def step(x, grad):
        y = SOFTMAXES[kind](wb.split(x) * 1)
        y.backward(grad)
        return y

    x = torch.randn(9, width, dtype=dtype)
    x[1] *= 300
    x[2] = -math.inf
    x[3, 0], x[4, -1], x[5, -1] = -math.inf, math.inf, math.nan
    x[6], x[6, 0] = -math.inf, math.nan
    assert_exact(step, x.requires_grad_(), torch.randn_like(x), micro_batch=4)


@DTYPES
def test_small_probabilities_keep_their_relative_precision(dtype):
    info = torch.finfo(dtype)
    lowest = math.log(info.tiny) + math.log(info.eps)
    x = F.pad(torch.linspace(lowest, 0, 20_000, dtype=dtype)[:, None], (1, 0))
    with wb.budget():
        found = wb.keep(wb.split(x).softmax(1))
    wanted = x.double().softmax(1)
    torch.testing.assert_close(found.double(), wanted, rtol=4 * info.eps, atol=info.tiny * info.eps)
    assert found.min() > 0


@DTYPES
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy_makes_no_one_hot_gradient(weighted, reduction, dtype):
    def step(x, y, weight):
        x, y = wb.split((x, y))
        loss = F.cross_entropy(x * 2, y, weight, ignore_index=3, reduction=reduction)
        loss.square().sum().backward()

    x, y = torch.randn(11, 20, dtype=dtype, requires_grad=True), torch.randint(20, (11,))
    y[[0, 4, 5]] = 3
    weight = torch.rand(20, dtype=dtype) if weighted else None
    assert_exact(step, x, y, weight, micro_batch=4)
    assert "aten::nll_loss_backward" not in calls_of(step, x, y, weight, micro_batch=4)


def test_an_ignored_row_of_nan_reaches_the_gradient_as_in_plain_pytorch():
    x, y = torch.randn(6, 20), torch.tensor([1, -100, 2, -100, 4, 5])
    x[1, 7] = math.nan
    step = lambda x, y: F.cross_entropy(*wb.split((x, y))).backward()  # noqa: E731
    assert_exact(step, x.requires_grad_(), y, micro_batch=4)


def test_a_label_out_of_range_raises_though_only_the_gradient_is_wanted():
    x = torch.randn(4, 5, requires_grad=True)
    with pytest.raises(IndexError, match="Target 5 is out of bounds"), wb.budget(micro_batch=2):
        F.cross_entropy(wb.split(x), torch.tensor([0, 1, 2, 5])).backward()
    assert x.grad is None


@DTYPES
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_draws_its_mask_again_and_never_stores_it(inplace, dim, dtype):
    def fused(x):
        y = F.dropout(wb.split(x, dim) * 1, 0.3, inplace=inplace)
        y.square().sum().backward()
        return y

    def stored(x):
        y = wb.split(x, dim) * (torch.empty_like(x).bernoulli_(0.7) / 0.7)
        y.square().sum().backward()
        return y

    x = torch.randn(7, 9, 75, dtype=dtype, requires_grad=True)
    expected, _ = run_step(stored, x)
    for micro_batch in (1, 4, None):
        assert_same(run_step(fused, x, micro_batch=micro_batch)[0], expected, tolerance=0)
    assert "wholebatch::draw_" not in calls_of(fused, x, micro_batch=4)
    assert "wholebatch::draw_" in calls_of(stored, x, micro_batch=4)


def test_the_gradients_of_slices_are_added_where_they_lie(float64):
    def step(x):
        y = wb.split(x).sin()
        terms = y[:, 0] * y[:, -1] + y[:, 1:5:2].sum(1) + y[:, -3:].prod(1) + y[:, :, 2].sum()
        terms.square().sum().backward()

    x = torch.randn(7, 6, 4, requires_grad=True)
    assert_exact(step, x, micro_batch=3, strict=True)
    assert "add_to_slice" in calls_of(step, x, micro_batch=3)


@DTYPES
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    "window", [(2,), (3, 2, 1), ((3, 2), (1, 2), (1, 0)), (5, 3, 2), (3, 1, 1, 2)], ids=str
)
def test_max_pooling_picks_the_element_that_aten_picks(window, ceil_mode, dtype):
    x = torch.randint(3, (5, 3, 11, 14)).to(dtype)
    x[0], x[1, :, ::2, 1::3], x[2, 0, 4, 4] = -math.inf, math.nan, math.inf

    def step(x):
        return F.max_pool2d(wb.split(x), *window, ceil_mode=ceil_mode, return_indices=True)

    assert_exact(step, x, micro_batch=2, tolerance=0)
