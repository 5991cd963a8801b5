"""The `Trainer` of transformers inside a memory budget."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _hosts, distributed
from ._batches import Parallel, Settings, split_each
from ._budget import keep
from ._hosts import Method
from ._limits import Memory

__all__ = ["wrap"]

Trainer = TypeVar("Trainer")


def wrap(
    trainer: Trainer,
    memory: Memory = None,
    *,
    micro_batch: int | None = None,
    in_dims: Any = 0,
    parallel: Parallel = None,
    **options: Any,
) -> Trainer:
    """Makes each training step of a `transformers.Trainer` a block, and returns `trainer`.

    Call it again to change the options. `trainer.report` is that of the last step. Evaluation has
    a batch size of its own and is left alone. Checkpoints are plain transformers.

    Args:
        trainer: A `Trainer`, or an instance of a subclass.
        memory: As for `budget`, and so are the other options.
        in_dims: The batch axis of all inputs, or a mapping from their names, with None for an
            input that has no batch. An input that it leaves out is split along 0.
        parallel: How several processes share a step. "batch" pads their rows to a common length
            and joins them into one batch. "tasks" gives each its own loss, and averages the
            gradients.

    >>> import transformers, wholebatch as wb
    >>> trainer = transformers.Trainer(model, args, train_dataset=data)  # doctest: +SKIP
    >>> wb.transformers.wrap(trainer, "8GiB").train()  # doctest: +SKIP
    """
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            "wholebatch.transformers.wrap: expected a transformers.Trainer, but got a "
            f'{type(trainer).__name__}. Write wrap(Trainer(model, ...), "8GiB").train().'
        )
    settings = Settings(memory, {"micro_batch": micro_batch, **options}, in_dims, parallel)
    _Adapter(trainer, settings).install()
    return trainer


class _Adapter:
    def __init__(self, trainer: Any, settings: Settings) -> None:
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise ValueError(
                "wholebatch.transformers.wrap: DeepSpeed and FSDP cannot run under a budget, which "
                "needs the whole model in each process. Leave them out of the TrainingArguments."
            )
        if trainer.args.n_gpu > 1:
            raise ValueError(
                f"wholebatch.transformers.wrap: the Trainer would spread each batch over "
                f"{trainer.args.n_gpu} GPUs with DataParallel, and a budget is for one device. "
                'Start a process for each with torchrun and pass parallel="batch", or choose one '
                "with CUDA_VISIBLE_DEVICES."
            )
        self.trainer, self.settings = trainer, settings
        self.parallel = settings.parallel(trainer.accelerator.num_processes)

    def install(self) -> None:
        _hosts.add_report(self.trainer)
        _hosts.override(self.trainer, "train", self._train)
        _hosts.override(self.trainer, "get_batch_samples", self._get_batch_samples)
        _hosts.override(self.trainer, "training_step", self._training_step)

    def _train(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        steps = self.trainer.args.gradient_accumulation_steps
        _hosts.explain_accumulation(
            "gradient_accumulation_steps", steps, "per_device_train_batch_size"
        )
        _hosts.override(self.trainer.accelerator, "prepare_model", self._prepare_model)
        return train(*args, **kwargs)

    def _prepare_model(
        self,
        prepare: Method,
        model: nn.Module,
        *args: Any,
        evaluation_mode: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Makes the replicas equal, and leaves out the DistributedDataParallel wrapper."""
        model = prepare(model, *args, evaluation_mode=True, **kwargs)
        if self.parallel is not None and not evaluation_mode:
            distributed.broadcast(model)
        return model

    def _get_batch_samples(
        self, get: Method, batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self.parallel != "batch":
            return get(batches, *args, **kwargs)
        # The loss is over the joined batch, so it divides by the tokens of all processes.
        with _hosts.replaced(self.trainer.args, "average_tokens_across_devices", True):
            return get(map(self._pad, batches), *args, **kwargs)

    def _training_step(
        self, step: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # With this option the Trainer multiplies the loss by the number of processes, to undo the
        # averaging of gradients. Those of a joined batch are not averaged.
        option = "average_tokens_across_devices"
        undoes_average = getattr(self.trainer.args, option) and self.parallel != "batch"
        with (
            _hosts.replaced(self.trainer.args, option, undoes_average),
            self.settings.block(self.parallel) as run,
        ):
            loss = keep(step(model, split_each(inputs, self.settings.in_dims), *args, **kwargs))
        self.trainer.report = run.report
        if self.parallel == "tasks" and self.trainer.accelerator.sync_gradients:
            distributed.average_gradients(model.parameters())
            distributed.average_buffers(model)
        return loss

    def _pad(self, inputs: Any) -> Any:
        """Pads the inputs as the collator would have padded the rows of all processes."""
        if not isinstance(inputs, Mapping):
            return inputs
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        own = {name: tuple(tensor.shape) for name, tensor in tensors.items()}, _padded_side(tensors)
        everyone: list[Any] = [None] * self.trainer.accelerator.num_processes
        torch.distributed.all_gather_object(everyone, own)
        shapes, sides = zip(*everyone, strict=True)
        side = next(filter(None, sides), None) or self._setting("padding_side", "right")

        padded: Any = copy.copy(inputs)
        for name, tensor in tensors.items():
            in_dims = self.settings.in_dims
            batch_dim = in_dims.get(name, 0) if isinstance(in_dims, Mapping) else in_dims
            margins = []
            for dim in reversed(range(tensor.dim()) if batch_dim is not None else ()):
                most = max(shape[name][dim] for shape in shapes if name in shape)
                extra = 0 if dim == batch_dim % tensor.dim() else most - tensor.size(dim)
                margins += [extra, 0] if side == "left" else [0, extra]
            if any(margins):
                padded[name] = nn.functional.pad(tensor, margins, value=self._filler(name))
        return padded

    def _filler(self, name: str) -> Any:
        if name.endswith("labels") or name in self.trainer.label_names:
            return self._setting("label_pad_token_id", -100)
        if name.endswith("input_ids"):
            return self._setting("pad_token_id", 0)
        if name.endswith("token_type_ids"):
            return self._setting("pad_token_type_id", 0)
        if name in ("input_values", "input_features"):
            return self._setting("padding_value", 0)
        return 1 if name == "special_tokens_mask" else 0

    def _setting(self, name: str, default: Any) -> Any:
        """Looks for a padding setting in the objects that the collator may use, in their order."""
        collator, processor = self.trainer.data_collator, self.trainer.processing_class
        sources = (
            collator,
            getattr(collator, "tokenizer", None),
            processor,
            getattr(processor, "tokenizer", None),
            getattr(self.trainer.model, "config", None),
        )
        values = (getattr(source, name, None) for source in sources)
        return next((value for value in values if value is not None), default)


def _padded_side(tensors: Mapping[str, Tensor]) -> str | None:
    """The side on which the attention mask shows padding, if it shows any."""
    mask = tensors.get("attention_mask")
    if mask is None or mask.dim() != 2 or mask.numel() == 0:
        return None
    if not mask[:, -1].all():
        return "right"
    return None if mask[:, 0].all() else "left"
