"""Lightning and the Trainer in two Gloo processes give the result of one plain process.

Run as a program, this file is those processes. Each scenario takes a rank, or None for the plain
run on everything, and returns what is compared. Those in `AS_THE_HOST` are compared with the same
two processes without wholebatch.
"""

import contextlib
import functools
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import wholebatch as wb
from parallel import state_of
from support import assert_same, needs, snapshot

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
import hosts  # noqa: E402


def fit(module, batches, rank, cut, host=None, **options):
    """Rank 0 gets the rows of each batch up to `cut`, and rank 1 the rest."""
    if rank is None:
        trainer = hosts.lightning_trainer(**host or {})
    else:
        part = slice(cut, None) if rank else slice(cut)
        batches = [[tensor[part] for tensor in batch] for batch in batches]
        ddp = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        trainer = hosts.lightning_trainer(**ddp | (host or {}))
        wb.lightning.wrap(trainer, micro_batch=2 + rank, **options)
        with torch.no_grad():
            next(module.parameters()).add_(rank)  # The adapter makes the replicas equal.
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return {"weights": module.state_dict(), "logs": dict(trainer.callback_metrics)}


def lightning_batch(rank, _folder, cut=5):
    host = {"gradient_clip_val": 0.1}
    return fit(hosts.Classifier(), list(hosts.rows()), rank, cut, host, parallel="batch")


def maml(rank, _folder, manual):
    options = {"parallel": "tasks", "in_dims": 1, "weight": lambda batch: len(batch[0])}
    return fit(hosts.Maml(manual), [hosts.tasks(3)], rank, 1, **options)


def maml_with_assigned_gradients(rank, _folder):
    class Assigning(hosts.Maml):
        def training_step(self, batch, _index):
            loss = self.task_loss(*(tensor[0] for tensor in batch))
            if len(batch[0]) == 2:
                loss = (loss + self.task_loss(*(tensor[1] for tensor in batch))) / 2
            parameters = list(self.parameters())
            for p, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                p.grad = gradient
            self.log("loss", loss, sync_dist=True)
            self.optimizers().step()

    return fit(Assigning(manual=True), [hosts.tasks(2)], rank, 1, parallel="tasks", in_dims=1)


def maml_that_clips_in_a_hook(rank, _folder):
    class Clipping(hosts.Maml):
        def on_after_backward(self):
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    options = {"parallel": "tasks", "in_dims": 1, "weight": lambda batch: len(batch[0])}
    return fit(Clipping(), [hosts.tasks(3)], rank, 1, **options)


def maml_with_an_idle_process(rank, _folder):
    class Advised(hosts.Maml):
        def training_step(self, batch, index):
            if len(batch[0]) > 0:
                return super().training_step(batch, index)
            self.optimizers().zero_grad()
            self.manual_backward(0 * sum(p.sum() for p in self.parameters()))
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.optimizers().step()

    options = {"parallel": "tasks", "in_dims": 1, "weight": lambda batch: len(batch[0])}
    if rank is not None:
        with pytest.raises(RuntimeError, match="must call manual_backward too"):
            fit(hosts.Maml(manual=True), [hosts.tasks(3)], rank, 0, **options)
    return fit(Advised(manual=True), [hosts.tasks(3)], rank, 0, **options)


def trainer(rank, folder, parallel, side="right", **arguments):
    collator = functools.partial(hosts.collate, side=side)
    size = {"per_device_train_batch_size": 12 if rank is None else 6}
    trainer = hosts.hf_trainer(folder, collator=collator, max_grad_norm=0.5, **size, **arguments)
    if rank is not None:
        wb.transformers.wrap(trainer, micro_batch=2 + rank, parallel=parallel)
    trainer.train()
    return {"weights": trainer.model.state_dict(), "logs": hosts.hf_outcome(trainer)["logs"]}


SCENARIOS = {
    "lightning batch": lightning_batch,
    "lightning batch with an empty process": functools.partial(lightning_batch, cut=0),
    "maml": functools.partial(maml, manual=False),
    "manual maml": functools.partial(maml, manual=True),
    "maml with assigned gradients": maml_with_assigned_gradients,
    "maml that clips in a hook": maml_that_clips_in_a_hook,
    "maml with an idle process": maml_with_an_idle_process,
    "trainer batch": functools.partial(trainer, parallel="batch", eval_strategy="epoch"),
    "trainer batch padded on the left": functools.partial(
        trainer, parallel="batch", side="left", average_tokens_across_devices=False
    ),
    "trainer tasks": functools.partial(trainer, parallel="tasks"),
}


class Manual(hosts.Classifier):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index)["loss"])
        self.optimizers().step()


class Sharded(hosts.Classifier):
    def configure_model(self):
        fully_shard(self.network[0], mesh=self.device_mesh["data_parallel"])
        fully_shard(self.network, mesh=self.device_mesh["data_parallel"])


def lightning_as_host(rank, _folder, is_wrapped, kind=hosts.Classifier, parallel=None, **host):
    module, strategy = kind(), "ddp"
    if kind is Sharded:
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
        host["precision"] = None  # It takes no other, and leaves the model in float64.
    trainer = hosts.lightning_trainer(
        strategy=strategy, devices=2, use_distributed_sampler=False, **host
    )
    if is_wrapped:
        wb.lightning.wrap(trainer, micro_batch=2 + rank, parallel=parallel)
    part = slice(None) if parallel and not is_wrapped else slice(5, None) if rank else slice(5)
    batches = DataLoader([[t[part] for t in batch] for batch in hosts.rows()], batch_size=None)
    trainer.fit(module, batches, batches)
    assert not is_wrapped or trainer.report.sweeps
    return {"weights": module.state_dict(), "loss": trainer.callback_metrics["loss"]}


@contextlib.contextmanager
def as_on_gpus():
    """Accelerate shards only on GPUs. Told that it has some, it does so on its CPU."""
    states = accelerate.state
    states.AcceleratorState._reset_state()
    with (
        mock.patch.dict(
            states.PartialState(cpu=True)._shared_state,
            distributed_type=accelerate.DistributedType.MULTI_GPU,
        ),
        mock.patch.object(states.AcceleratorState, "_reset_state"),
        mock.patch.dict(os.environ),
    ):
        yield
    states.AcceleratorState._reset_state(reset_partial_state=True)


def trainer_as_host(rank, folder, is_wrapped, **arguments):
    with as_on_gpus() if "fsdp" in arguments else contextlib.nullcontext():
        trainer = hosts.hf_trainer(
            folder, max_grad_norm=0.5, per_device_train_batch_size=3, **arguments
        )
        if is_wrapped:
            wb.transformers.wrap(trainer, micro_batch=1 + rank)
        trainer.train()
        assert trainer.is_fsdp_enabled == ("fsdp" in arguments)
        assert not is_wrapped or trainer.report.collectives
        return hosts.hf_outcome(trainer)


def accelerate_loop(rank, _folder, is_wrapped):
    accelerate.state.AcceleratorState._reset_state()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = hosts.Classifier().network
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, hosts.rows(48, 6))
    losses = []
    for batch in loader:
        with accelerator.accumulate(model), wb.budget(micro_batch=2 + rank, enabled=is_wrapped):
            x, y = wb.split(batch)
            loss = torch.nn.functional.cross_entropy(model(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(accelerator.gather(loss.detach()))
    return {"weights": model.state_dict(), "losses": losses}


AS_THE_HOST = {
    "lightning": functools.partial(
        lightning_as_host, accumulate_grad_batches=2, gradient_clip_val=0.1
    ),
    "manual lightning": functools.partial(lightning_as_host, kind=Manual),
    "sharded lightning": functools.partial(lightning_as_host, kind=Sharded),
    "sharded lightning batch": functools.partial(lightning_as_host, kind=Sharded, parallel="batch"),
    "trainer": functools.partial(trainer_as_host, gradient_accumulation_steps=2),
    "accelerate": accelerate_loop,
    "sharded trainer": functools.partial(trainer_as_host, fsdp=True, fsdp_config={"version": 2}),
}


def with_and_without(scenario, rank, folder):
    return {side: state_of(run=scenario(rank, folder, side)) for side in (False, True)}


def work(rank, folder):
    torch.set_default_dtype(torch.float64)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    outcomes = {}
    pairs = {name: functools.partial(with_and_without, run) for name, run in AS_THE_HOST.items()}
    for name, scenario in (SCENARIOS | pairs).items():
        try:
            outcomes[name] = scenario(rank, folder)
        except Exception:
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, folder]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes_give_the_result_of_one(outcomes, name, tmp_path, float64):
    first, second = (outcome[name] for outcome in outcomes)
    assert isinstance(first, dict) and isinstance(second, dict), f"{first}\n{second}"
    assert_same(snapshot(run=first), snapshot(run=second), 0)
    expected = SCENARIOS[name](None, tmp_path)
    assert_same(snapshot(run=first), snapshot(run=expected))


SHARDS_IN_LIGHTNING = needs("lightning", "2.3", "no strategy uses fully_shard")
MARKS = {
    "sharded lightning": SHARDS_IN_LIGHTNING,
    "sharded lightning batch": SHARDS_IN_LIGHTNING,
    "sharded trainer": needs("accelerate", "1.6", "no plugin uses fully_shard"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in AS_THE_HOST]
)
def test_by_default_the_result_is_the_hosts_own(outcomes, name):
    for outcome in (each[name] for each in outcomes):
        assert isinstance(outcome, dict), outcome
        assert_same(outcome[True], outcome[False], 1e-10)


if __name__ == "__main__":
    transformers.Trainer, transformers.GPT2LMHeadModel  # noqa: B018 (Imported once, before the fork.)
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), 2, start_method="fork")
