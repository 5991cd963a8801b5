"""Lightning inside a memory budget. It serves both `lightning` and `pytorch_lightning`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import _host_versions, _hosts, distributed
from ._batches import Parallel, Settings, split_each
from ._budget import keep
from ._hosts import Method
from ._limits import Memory
from ._modes import unrecorded
from ._wrappers import is_compiled

__all__ = ["wrap"]

_host_versions.require("lightning", "pytorch_lightning")

Trainer = TypeVar("Trainer")


def wrap(
    trainer: Trainer,
    memory: Memory = None,
    *,
    micro_batch: int | None = None,
    in_dims: Any = 0,
    parallel: Parallel = None,
    weight: Callable[[Any], float] | None = None,
    **options: Any,
) -> Trainer:
    """Makes each training, validation, test and prediction step a block, and returns `trainer`.

    Call it again to change the options. `trainer.report` is that of the last step. Checkpoints are
    plain Lightning.

    Args:
        trainer: A `Trainer` on one device, with a DDP strategy, or with a `ModelParallelStrategy`
            whose model is sharded by `fully_shard`.
        memory: As for `budget`, and so are the other options.
        in_dims: The batch axis of the batch's tensors, as the `dim` of `split`. With None the step
            calls `split` itself.
        parallel: How several processes share a training step. None gives what the strategy would
            compute. "batch" joins their rows into one batch. "tasks" gives each its own loss, and
            averages the gradients and the running statistics.
        weight: For "tasks", a function from a process's batch to its weight in the average, such
            as its number of tasks. Without it all weigh the same.

    >>> import lightning as L, wholebatch as wb
    >>> trainer = wb.lightning.wrap(L.Trainer(max_epochs=3, logger=False), "2GiB")
    >>> trainer.fit(module, loader)  # doctest: +SKIP
    """
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    package = next((p for p in packages if p and isinstance(trainer, p.Trainer)), None)
    if package is None:
        raise TypeError(
            "wholebatch.lightning.wrap: expected a Lightning Trainer, but got a "
            f'{type(trainer).__name__}. Write wrap(Trainer(...), "2GiB").fit(module, loader).'
        )
    _host_versions.require(package.__name__.partition(".")[0])
    settings = Settings(memory, {"micro_batch": micro_batch, **options}, in_dims, parallel)
    if weight is not None and not (parallel == "tasks" and callable(weight)):
        raise TypeError(
            'wholebatch.lightning.wrap: weight goes with parallel="tasks", and is a function of '
            "the batch, such as lambda batch: len(batch[0])."
        )
    _Adapter(trainer, settings, weight).install(package.strategies)
    return trainer


class _Adapter:
    def __init__(self, trainer: Any, settings: Settings, weight: Method | None) -> None:
        self.trainer, self.settings, self.weight = trainer, settings, weight
        self.parallel = settings.parallel(trainer.world_size)
        self.has_explained = False

    def install(self, strategies: Any) -> None:
        strategy = self.trainer.strategy
        is_ddp = isinstance(strategy, strategies.DDPStrategy)
        is_sharded = isinstance(strategy, getattr(strategies, "ModelParallelStrategy", ()))
        is_known = is_ddp or is_sharded or isinstance(strategy, strategies.SingleDeviceStrategy)
        if not is_known or strategy.handles_gradient_accumulation:  # DeepSpeed counts as DDP.
            raise ValueError(
                f"wholebatch.lightning.wrap: {type(strategy).__name__} cannot run under a budget. "
                'Use one device, strategy="ddp", or a ModelParallelStrategy with fully_shard.'
            )
        if is_sharded and self.parallel == "tasks":
            if self.weight is not None:
                raise ValueError(
                    "wholebatch.lightning.wrap: fully_shard gives all processes the same weight. "
                    "Leave out weight, and scale each process's loss instead."
                )
            self.parallel = None
        _hosts.add_report(self.trainer)
        if is_ddp:
            _hosts.override(strategy, "configure_ddp", self._configure_ddp)
        # The closure is the training step and its backward pass. Clipping and the update follow.
        loop = self.trainer.fit_loop.epoch_loop.automatic_optimization
        _hosts.override(loop, "_make_closure", self._make_closure)
        _hosts.override(strategy, "training_step", self._training_step)
        for name in ("validation_step", "test_step", "predict_step"):
            _hosts.override(strategy, name, self._evaluation_step)

    def _configure_ddp(self, configure: Method) -> None:
        """With `parallel`, makes the replicas equal, and leaves out the wrapper."""
        if self.parallel is None:
            if self.trainer.world_size > 1:
                configure()
            return
        strategy = self.trainer.strategy
        if self.parallel == "batch" and strategy._layer_sync:  # The block's BatchNorm is global.
            strategy.model = strategy._layer_sync.revert(strategy.model)
        distributed.broadcast(strategy.model)

    def _make_closure(self, make: Method, step_arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if (steps := self.trainer.accumulate_grad_batches) > 1 and not self.has_explained:
            self.has_explained = True
            _hosts.explain_accumulation("accumulate_grad_batches", steps, "the loader's batch_size")
        closure = make(step_arguments, *args, **kwargs)
        batch = next(iter(step_arguments.values()))
        _hosts.override(closure, "closure", functools.partial(self._run_closure, batch))
        return closure

    def _run_closure(self, batch: Any, closure: Method, *args: Any, **kwargs: Any) -> Any:
        if self.parallel != "tasks":
            with self._block(self.parallel):
                return closure(*args, **kwargs)
        gradients, strategy = self._averaged_on_use(batch), self.trainer.strategy
        # It calls `on_after_backward`, which under DistributedDataParallel sees the average.
        backward = functools.partial(gradients.call, strategy.backward)
        with self._block(self.parallel), _hosts.replaced(strategy, "backward", backward):
            result = closure(*args, **kwargs)
        gradients.average()
        distributed.average_buffers(self.trainer.lightning_module)
        return result

    def _training_step(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        module = self.trainer.lightning_module
        if module.automatic_optimization:  # The closure has opened the block.
            return self._call_split(step, batch, *args, **kwargs)
        with self._block(self.parallel), contextlib.ExitStack() as stack:
            if self.parallel == "tasks":
                stack.enter_context(self._averaged_on_use(batch).watching(self.trainer.optimizers))
            result = self._call_split(step, batch, *args, **kwargs)
        if self.parallel == "tasks":
            distributed.average_buffers(self.trainer.lightning_module)
        return result

    def _evaluation_step(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        with self._block(None):
            return self._call_split(step, batch, *args, **kwargs)

    def _call_split(self, step: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch = split_each(batch, self.settings.in_dims)
        if (results := self.trainer._results) is not None:
            results.batch = batch  # Logged means are weighted by its size.
        return keep(step(batch, *args, **kwargs))

    @contextlib.contextmanager
    def _block(self, parallel: Parallel) -> Iterator[None]:
        compiles = is_compiled(self.trainer.lightning_module)
        with (
            _postponed_logs(self.trainer._results, parallel),
            self.settings.block(parallel, host_compiles=compiles) as run,
        ):
            yield
            # Some of torchmetrics' states are lists of predictions.
            modules = self.trainer.lightning_module.modules()
            keep([module.metric_state for module in modules if hasattr(module, "metric_state")])
        self.trainer.report = run.report

    def _averaged_on_use(self, batch: Any) -> "_AveragedOnUse":
        weight = 1 if self.weight is None else self.weight(batch)
        return _AveragedOnUse(self.trainer.lightning_module, weight)


def _already_global(value: Tensor, **_: object) -> Tensor:
    return value


@contextlib.contextmanager
def _postponed_logs(results: Any, parallel: Parallel) -> Iterator[None]:
    """Logs tensors after the body, or when it asks for the metrics.

    In a block each `sync_dist` would be a read, and a failure would leave tensors with no data.
    """
    if results is None:
        yield
        return
    log, metrics = results.log, results.metrics
    postponed: list[Method] = []
    was_empty = not results

    def postpone(fx: str, name: str, value: object, **options: Any) -> None:
        if parallel == "batch":
            options["sync_dist_fn"] = _already_global
        # Lightning asks an empty collection for no metrics, so the first value is logged at once.
        if isinstance(value, Tensor) and results:
            postponed.append(functools.partial(log, fx, name, value, **options))
        else:
            log(fx, name, value, **options)

    def catch_up() -> None:
        while postponed:
            postponed.pop(0)()

    def current_metrics(*args: Any, **kwargs: Any) -> Any:
        catch_up()
        return metrics(*args, **kwargs)

    try:
        with (
            _hosts.replaced(results, "log", postpone),
            _hosts.replaced(results, "metrics", current_metrics),
        ):
            yield
    except BaseException:
        if was_empty:
            results.clear()
        raise
    catch_up()


class _AveragedOnUse(TorchFunctionMode):
    """Averages a module's gradients when a step first looks at one after a backward pass.

    That is before clipping, however it is written, and once for any number of backward passes, so
    processes may have unequal numbers of tasks. Gradients that the step assigns itself are averaged
    when an optimizer steps.
    """

    def __init__(self, module: torch.nn.Module, weight: float) -> None:
        self.module, self.weight = module, weight
        self.parameters = {id(parameter) for parameter in module.parameters()}
        self.is_averaged = self.follows_backward = False

    def call(self, function: Method, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def watching(self, optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[None]:
        with self, contextlib.ExitStack() as hooks:
            for optimizer in optimizers:
                hooks.enter_context(optimizer.register_step_pre_hook(self.average))
            yield
        if self.follows_backward:
            self.average()

    def average(self, *_: object, is_look: bool = False) -> None:
        if self.is_averaged:
            return
        # Two flags go along as empty gradients. They cost no bytes, and after the averaging a
        # gradient exists on all processes if it existed on one.
        with unrecorded():
            looks, is_idle = flags = torch.empty(0), torch.empty(0)
            looks.grad = torch.empty(0) if is_look else None
            is_idle.grad = None if self.follows_backward else torch.empty(0)
        self.follows_backward = False
        distributed.average_gradients([*self.module.parameters(), *flags], self.weight)
        if looks.grad is not None and is_idle.grad is not None:
            raise RuntimeError(
                "wholebatch: one process uses the gradients, as clipping does, while another has "
                "run no backward pass and has gone on to the optimizer, so their weights would "
                "differ. A process with no tasks must call manual_backward too, as on "
                "0 * sum(p.sum() for p in self.parameters())."
            )
        self.is_averaged = True

    def __torch_function__(
        self,
        func: Method,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            self.is_averaged, self.follows_backward = False, True
        elif getattr(func, "__self__", None) is Tensor.grad and id(args[0]) in self.parameters:
            if func.__name__ == "__set__":
                self.is_averaged = False
            elif self.follows_backward:
                self.average(is_look=True)
        return func(*args, **(kwargs or {}))
