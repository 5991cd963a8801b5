"""Keras on its torch back end. Each step is a block.

The blocks go around `train_function` and its kin, and so lie outside `torch.compile`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from .. import _hosts
from .._batches import Settings, split_each
from .._budget import keep
from .._errors import BudgetError
from .._hosts import Method
from .._limits import Memory
from .._modes import unrecorded
from ._optimizers import explain_accumulation, optimizers_of

#: Takes the batches of `steps_per_execution` steps.
Function = Callable[[list[Any]], Any]

_PROCESSES = (
    "wholebatch: with torch.distributed initialised, Keras puts the model in "
    "DistributedDataParallel, which this adapter does not support. Train it in one process, or "
    "write the loop with wholebatch.budget."
)


class Adapter:
    def __init__(self, model: Any, memory: Memory, options: dict[str, Any]) -> None:
        self.model = model
        in_dims = options.pop("in_dims", 0)
        self.settings = Settings(memory, options, in_dims)

    def install(self) -> None:
        runners = {"train": self._train, "test": self._test, "predict": self._predict}
        for kind, runner in runners.items():
            handler = functools.partial(self._make, f"{kind}_function", runner)
            _hosts.override(self.model, f"make_{kind}_function", handler)

    def _make(self, name: str, runner: Method, make: Method, *args: Any, **kwargs: Any) -> Any:
        before = getattr(self.model, name)
        result = make(*args, **kwargs)
        if (function := getattr(self.model, name)) is before or not self.settings.enabled:
            return result
        if getattr(self.model, "ddp_model", None) is not None:
            setattr(self.model, name, None)
            raise RuntimeError(_PROCESSES)
        if name == "train_function":
            explain_accumulation(self.model)
        setattr(self.model, name, functools.partial(runner, function))
        return result

    def _step(self, function: Function, batch: Any) -> Any:
        compiles = self.model.jit_compile is True and not self.model.run_eagerly
        with _whole_budget_errors(), self.settings.block(host_compiles=compiles) as run:
            result = keep(function([split_each(batch, self.settings.in_dims)]))
            keep([variable.value for variable in self.model.variables])  # The step may build them.
        self.model.report = run.report
        return result

    def _train(self, function: Function, batches: list[Any]) -> Any:
        logs = {}
        update = _update_after if _ignores_update(self.model) else _update_inside
        for batch in batches:
            with update(self.model):
                logs = self._step(function, batch)
        return logs

    def _test(self, function: Function, batches: list[Any]) -> Any:
        logs = {}
        for batch in batches:
            logs = self._step(function, batch)
        return logs

    def _predict(self, function: Function, batches: list[Any]) -> Any:
        outputs = [self._step(function, batch) for batch in batches]
        if len(outputs) == 1:
            return outputs[0]
        return keras.tree.map_structure(lambda *parts: torch.cat(parts), *outputs)


@contextlib.contextmanager
def _whole_budget_errors() -> Iterator[None]:
    """Keras rebuilds an error that leaves a layer from its message, and so drops its numbers."""
    try:
        yield
    except BudgetError as error:
        first = error
        while not first.needed_bytes and isinstance(first.__context__, BudgetError):
            first = first.__context__
        error.needed_bytes, error.budget_bytes = first.needed_bytes, first.budget_bytes
        raise


def _is_from_keras(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("keras.")


def _ignores_update(model: Any) -> bool:
    """Whether only Keras's own code runs after the update, so that nothing looks at its result."""
    metrics = [part for each in model.metrics for part in (each, *getattr(each, "metrics", ()))]
    functions = [metric._fn for metric in metrics if getattr(metric, "_fn", None)]
    methods = [model.train_step, model.compute_metrics, model.get_metrics_result]
    methods.append(type(model).make_train_function)
    return model.optimizer is not None and all(map(_is_from_keras, methods + metrics + functions))


@contextlib.contextmanager
def _update_after(model: Any) -> Iterator[None]:
    """Postpones the update. In a block it would hold a second copy of all that it changes."""
    updates = []

    def postpone(gradients: list[Any], variables: list[Any]) -> None:
        updates.append((keep(gradients), variables))

    with _hosts.replaced(model.optimizer, "apply", postpone):
        yield
    with torch.no_grad():
        for update in updates:
            model.optimizer.apply(*update)


@contextlib.contextmanager
def _update_inside(model: Any) -> Iterator[None]:
    """Runs the update in the block. Optimizers are built unrecorded, to outlive a failure."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers_of(model):
            if not optimizer.built:
                build = functools.partial(_build_unrecorded, optimizer.build)
                stack.enter_context(_hosts.replaced(optimizer, "build", build))
        yield


def _build_unrecorded(build: Method, variables: list[Any]) -> None:
    with unrecorded():
        build(variables)
