"""With `batch_across`, several processes give the result of one, and the same bits on each."""

import collections
import dataclasses
import gc
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from processes import (
    assert_joined,
    assert_replicas_equal,
    from_all,
    own_rows,
    splitter,
)
from programs import SHARES as PROGRAM_SHARES
from programs import SHARES_WITH_DRAWS, execute, make_inputs, write_program
from support import assert_same, snapshot

ROWS = 9
MIB = 1 << 20


def mlp(*widths):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def labelled(*shape, classes=3, rows=ROWS):
    return torch.randn(rows, *shape), torch.randint(classes, (rows,))


def padded(length=6, rows=ROWS):
    """Sorted by length, so that the processes' token counts differ."""
    lengths = torch.linspace(2, length, rows).long()
    return torch.randint(1, 11, (rows, length)) * (torch.arange(length) < lengths[:, None])


class Encoder(nn.Module):
    def __init__(self, classes, dropout):
        super().__init__()
        self.embed = nn.Embedding(11, 8, padding_idx=0)
        self.position = nn.Parameter(torch.randn(6, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(8, classes)

    def forward(self, tokens, causal=False):
        length = tokens.size(1)
        x = self.embed(tokens) + self.position[:length]
        if causal:
            return self.head(self.layer(x, nn.Transformer.generate_square_subsequent_mask(length)))
        return self.head(self.layer(x, src_key_padding_mask=tokens == 0)[:, 0])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))

    def forward(self, x):
        out = self.body(x).clone()
        out += x
        return out.relu_()


def convnet():
    stem = (nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    return nn.Sequential(*stem, Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def finish(loss):
    loss.backward()
    return loss.detach()


def classify(split, model, batch):
    x, y = split(batch)
    return finish(F.cross_entropy(model(x), y))


def weighted(split, model, batch):
    x, y = split(batch)
    logits = model(x)
    loss = F.cross_entropy(logits, y, weight=torch.linspace(1, 50, 3), label_smoothing=0.1)
    penalty = sum(p.square().sum() for p in model.parameters())
    return finish(loss + 0.1 * logits.square().sum() + 0.2 * penalty)


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1], True)
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def language_model(split, model, tokens):
    return finish(next_token_loss(model, split(tokens)))


def recurrent(split, model, tokens):
    tokens = split(tokens.T.contiguous(), dim=1)
    state = tuple(torch.zeros(2, tokens.size(1), 8) for _ in range(2))
    raw, _ = model["rnn"](model["embed"](tokens[:-1]), state)
    dropped = raw * raw.new_empty(1, *raw.shape[1:]).bernoulli_(0.6) / 0.6
    logits = F.linear(dropped.view(-1, 8), model["embed"].weight)
    loss = F.cross_entropy(logits, tokens[1:].reshape(-1))
    return finish(loss + 2 * dropped.square().mean() + (raw[1:] - raw[:-1]).square().mean())


def contrastive(split, model, batch):
    a, b = split(batch)
    logits = F.normalize(model[0](a)) @ F.normalize(model[1](b)).T * 3
    target = torch.arange(len(a))
    return finish(F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target))


def dice(split, model, batch):
    x, y = split(batch)
    logits = model(x)
    p, truth = logits.softmax(1), F.one_hot(y, 3).permute(0, 3, 1, 2)
    overlap = (p * truth).sum((0, 2, 3)) / (p + truth).sum((0, 2, 3))
    return finish(1 - 2 * overlap.mean() + F.cross_entropy(logits, y))


def adapt(model, support_loss):
    weights = dict(model.named_parameters())

    def learner(*inputs):
        return functional_call(model, weights, inputs)

    for _ in range(2):
        steps = torch.autograd.grad(support_loss(learner), [*weights.values()], create_graph=True)
        weights = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), steps, strict=True)}
    return learner


def maml(split, model, batch):
    x, y, u, v = split(batch)
    learner = adapt(model, lambda net: F.cross_entropy(net(x), y))
    return finish(F.cross_entropy(learner(u), v))


def maml_loader(split, model, tokens):
    pieces = [t[:, : t.size(1) - i] for i, t in enumerate(tokens.split(4))]  # The last has one row.
    with sdpa_kernel(SDPBackend.MATH):
        learner = adapt(model, lambda net: sum(next_token_loss(net, split(t)) for t in pieces))
        return finish(next_token_loss(learner, split(tokens.flip(0))))


def segmenter():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 3, 1))


def lstm():
    return nn.ModuleDict({"embed": nn.Embedding(11, 8), "rnn": nn.LSTM(8, 8, 2)})


#: For each: the step, what makes its model and batch, and whether it draws.
CASES = {
    "mlp": (classify, lambda: (mlp(5, 300, 600, 3), labelled(5)), False),
    "weighted": (weighted, lambda: (mlp(5, 300, 200, 3), labelled(5)), False),
    "encoder": (classify, lambda: (Encoder(3, 0.2), (padded(), labelled()[1])), True),
    "lm": (language_model, lambda: (Encoder(11, 0.2), padded()), True),
    "lstm": (recurrent, lambda: (lstm(), padded()), True),
    "resnet": (classify, lambda: (convnet(), labelled(2, 6, 6)), False),
    "contrastive": (
        contrastive,
        lambda: (nn.ModuleList([Encoder(4, 0), Encoder(4, 0)]), (padded(), padded())),
        False,
    ),
    "dice": (
        dice,
        lambda: (segmenter(), (torch.randn(ROWS, 1, 5, 5), torch.randint(3, (ROWS, 5, 5)))),
        False,
    ),
    "maml_mlp": (maml, lambda: (mlp(5, 16, 3), labelled(5) + labelled(5)), False),
    "maml_loader": (maml_loader, lambda: (Encoder(11, 0.2), padded()), True),
    "maml_conv": (maml, lambda: (convnet(), labelled(2, 6, 6) + labelled(2, 6, 6)), False),
}


def check_case(group, name):
    step, make, draws = CASES[name]
    options = {"memory": (64, 24, 16)[group.rank()] * MIB, "micro_batch": (3, 1, 2)[group.rank()]}
    report = assert_joined(group, step, *make(), draws=draws, strict=True, **options)
    assert report.collectives > 0
    assert max(sweep.rows for sweep in report.sweeps) == ROWS
    assert max(sweep.micro_batch for sweep in report.sweeps) <= options["micro_batch"]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", CASES)
def test_a_step_gives_the_result_of_one_process(processes, name, size):
    processes.run(check_case, size, name)


def check_shares(group, shares):
    for name in ("weighted", "resnet", "contrastive"):
        step, make, _ = CASES[name]
        assert_joined(group, step, *make(), shares=shares)


@pytest.mark.parametrize("shares", [(0, 2, 7), (0, 9, 0), (3, 3, 3)])
def test_any_process_may_have_any_share(processes, shares):
    processes.run(check_shares, 3, shares)


def check_budgets(group, folder):
    """One process keeps all activations, one recomputes them, and one spills them."""
    layers = [m for _ in range(3) for m in (nn.Linear(128, 128), nn.BatchNorm1d(128), nn.GELU())]
    memory = (64 * MIB, 3 * MIB, 3 * MIB)[group.rank()]
    spill = folder if group.rank() == 2 else None
    with warnings.catch_warnings(action="ignore"):
        report = assert_joined(
            group,
            classify,
            nn.Sequential(*layers),
            labelled(128, rows=6000),
            shares=(1, 1, 1),
            memory=memory,
            spill=spill,
        )
    assert report.peak_bytes <= memory
    return report.recompute_ratio, report.spilled_bytes, report.collectives


def test_processes_with_unlike_plans_issue_the_same_collectives(processes, tmp_path):
    ratios, spilled, collectives = zip(*processes.run(check_budgets, 3, tmp_path), strict=True)
    assert ratios[0] < 1.2 < ratios[1]
    assert spilled[2] > 0 == spilled[1]
    assert len(set(collectives)) == 1


def check_long_rows(group):
    """Two processes cut inside their rows, each in its own way, and the third need not."""

    def step(split, model, x):
        hidden = model[1](model[0](split(x)).tanh().mT).mT
        weights = (hidden @ hidden.mT / 16).softmax(-1)
        return finish(model[2](weights @ hidden).square().mean())

    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), mlp(16, 256, 3))
    memory = (4, 8, 256)[group.rank()] * MIB
    with warnings.catch_warnings(action="ignore"):
        report = assert_joined(
            group, step, model, torch.randn(4, 1024, 8), shares=(2, 1, 1), memory=memory
        )
    assert report.peak_bytes <= memory
    return any(sweep.depth > 0 for sweep in report.sweeps)


def test_other_axes_nest_inside_the_batch(processes):
    assert processes.run(check_long_rows, 3) == [True, True, False]


def peak_of_batch_norm(group):
    model = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Linear(256, 3))
    report = assert_joined(
        group, classify, model, labelled(8, rows=3000), shares=(1,) * group.size()
    )
    return report.peak_bytes


def test_a_process_needs_memory_for_its_own_rows_only(processes):
    assert processes.run(peak_of_batch_norm, 3)[0] < 0.4 * processes.run(peak_of_batch_norm, 1)[0]


def check_overrun(group):
    """Rank 1's kernel takes workspace that no plan foresees, between two rounds."""
    calls = []

    @torch.library.custom_op("across_test::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        calls.append(len(x))
        return x.repeat(40 if group.rank() == 1 else 1, 1)[: len(x)] * 2

    hungry.register_fake(torch.empty_like)
    wb.register_rule(hungry, "x:bc -> bc")

    def step(split, model, x):
        x = split(x)
        return finish(model(hungry(x - x.mean(0))).square().mean())

    x, model = torch.randn(4000, 64), mlp(64, 256, 128)
    with wb.budget(12 * MIB, batch_across=group) as run:
        loss = step(splitter(group, (1, 1, 0)), model, x)
    expected = model(2 * (x - x.mean(0))).square().mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        model[0].weight.grad, *torch.autograd.grad(expected, model[0].weight)
    )
    assert_replicas_equal(snapshot(model=model), group)
    assert run.report.peak_bytes <= 12 * MIB
    return calls[:1], run.report.sweeps[-1].micro_batch


def test_one_process_can_start_again_with_a_smaller_plan(processes):
    (first, last), (first_on_1, last_on_1), _ = processes.run(check_overrun, 3)
    assert first == first_on_1 == [last]
    assert last_on_1 < last


def check_reductions(group):
    def step(split, x):
        x = split(x)
        with_nan = x.masked_fill(x == x[5:6, :1].sum(), torch.nan)
        return (
            (x.amax(0), x.amin(), (x - 9).max(), x.prod(0), x.logsumexp(0), torch.var_mean(x, 0)),
            ((x > 0).any(0), (x > -9).all(), (x > 0).sum(0), with_nan.amax(0), x.argmax(0)),
            (x.to(torch.int16).sum(0, dtype=torch.int16), torch.complex(x, x.cos()).sum(0)),
        )

    for shares in [(7, 2, 0), (0, 2, 7), (4, 0, 5)]:
        for width in (3, 20_000):
            assert_joined(group, step, torch.randn(ROWS, width), shares=shares, micro_batch=3)


def test_every_combiner_works_across_processes(processes):
    processes.run(check_reductions, 3)


def check_half_precision(group):
    for width in (4, 40_000):
        with wb.budget(batch_across=group, micro_batch=100):
            total = wb.split(torch.ones(257 if group.rank() else 3, width).bfloat16()).sum(0)
        assert total.dtype == torch.bfloat16
        assert total.eq(260).all()  # bfloat16 cannot hold 257.


def test_half_precision_is_summed_in_float32_across_processes(processes):
    processes.run(check_half_precision, 2)


def check_keep(group):
    model, x = nn.Linear(4, 5000), torch.randn(200, 4)
    with wb.budget(batch_across=group, micro_batch=50), torch.no_grad():
        joined = wb.split(own_rows(x, group))
        assert joined.shape == x.shape
        forgotten = joined * 2
        outputs = wb.keep(model(joined))
        transposed = wb.keep(joined.T.contiguous()) if group.rank() == 1 else joined.T.contiguous()
    torch.testing.assert_close(outputs, model(x))
    if group.rank() == 1:
        assert torch.equal(transposed, x.T)
    with pytest.raises(RuntimeError, match=r"wholebatch\.keep"):
        forgotten.sum()


def test_only_keep_gathers_rows_and_one_process_may_ask_alone(processes):
    processes.run(check_keep, 3)


Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    pair: Pair
    members: dict


def check_containers(group):
    x, table = torch.randn(ROWS, 2), torch.ones(4)
    own = own_rows(x, group)
    members = collections.UserDict(time=own.T, table=table, items=[own, torch.tensor(1.0)])
    batch = Record(Pair(own, "text"), members)
    dims = {"pair": 0, "members": {"time": -1, "table": None, "items": 0}}
    with wb.budget(batch_across=group):
        joined = wb.keep(wb.split(batch, dims))
        assert wb.split(joined, dims) is joined  # It is the global batch already.
    assert (type(joined), type(joined.pair)) == (Record, Pair)
    assert (type(joined.members), type(joined.members["items"])) == (collections.UserDict, list)
    assert joined.pair.name == "text" and joined.members["table"] is table
    for found in (joined.pair.x, joined.members["time"].T, joined.members["items"][0]):
        assert torch.equal(found, x)
    assert batch.pair.x is own and members["items"][0] is own

    step = wb.wrap(lambda a, *, b: (a * b).sum(0), batch_across=group)
    torch.testing.assert_close(step(own, b=own + 1), (x * (x + 1)).sum(0))
    model = nn.Linear(2, 1)
    report = wb.plan(lambda a: model(a).sum().backward(), own, batch_across=group)
    assert report.is_estimate and report.sweeps[0].rows == ROWS and model.weight.grad is None


def test_containers_keep_their_type_and_wrap_and_plan_join_their_arguments(processes):
    processes.run(check_containers, 3)


def check_unlike_shares(group):
    def step(split, model, x, y):
        if split is wb.split:
            x, y = split((x, y))
        else:
            x, y = split(x), splitter(group, (1, 3, 5))(y)
        return finish((model(x) * y).sum())

    assert_joined(group, step, mlp(4, 3), torch.randn(ROWS, 4), torch.randn(ROWS, 3), micro_batch=2)


def test_two_batches_of_one_size_may_be_shared_differently(processes):
    processes.run(check_unlike_shares, 3)


def check_short_batches(group):
    for rows, shares in [(1, (0, 1, 0)), (2, (1, 0, 1)), (0, (1, 1, 1))]:
        assert_joined(
            group,
            lambda split, model, x: finish(model(split(x)).square().sum()),
            mlp(4, 3),
            torch.randn(rows, 4),
            shares=shares,
        )
    with wb.budget(batch_across=group):  # What a collate function makes of no samples.
        total = wb.split(torch.tensor([[1, 2]] * group.rank())).sum(0)
    assert total.tolist() == [3, 6]


def test_a_global_batch_may_be_very_short(processes):
    processes.run(check_short_batches, 3)


def check_reads(group):
    def step(split, model, batch):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        x, y = split(batch)
        seen = []
        for _ in range(2):
            loss = F.cross_entropy(model(x), y)
            seen.append(loss.item())
            (loss if loss > 0 else -loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        with torch.no_grad():
            return seen, model(x)[y > 0].sort(0).values.sum(0), y.tolist(), x[2:8].mean(0)

    assert_joined(group, step, mlp(4, 5, 3), labelled(4), micro_batch=group.rank() + 1)


def test_reads_optimizer_steps_and_whole_operators_work_in_the_block(processes):
    processes.run(check_reads, 3)


def check_liveness(group):
    """Each process still references other values when the block reads and when it ends."""
    model, x = mlp(4, 5, 3), torch.randn(ROWS, 4)
    gc.disable()
    with wb.budget(batch_across=group, micro_batch=2):
        joined = splitter(group)(x)
        cycle = [(joined * (x[0] + rank)).sum(0) for rank in range(group.size())]
        mine = cycle[group.rank()]
        cycle.append(cycle)
        del cycle
        if group.rank() == 1:
            gc.collect()
        loss = model(joined).square().mean()
        loss.item()
        loss.backward()
    gc.enable()
    torch.testing.assert_close(mine, (x * (x[0] + group.rank())).sum(0))
    assert_replicas_equal(snapshot(model=model), group)


def test_the_garbage_collector_has_no_say(processes):
    processes.run(check_liveness, 3)


def check_own_work(group):
    """Only rank 0's rows are many enough for their preparation to be put off."""
    model, x = mlp(64, 3), torch.randn(1000, 64)
    with wb.budget(batch_across=group):
        own = own_rows(x, group).flip(1) * 2
        assert own.sum().item() == pytest.approx(2 * own_rows(x, group).sum().item())
        later = own_rows(x, group) + 1
        losses = torch.empty(2)
        joined = wb.split(own)
        losses[0], losses[1] = model(joined).sum(), model(joined).square().sum()
        losses.sum().backward()
    torch.testing.assert_close(later, own_rows(x, group) + 1)
    outputs = model(x.flip(1) * 2)
    expected = torch.autograd.grad(outputs.sum() + outputs.square().sum(), model[0].weight)
    torch.testing.assert_close(model[0].weight.grad, *expected)


def test_a_process_may_work_on_its_own_rows_before_it_splits_them(processes):
    processes.run(check_own_work, 3)


def check_input_gradients(group):
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()), torch.randn(ROWS, 4, requires_grad=True)
    own = own_rows(x, group).detach().requires_grad_()
    model(x).square().sum().backward()
    for times in (1, 2):
        with wb.budget(batch_across=group, micro_batch=3):
            joined = wb.split(own)
            model(joined).square().sum().backward()
        torch.testing.assert_close(joined.grad, x.grad)
        torch.testing.assert_close(own.grad, times * own_rows(x.grad, group))


def test_a_leaf_gets_the_gradient_of_its_own_rows(processes):
    processes.run(check_input_gradients, 3)


def check_draws(group):
    def step(split, model, x):
        x = split(x)
        hidden = checkpoint(model, x + torch.randn_like(x), use_reentrant=False)
        return finish((hidden * torch.poisson(x.abs())).sum())

    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Dropout(0.5))
    x = torch.randn(ROWS, 2, 3, 3).contiguous(memory_format=torch.channels_last)
    assert_joined(group, step, model, x, draws=True, micro_batch=2)
    assert_joined(group, step, model, x, random="torch", micro_batch=2)


def test_draws_are_those_of_rank_0(processes):
    processes.run(check_draws, 3)


def count_collectives(group, layers, width):
    model = mlp(*[width] * layers, 3)
    report = assert_joined(group, classify, model, labelled(width), micro_batch=2)
    return report.collectives, report.collective_bytes, sum(p.nbytes for p in model.parameters())


def test_small_reductions_travel_together_and_gradients_in_buckets(processes):
    few, many, large = (
        processes.run(count_collectives, 2, *sizes)[0] for sizes in [(2, 4), (40, 4), (40, 100)]
    )
    assert few[0] == many[0]
    assert many[0] < large[0] <= many[0] + 4
    assert large[2] < large[1] < 1.02 * large[2]


def check_overlap(group):
    model, batch = mlp(4, 400, 400, 400, 3), labelled(4)
    with torch.profiler.profile() as profile, wb.budget(batch_across=group, micro_batch=2):
        classify(splitter(group), model, batch)
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    return [name for name in names if name in ("c10d::allreduce_", "aten::tanh_backward")]


def test_buckets_set_off_while_the_last_micro_batch_runs(processes):
    names = processes.run(check_overlap, 2)[0]
    assert "aten::tanh_backward" in names[names.index("c10d::allreduce_") :]


def check_programs(group, seeds):
    """The programs of test_random_programs.py, on inputs that come from the processes."""
    warnings.simplefilter("ignore")
    for seed in seeds:
        rows = (9, 4, 2, 5, 12, 3)[seed % 6]
        source = write_program(seed, rows, SHARES_WITH_DRAWS if seed % 2 else PROGRAM_SHARES)
        split = splitter(group, [(7, 2, 0), (0, 1, 2), (1, 1, 1), (1, 0, 1)][seed % 4])
        outcomes = []
        for options in ({}, {"batch_across": group, "micro_batch": group.rank() + 1}):
            inputs = make_inputs(seed, rows)
            with wb.budget(**options):
                names = dict(inputs)
                for name in ("x", "y", "labels", "time_major", "other") if options else ():
                    names[name] = split(inputs[name].detach(), int(name == "time_major"))
                    names[name].requires_grad_(inputs[name].requires_grad)
                result = wb.keep((execute(source, names), names))
            outcomes.append(snapshot(result=result))
        if rows <= group.size():  # Single rows do not say how the dimensions of a batch lie.
            outcomes = [{k: v for k, v in each.items() if "strides" not in k} for each in outcomes]
        try:
            assert_same(outcomes[1], outcomes[0], 1e-8)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}:\n{source}") from error
        assert_replicas_equal(outcomes[1], group)


def test_random_programs_give_the_result_of_one_process(processes, request):
    first, count = (request.config.getoption(name) for name in ("--first-program", "--programs"))
    for seed in range(first, first + count // 4, 10):
        processes.run(check_programs, 3, range(seed, seed + 10))


def misuse_own_leaf(group):
    own = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([own], 1)
    with pytest.raises(RuntimeError, match="when the block ends"), wb.budget(batch_across=group):
        optimizer.zero_grad()
        wb.split(own).square().sum().backward()
        optimizer.step()
    own.register_hook(torch.neg)
    with pytest.raises(ValueError, match="gradient hooks"), wb.budget(batch_across=group):
        wb.split(own).square().sum().backward()
    return own.tolist(), own.grad


def test_a_gradient_that_comes_late_is_not_silently_missed(processes):
    assert processes.run(misuse_own_leaf, 2) == [([1, 1, 1], None)] * 2


def check_options(group):
    with pytest.warns(UserWarning, match="own rows"):
        wb.budget(batch_across=group, enabled=False)
    with pytest.warns(UserWarning, match="what split returns"), wb.budget(batch_across=group):
        wb.split(torch.ones(3))
    return from_all(group.rank(), group)


def test_options_that_cannot_join_rows_say_so(processes):
    assert processes.run(check_options, 2) == [[0, 1]] * 2
    with pytest.raises(TypeError, match="process group"):
        wb.budget(batch_across=True)
    with pytest.raises(ValueError, match="no member"):
        wb.budget(batch_across=torch.distributed.GroupMember.NON_GROUP_MEMBER)
