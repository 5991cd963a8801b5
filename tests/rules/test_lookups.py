"""Rows that are taken or put by an index or a mask, and the axes that begin there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, random_plans, run_step

pytestmark = [pytest.mark.values, pytest.mark.usefixtures("float64")]

ROWS, STEPS, WIDTH = 12, 5, 8


def some(*shape):
    """A mask in which the first rows, and so some pieces, have nothing."""
    mask = torch.rand(shape) < 0.3
    mask[:4] = False
    return mask


def few(count=4, of=ROWS):
    return torch.randint(of, (count,))


def assigned(h, mask):
    h = h.clone()
    h[mask] = h[mask].sin() * 2
    return h


def scattered(h, mask):
    return h.masked_scatter(mask, h.masked_select(mask).sin())


def into_zeros(h, mask):
    out = torch.zeros(ROWS, STEPS, WIDTH)
    out[mask] = h[mask].exp()
    return out * h


def expert_by_expert(h):
    """The last expert gets no token."""
    h = h.flatten(0, 1)
    weights, chosen = h[:, :3].softmax(-1).topk(2)
    out = torch.zeros_like(h)
    for expert in range(4):
        tokens, ranks = torch.where(chosen == expert)
        out.index_add_(0, tokens, (h[tokens] * (expert + 1)).tanh() * weights[tokens, ranks, None])
    return out + h


def along_edges(reduce, include_self):
    def messages(h):
        h = h.sum(1)
        source, target = few(60), few(60, ROWS - 2)
        index = target[:, None].expand(-1, WIDTH)
        return h.scatter_reduce(0, index, h[source].sin(), reduce, include_self=include_self) * h

    return messages


def adjacency(layout, rows=ROWS):
    def propagate(h):
        matrix = (torch.randn(rows, ROWS) * (torch.rand(rows, ROWS) < 0.3)).to_sparse(layout=layout)
        return torch.sparse.mm(matrix, h.sum(1)).tanh() + matrix @ h[:, 0]

    return propagate


def segments(reduce, **given):
    return lambda h: torch.segment_reduce(
        h, reduce, **{name: torch.tensor(counts) for name, counts in given.items()}
    )


USES = {
    "mask_of_rows": lambda h: h[some(ROWS)],
    "mask_of_steps": lambda h: h[some(ROWS, STEPS)],
    "mask_of_elements": lambda h: h[h > 0.5],
    "mask_time_major": lambda h: h.transpose(0, 1).contiguous()[some(ROWS, STEPS).T],
    "mask_of_a_permuted_tensor": lambda h: h.transpose(0, 1)[some(ROWS, STEPS).T],
    "mask_of_later_dimensions": lambda h: h[:, some(STEPS, WIDTH)],
    "mask_and_index": lambda h: h[some(ROWS), :, 2],
    "mask_of_nothing": lambda h: h[torch.zeros(ROWS, dtype=torch.bool)].sum() + h,
    "mask_of_one": lambda h: h[torch.arange(ROWS) == 7],
    "mask_assigned": lambda h: assigned(h, some(ROWS, STEPS)),
    "mask_into_zeros": lambda h: into_zeros(h, some(ROWS, STEPS)),
    "masked_select": lambda h: h.masked_select(h > 0),
    "masked_select_of_rows": lambda h: h.masked_select(some(ROWS, STEPS, 1)),
    "masked_scatter": lambda h: scattered(h, some(ROWS, STEPS, 1)),
    "masked_scatter_of_elements": lambda h: scattered(h, h < 0),
    "masked_scatter_from_more": lambda h: h.clone().masked_scatter_(h < 0, torch.randn(600)),
    "nonzero": lambda h: h[h[..., 0].relu().nonzero(as_tuple=True)],
    "few_rows": lambda h: h[torch.tensor([9, -1, 9, 2])],
    "few_rows_in_a_matrix": lambda h: h[few(4).view(2, 2)],
    "rows_and_columns_apart": lambda h: h[few(), :, few(of=WIDTH)],
    "many_rows": lambda h: h[few(100)],
    "permuted_rows": lambda h: h[torch.randperm(ROWS)] * h,
    "index_select": lambda h: h.transpose(0, 1).index_select(1, few().int()),
    "index_add": lambda h: h.index_add(0, few(), h[few()].exp()),
    "index_add_scaled": lambda h: h.index_add(0, few(40), h[few(40)], alpha=0.5),
    "index_copy": lambda h: torch.zeros_like(h).index_copy_(0, torch.randperm(ROWS), h.sin()) * h,
    "index_put_of_one_row": lambda h: h.index_put((few(),), h.mean(0), accumulate=True),
    "gather": lambda h: h.gather(0, torch.randint(ROWS, (30, STEPS, WIDTH))),
    "two_scatters_in_one_sum": lambda h: sum(
        h.cos().index_add(0, few(40), h[few(40)].sin()) for _ in range(2)
    ),
    "expert_by_expert": expert_by_expert,
    **{
        f"{reduce}_along_edges{'_with_self' * include_self}": along_edges(reduce, include_self)
        for reduce in ("sum", "mean", "amax", "amin")
        for include_self in (False, True)
    },
    "coo": adjacency(torch.sparse_coo),
    "csr": adjacency(torch.sparse_csr),
    "coo_with_fewer_rows": adjacency(torch.sparse_coo, rows=5),
    "segment_sums": segments("sum", lengths=[3, 0, 1, 8]),
    "segment_means": segments("mean", offsets=[0, 3, 4, 12]),
    "segments_of_one_length": segments("mean", lengths=[4, 4, 4]),
}


def step_with(use):
    def step(layer, x):
        result = use(layer(wb.split(x)).tanh())
        (result * torch.linspace(1, 2, result.numel()).view(result.shape)).square().sum().backward()
        return result

    return step


def arguments():
    return nn.Linear(3, WIDTH), torch.randn(ROWS, STEPS, 3)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", USES)
def test_a_lookup_is_exact_and_has_a_rule(name):
    step, args = step_with(USES[name]), arguments()
    for micro_batch in (1, 5, ROWS):
        assert_exact(step, *args, micro_batch=micro_batch, strict=True)
    expected, _ = run_step(step, *args, enabled=False)
    for seed in range(8):
        with random_plans(seed):
            assert_same(run_step(step, *args)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.long, torch.int8])
def test_what_is_taken_from_pieces_keeps_its_bits(dtype):
    def step(x):
        x = wb.split(x) * 3
        taken = (torch.complex(x, x) if dtype.is_complex else x.to(dtype))[torch.tensor([9, 0, 4])]
        return taken, (torch.view_as_real(taken) if dtype.is_complex else taken).signbit()

    x = torch.randn(40, 16)
    x[0] = -0.0
    assert_exact(step, x, micro_batch=3, tolerance=0)


@pytest.mark.cpu
@pytest.mark.parametrize("index", [ROWS, -ROWS - 1])
def test_an_index_outside_a_table_that_is_cut_is_an_error(index):
    with pytest.raises(IndexError, match="out of bounds"):
        run_step(step_with(lambda h: h[torch.tensor([0, index])]), *arguments(), micro_batch=5)


def test_a_number_that_is_put_under_a_mask_leaves_the_strides():
    def step(x):
        turned = wb.split(x).permute(2, 0, 1).exp()
        return turned.index_put((turned > 1,), torch.tensor(2.0)).stride()

    assert_exact(step, torch.randn(6, 4, 3), micro_batch=2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.cpu
def test_bags_and_sparse_products_make_no_row_for_each_entry(layout):
    def step(bags, matrix, indices):
        (matrix @ bags(wb.split(indices))).square().sum().backward()

    matrix = (torch.rand(400, 400) < 0.25).double().to_sparse(layout=layout)
    args = nn.EmbeddingBag(50, 64), torch.randint(50, (400, 100))
    report = assert_exact(lambda bags, indices: step(bags, matrix, indices), *args)
    assert report.peak_bytes < 400 * 100 * 64 * 8 // 5


def test_too_few_elements_for_a_mask_are_an_error():
    step = step_with(lambda h: h.masked_scatter(h > -2, torch.ones(3)))
    with pytest.raises(RuntimeError, match="elements of source"):
        run_step(step, *arguments(), micro_batch=5)


def test_a_mask_of_another_shape_is_an_error():
    with pytest.raises(IndexError, match="shape of the mask"):
        run_step(step_with(lambda h: h[some(ROWS, STEPS + 1)]), *arguments(), micro_batch=5)


def test_few_selected_rows_leave_their_table_in_pieces():
    def step(model, x, wanted):
        x, wanted = wb.split((x, wanted))
        model[1](model[0](x).relu()[wanted]).square().sum().backward()

    model = nn.ModuleList([nn.Linear(4, 256), nn.Linear(256, 8)])
    x, wanted = torch.randn(256, 32, 4), torch.rand(256, 32) < 0.02
    table = 256 * 32 * 256 * 8
    report = assert_exact(step, model, x, wanted, memory=table // 8, strict=True)
    assert report.peak_bytes <= table // 8


def test_micro_batch_cuts_a_longer_axis_into_as_many_pieces_as_the_batch():
    report = assert_exact(step_with(lambda h: h[few(1200)]), *arguments(), micro_batch=3)
    along_entries = [sweep for sweep in report.sweeps if sweep.rows == 1200]
    assert {sweep.micro_batch for sweep in along_entries} == {300}
    assert all(sweep.axis.startswith("dimension 0 of") for sweep in along_entries)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean"},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "sum", "padding_idx": 2, "weighted": True},
        {"mode": "mean", "include_last_offset": True},
        {"mode": "mean", "sparse": True},
        {"mode": "sum", "scale_grad_by_freq": True},
        {"mode": "max"},
    ],
    ids=lambda options: "-".join(map(str, [*options, options["mode"]][1:])),
)
def test_bags_of_embeddings(options, ragged):
    options = dict(options)
    weighted = options.pop("weighted", False)
    starts = [0, 0, 4, 5, 11, 11, 20] + [24] * options.get("include_last_offset", 0)

    def step(bags, indices, offsets, weights):
        indices, offsets = wb.split(indices), wb.split(offsets)
        out = bags(indices, offsets, weights)
        out.sin().square().sum().backward()
        return out

    indices = torch.randint(7, (24,) if ragged else (8, 3))
    weights = torch.randn(indices.shape, requires_grad=True) if weighted else None
    args = nn.EmbeddingBag(7, 4, **options), indices, torch.tensor(starts) if ragged else None
    has_rule = options["mode"] != "max" and options.keys().isdisjoint(
        {"sparse", "scale_grad_by_freq"}
    )
    for micro_batch in (1, 5):
        assert_exact(step, *args, weights, micro_batch=micro_batch, strict=has_rule)


def grouped_experts(experts, x):
    """As transformers runs them. The second expert gets no token."""
    x = wb.split(x).tanh()
    chosen = x[:, :4].index_fill(1, torch.tensor([1]), -2).topk(2).indices.flatten()
    ordered, order = chosen.sort()
    ends = ordered.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
    rows = torch._grouped_mm(x[order // 2], experts.mT, ends).tanh()
    out = torch.empty_like(rows).index_copy_(0, order, rows).view(-1, 2, 8).sum(1) * x
    out.square().sum().backward()
    return out


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, None), (torch.bfloat16, 3e-2)])
def test_grouped_products_are_cut_along_their_rows(dtype, tolerance):
    args = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4, 8, 8), (30, 8))]
    for micro_batch in (1, 7):
        report = assert_exact(grouped_experts, *args, micro_batch=micro_batch, tolerance=tolerance)
        assert [op.name for op in report.whole_ops] == ["aten::sort"]
    expected, _ = run_step(grouped_experts, *args, enabled=False)
    for seed in range(8):
        with random_plans(seed):
            assert_same(run_step(grouped_experts, *args)[0], expected, tolerance)


@pytest.mark.parametrize("as_lists", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_ctc_is_cut_whatever_the_form_of_its_targets(flat, as_lists):
    lengths, counts = [6, 1, 4, 6, 5], [3, 1, 0, 2, 2]
    targets = torch.randint(1, 5, (sum(counts),) if flat else (5, 3))

    def step(x):
        sizes = [both if as_lists else torch.tensor(both) for both in (lengths, counts)]
        loss = F.ctc_loss(wb.split(x, 1).log_softmax(-1), targets, *sizes)
        loss.backward()
        return loss

    assert_exact(step, torch.randn(6, 5, 5, requires_grad=True), micro_batch=2, strict=True)
