"""Real processes in Gloo groups on loopback. They start once, and then run many checks."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import wholebatch as wb
from support import assert_same, run_step, snapshot
from wholebatch import _trees

#: How a batch of nine rows is shared by one, two and three processes. Others are shared likewise.
SHARES = {1: (9,), 2: (7, 2), 3: (7, 2, 0)}
#: Far more than any check takes. It is reached only if one hangs.
PATIENCE = 300
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _serve(rank, size, folder, timeout, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    groups = {n: dist.new_group(list(range(n)), timeout) for n in range(1, size)}
    groups[size] = dist.group.WORLD
    while (task := pipe.recv()) is not None:
        function, members, args = task
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        try:
            with warnings.catch_warnings():
                pipe.send((True, function(groups[members], *args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Processes:
    """`run(function, size, *args)` calls `function(group, *args)` in `size` processes."""

    def __init__(self, size=3, timeout=PATIENCE):
        self.size, self.timeout, self.workers = size, timeout, []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "wholebatch", "pytest"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            pipe, other_end = context.Pipe()
            args = (rank, self.size, self.folder.name, self.timeout, other_end)
            process = context.Process(target=_serve, args=args, daemon=True)
            process.start()
            other_end.close()
            self.workers.append((process, pipe))

    def stop(self):
        if self.workers:
            for process, _ in self.workers:
                process.kill()
                process.join()
            self.workers = []
            self.folder.cleanup()

    def run(self, function, size, *args, dying=None):
        """Returns the results by rank, with None for the rank that is `dying`."""
        if not self.workers:
            self.start()
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self.workers[:size])}
        results = [None] * size
        try:
            for pipe in waiting:
                pipe.send((function, size, args))
            waiting = {pipe: rank for pipe, rank in waiting.items() if rank != dying}
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, f"ranks {list(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                has_passed, results[rank] = ready[0].recv()
                if not has_passed:
                    pytest.fail(f"on rank {rank}:\n{results[rank]}", pytrace=False)
        except BaseException:
            self.stop()
            raise
        return results


def own_rows(tensor, group, dim=0, shares=None):
    shares = shares or SHARES[group.size()]
    begin, end = (
        round(tensor.size(dim) * sum(shares[:rank]) / sum(shares))
        for rank in (group.rank(), group.rank() + 1)
    )
    return tensor.narrow(dim, begin, end - begin)


def splitter(group, shares=None):
    """A `split` that takes the whole batch, and passes on only this process's rows."""

    def split(tree, dim=0):
        return wb.split(_trees.map_tensors(lambda t: own_rows(t, group, dim, shares), tree), dim)

    return split


def from_all(value, group):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def assert_replicas_equal(state, group):
    """`state` is a snapshot, which must have the same bits on every process."""
    assert_same(state, from_all(state, group)[0], tolerance=0)


def assert_joined(group, step, *args, shares=None, draws=False, tolerance=None, **options):
    """Checks `step(split, *args)` across the group against one process. Returns the report.

    The reference is plain PyTorch, or a block if the step `draws`. Each process is seeded by rank.
    """
    expected, _ = run_step(lambda *a: step(wb.split, *a), *args, enabled=draws)
    actual, report = run_step(
        lambda *a: step(splitter(group, shares), *a),
        *args,
        seed=group.rank(),
        batch_across=group,
        **options,
    )
    torch.manual_seed(1)
    assert_same(actual, expected, tolerance)
    assert_replicas_equal(actual, group)
    return report


def failure_of(group, step, model, **options):
    """The error of a block that must fail and change nothing, after which the group must work."""
    before = snapshot(model=model)
    with pytest.raises(BaseException) as caught, wb.budget(batch_across=group, **options):
        step(model)
    assert_same(snapshot(model=model), before, tolerance=0)
    linear = from_all(torch.nn.Linear(2, 2), group)[0]
    x = torch.arange(18.0).view(9, 2)
    assert_joined(group, lambda split, net: net(split(x)).square().sum().backward(), linear)
    return caught.value
