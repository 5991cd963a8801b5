"""Two single-threaded processes against one, and against DistributedDataParallel and FSDP2.

    python benchmarks/processes.py [--rounds 9] [--only maml|plain|sharded|collectives]
    python benchmarks/processes.py --imagine 64

The ways take turns in each round, and a ratio is the median of the rounds' ratios. It needs two
idle cores. `collectives` times nothing: it counts what each kind of step sends. `--imagine`
counts the same for a larger group, in one process whose peers are PyTorch's fake back end.
"""

import argparse
import contextlib
import copy
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import ResNet, conv4
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn
from torch.utils._python_dispatch import TorchDispatchMode

import wholebatch as wb
from wholebatch.meta import MAML

MIB = 1 << 20
PROCESSES = 2
TASKS = 8
MICRO_BATCHES = 8


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True)
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(tokens)).mean(1))  # type: ignore[no-any-return]


def mlp(outputs: int = 10) -> nn.Module:
    hidden = (nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(1024, outputs))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def take_turns(ways: dict[str, Callable[[], None]], rounds: int) -> dict[str, list[float]]:
    """Each way's seconds in each round, until the slower process is done."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name, way in ways.items():
            dist.barrier()
            began = time.perf_counter()
            way()
            dist.barrier()
            times[name].append(time.perf_counter() - began)
    return {name: seconds[1:] for name, seconds in times.items()}


def ratio(times: dict[str, list[float]], above: str, below: str) -> str:
    ratios = [a / b for a, b in zip(times[above], times[below], strict=True)]
    seconds = f"{statistics.median(times[above]):.3f} s / {statistics.median(times[below]):.3f} s"
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}; {seconds})"


def adapt_and_score(maml: MAML, support: Tensor, query: Tensor, steps: int) -> Tensor:
    learner = maml.clone()
    for _ in range(steps):
        learner.adapt(F.cross_entropy(learner(support), torch.arange(len(support)) % 5))
    return F.cross_entropy(learner(query), torch.arange(len(query)) % 5)


def time_maml(rounds: int) -> None:
    maml, tasks = MAML(conv4(5), 0.1), torch.randn(TASKS, 2, 25, 1, 28, 28)
    optimizer = torch.optim.Adam(maml.parameters(), 0.0)
    own = tasks[dist.get_rank() :: PROCESSES]

    def step(tasks: Tensor, averages: bool) -> None:
        with wb.budget("256MiB"):
            for support, query in tasks:
                loss = adapt_and_score(maml, *wb.split((support, query)), steps=1)
                torch.autograd.backward(loss / len(tasks))
        if averages:
            wb.distributed.average_gradients(maml.parameters(), len(tasks))
            wb.distributed.average_buffers(maml)
        optimizer.step()
        optimizer.zero_grad()

    ways: dict[str, Callable[[], None]] = {
        "one": lambda: step(tasks, False) if dist.get_rank() == 0 else None,
        "two": lambda: step(own, True),
        "apart": lambda: step(own, False),
    }
    times = take_turns(ways, rounds)
    say(f"Task-parallel MAML, one process over two: {ratio(times, 'one', 'two')}")
    say(f"  the same with nothing sent:             {ratio(times, 'one', 'apart')}")


def time_plain(name: str, model: nn.Module, x: Tensor, rounds: int) -> None:
    x, y = x.roll(dist.get_rank(), 1), torch.randint(10, (len(x),))
    peer, wrapped = (nn.parallel.DistributedDataParallel(copy.deepcopy(model)) for _ in range(2))

    def with_no_sync() -> None:
        peer.zero_grad()
        pieces = list(zip(x.chunk(MICRO_BATCHES), y.chunk(MICRO_BATCHES), strict=True))
        for index, (inputs, labels) in enumerate(pieces, 1):
            with peer.no_sync() if index < len(pieces) else contextlib.nullcontext():
                torch.autograd.backward(F.cross_entropy(peer(inputs), labels) / len(pieces))

    def in_block(net: nn.Module, group: dist.ProcessGroup | None) -> None:
        net.zero_grad()
        with wb.budget("1GiB", micro_batch=len(x) // MICRO_BATCHES, batch_across=group):
            inputs, labels = wb.split((x, y))
            torch.autograd.backward(F.cross_entropy(net(inputs), labels))

    ways: dict[str, Callable[[], None]] = {
        "batch_across": lambda: in_block(model, dist.group.WORLD),
        "the wrapper in a block": lambda: in_block(wrapped, None),
    }
    times = take_turns(ways | {"peer": with_no_sync}, rounds)
    for way, net in zip(ways, (model, wrapped), strict=True):
        for ours, theirs in zip(net.parameters(), peer.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)
        say(f"{name}, {way} over DistributedDataParallel: {ratio(times, way, 'peer')}")


class Traffic(TorchDispatchMode):
    """Counts the bytes that FSDP's own collectives bring from the other processes."""

    gathered = reduced = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "allgather" in func.name():
            self.gathered += args[1].nbytes * (PROCESSES - 1)
        elif "reduce_scatter" in func.name():
            self.reduced += args[0].nbytes * (PROCESSES - 1)
        return func(*args, **(kwargs or {}))


def time_sharded(rounds: int) -> None:
    """Sixteen layers. The peer reshards after each micro-batch, and so holds as few weights."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(16)]
    model, x = nn.Sequential(*layers), torch.randn(128, 1024).roll(dist.get_rank(), 1)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    mesh = init_device_mesh("cpu", (PROCESSES,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)

    def step(rows: Tensor, share: int = 1) -> None:
        torch.autograd.backward(model(rows).square().mean() / share)

    def accumulate() -> None:
        model.zero_grad()
        for rows in x.chunk(MICRO_BATCHES):
            step(rows, MICRO_BATCHES)

    budgeted = wb.wrap(step, int(0.85 * weights), micro_batch=len(x) // MICRO_BATCHES)

    def in_block() -> None:
        model.zero_grad()
        budgeted(x)

    times = take_turns({"block": in_block, "peer": accumulate}, rounds)
    theirs = [copy.deepcopy(parameter.grad) for parameter in model.parameters()]
    with (traffic := Traffic()):  # type: ignore[no-untyped-call]
        accumulate()
    in_block()
    for parameter, gradient in zip(model.parameters(), theirs, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, rtol=1e-3, atol=1e-7)
    report = budgeted.report
    assert report is not None
    say(f"Sharded, a block over FSDP2 with accumulation: {ratio(times, 'block', 'peer')}")
    say(f"  weights {weights / MIB:.1f} MiB, the block's peak {report.peak_bytes / MIB:.1f} MiB")
    say(f"  FSDP2 gathers {traffic.gathered / MIB:.1f} MiB and reduces {traffic.reduced / MIB:.1f}")
    say(f"  the block receives {report.collective_bytes / MIB:.1f} MiB for both")


def count_collectives() -> None:
    def classify(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y)

    def classify_and_read(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        loss = classify(model, x, y)
        loss.item()
        return loss

    def contrast(model: nn.Module, a: Tensor, b: Tensor) -> Tensor:
        return F.cross_entropy(model(a) @ model(b).T, torch.arange(len(a)))

    vectors, labels = torch.randn(512, 784), torch.randint(10, (512,))
    pictures = torch.randn(2, 10, 1, 28, 28)
    maml = functools.partial(adapt_and_score, steps=5)
    steps: dict[str, tuple[nn.Module, Callable[..., Tensor], tuple[Tensor, ...]]] = {
        "MLP": (mlp(), classify, (vectors, labels)),
        "MLP, loss read before backward": (mlp(), classify_and_read, (vectors, labels)),
        "MLP, contrastive": (mlp(128), contrast, (vectors, vectors.flip(0))),
        "ResNet-18": (ResNet(18), classify, (torch.randn(4, 3, 32, 32), labels[:4])),
        "MLP, MAML with 5 steps": (MAML(mlp(5), 0.1), maml, (vectors[:10], vectors[10:20])),
        "Conv4, MAML with 5 steps": (MAML(conv4(5), 0.1), maml, tuple(pictures)),
    }
    say(f"{'':32}{'weights, MiB':>14}{'collectives':>13}{'MiB':>11}")
    for name, (model, loss_of, batch) in steps.items():
        with wb.budget("2GiB", batch_across=dist.group.WORLD) as run:
            torch.autograd.backward(loss_of(model, *wb.split(batch)))
        assert run.report is not None
        weights = sum(parameter.nbytes for parameter in model.parameters()) / MIB
        count, sent = run.report.collectives, run.report.collective_bytes / MIB
        say(f"{name:32}{weights:14.2f}{count:13}{sent:11.2f}")


def run(rank: int, folder: str, args: argparse.Namespace) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(f"{folder}/store", PROCESSES)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=PROCESSES)
    if args.only in (None, "maml"):
        time_maml(args.rounds)
    if args.only in (None, "plain"):
        time_plain("MLP", mlp(), torch.randn(4096, 784), args.rounds)
        time_plain("Transformer", Tagger(), torch.randint(1000, (64, 128)), args.rounds)
    if args.only in (None, "sharded"):
        time_sharded(args.rounds)
    if args.only in (None, "collectives"):
        count_collectives()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["maml", "plain", "sharded", "collectives"])
    parser.add_argument("--imagine", type=int, metavar="PROCESSES")
    args = parser.parse_args()
    if args.rounds < 1 or (args.imagine is not None and args.imagine < 1):
        parser.error("--rounds and --imagine must be 1 or more")
    if args.imagine is not None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.imagine)
        count_collectives()
        return
    with tempfile.TemporaryDirectory() as folder:
        spawn(run, (folder, args), PROCESSES)


if __name__ == "__main__":
    main()
