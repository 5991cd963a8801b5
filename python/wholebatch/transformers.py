"""The `Trainer` of transformers, and those of TRL, inside a memory budget."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _host_versions, _hosts, distributed
from ._batches import Parallel, Settings, split_each
from ._budget import budget, keep
from ._hosts import Method
from ._limits import Memory
from ._wrappers import is_compiled

__all__ = ["wrap"]

_host_versions.require("transformers")
_host_versions.require("accelerate")

Trainer = TypeVar("Trainer")

#: Where the sequences of a packed or padding-free batch begin. These have no batch axis.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")
#: The losses of GRPO that divide by the tokens of all the batches of an update.
_COUNTING_LOSSES = ("cispo", "dapo", "vespo")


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
    a batch size of its own and is left alone. Checkpoints are plain transformers. TRL's
    GRPOTrainer generates and computes its rewards before the block.

    Args:
        trainer: A `Trainer`, or an instance of a subclass, such as TRL's.
        memory: As for `budget`, and so are the other options.
        in_dims: The batch axis of all inputs, or a mapping from their names, with None for an
            input that has no batch. An input that it leaves out is split along 0.
        parallel: How several processes share a step. None gives what the Trainer would compute,
            under DDP or FSDP2. "batch" pads their rows to a common length and joins them into one
            batch. "tasks" gives each its own loss, and averages the gradients and the running
            statistics.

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
        self.is_sharded = trainer.is_fsdp_enabled
        if trainer.is_deepspeed_enabled or (
            self.is_sharded and not getattr(trainer.accelerator, "is_fsdp2", False)
        ):
            raise ValueError(
                "wholebatch.transformers.wrap: DeepSpeed and the first version of FSDP cannot run "
                'under a budget. Leave them out, or shard with fsdp_config={"version": 2}.'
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
        if self.is_sharded and self.parallel == "tasks":
            self.parallel = None  # That is what FSDP does.
        self.trl_classes = [
            kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")
        ]
        if self.parallel == "batch" and self.trl_classes:
            raise ValueError(
                f"wholebatch.transformers.wrap: the loss of TRL's {self.trl_classes[0].__name__} "
                'is written for the rows of one process, so parallel="batch" cannot join them. '
                "Leave parallel out, for the result of plain TRL in several processes."
            )
        # Such a trainer is given prompts, and makes the step's batch from them.
        self.generates = any("_prepare_inputs" in vars(kind) for kind in self.trl_classes)
        self.has_explained = False

    def install(self) -> None:
        _hosts.add_report(self.trainer)
        _hosts.override(self.trainer, "train", self._train)
        _hosts.override(self.trainer, "get_batch_samples", self._get_batch_samples)
        _hosts.override(self.trainer, "training_step", self._training_step)

    def _train(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        self.has_explained = False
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
        """With `parallel`, makes the replicas equal, and leaves out DistributedDataParallel."""
        if self.is_sharded or (
            self.parallel is None and self.trainer.accelerator.num_processes > 1
        ):
            return prepare(model, *args, evaluation_mode=evaluation_mode, **kwargs)
        model = prepare(model, *args, evaluation_mode=True, **kwargs)
        if self.parallel is not None and not evaluation_mode:
            distributed.broadcast(model)
        return model

    def _get_batch_samples(
        self, get: Method, batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self.parallel != "batch":
            samples, tokens = get(batches, *args, **kwargs)
        else:
            # The loss is over the joined batch, so it divides by the tokens of all processes.
            with _hosts.replaced(self.trainer.args, "average_tokens_across_devices", True):
                samples, tokens = get(map(self._pad, batches), *args, **kwargs)
        if not self.has_explained:  # Only a batch shows whether the Trainer counts its tokens.
            self.has_explained = True
            _hosts.explain_accumulation(
                "gradient_accumulation_steps",
                self.trainer.args.gradient_accumulation_steps,
                "per_device_train_batch_size",
                counts_tokens=self._counts_tokens(tokens),
            )
        return samples, tokens

    def _counts_tokens(self, tokens: object) -> bool:
        if self.generates:
            return getattr(self.trainer, "loss_type", None) in _COUNTING_LOSSES
        is_scaled = getattr(self.trainer, "loss_is_scaled_for_ga", None)
        return tokens is not None and is_scaled is not False

    def _training_step(
        self, step: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # With this option the Trainer multiplies the loss by the number of processes, to undo the
        # averaging of gradients. Those of a joined batch are not averaged.
        option = "average_tokens_across_devices"
        undoes_average = getattr(self.trainer.args, option) and self.parallel != "batch"
        run = self._block(self.parallel)
        with (
            _hosts.replaced(self.trainer.args, option, undoes_average),
            self._generating(run) if self.generates else self._entered(run),
        ):
            batch = inputs if self.generates else self._split(inputs)
            loss = keep(step(model, batch, *args, **kwargs))
        self.trainer.report = run.report
        if self.parallel == "tasks" and self.trainer.accelerator.sync_gradients:
            distributed.average_gradients(model.parameters())
            distributed.average_buffers(model)
        return loss

    def _block(self, parallel: Parallel) -> budget:
        compiles = self.trainer.args.torch_compile or is_compiled(self.trainer.model)
        return self.settings.block(parallel, host_compiles=compiles)

    def _split(self, inputs: Any) -> Any:
        in_dims = self.settings.in_dims
        if isinstance(inputs, Mapping) and isinstance(in_dims, int):
            in_dims = {name: in_dims for name in inputs if name not in _BOUNDARIES}
        if isinstance(inputs, Mapping) and isinstance(in_dims, Mapping):
            in_dims = {**dict.fromkeys(_BOUNDARIES), **in_dims}
        return split_each(inputs, in_dims)

    @contextlib.contextmanager
    def _entered(self, run: budget) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.trl_classes and self.settings.enabled:
                stack.enter_context(_untiled_head(self.trainer.model))
            with run:
                yield

    @contextlib.contextmanager
    def _generating(self, run: budget) -> Iterator[None]:
        """Enters the block only when `_prepare_inputs` has generated the step's batch."""
        trainer, has_entered = self.trainer, False
        prepare = trainer._prepare_inputs

        def prepare_and_enter(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_entered
            if has_entered:
                return self._split(prepare(*args, **kwargs))
            with self._scoring():
                batch = prepare(*args, **kwargs)
            stack.enter_context(self._entered(run))
            has_entered = True
            return self._split(batch)

        with (
            _hosts.replaced(trainer, "_prepare_inputs", prepare_and_enter),
            contextlib.ExitStack() as stack,
        ):
            yield
        if not has_entered and self.settings.enabled:
            raise RuntimeError(
                f"wholebatch: the training_step of {type(trainer).__name__} ran with no budget, "
                "since the block begins when _prepare_inputs has generated the batch, and it was "
                "not called. Call it or super().training_step, or leave wrap out and open a "
                "wb.budget yourself."
            )

    def _scoring(self) -> contextlib.AbstractContextManager[None]:
        """Makes a block of each pass that scores completions with the old or reference model."""
        name = "_get_per_token_logps_and_entropies"
        score = getattr(self.trainer, name, None)
        if score is None or not self.settings.enabled:
            return contextlib.nullcontext()

        def score_in_block(
            model: nn.Module,
            input_ids: Tensor,
            attention_mask: Tensor,
            logits_to_keep: int,
            batch_size: int | None = None,  # The budget takes its place.
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            with self._entered(self._block(None)):
                rows = split_each((input_ids, attention_mask), 0)
                return keep(score(model, *rows, logits_to_keep, None, *args, **kwargs))

        return _hosts.replaced(self.trainer, name, score_in_block)

    def _pad(self, inputs: Any) -> Any:
        """Pads the inputs as the collator would have padded the rows of all processes."""
        if not isinstance(inputs, Mapping):
            return inputs
        if any(name in inputs for name in _BOUNDARIES):
            raise ValueError(
                'wholebatch: parallel="batch" cannot join packed or padding-free batches, whose '
                'cu_seq_lens count the tokens of one process. Pass parallel="tasks": with '
                "average_tokens_across_devices, the Trainer divides by the tokens of them all."
            )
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


@contextlib.contextmanager
def _untiled_head(model: Any) -> Iterator[None]:
    """Has TRL's fused head compute its logits as one tile, with PyTorch's operators.

    The planner then cuts them as it does the rest. TRL's own tiles are slices of the batch, and its
    Triton kernels take pointers, so either would need the logits whole.
    """
    kernels, utils = "trl.kernels.chunked_logprob", "trl.trainer.utils"
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    with contextlib.ExitStack() as stack:
        if head is not None:
            for module, name, value in (
                (kernels, "TOKEN_CHUNK_SIZE", sys.maxsize),
                (kernels, "_TRITON_AVAILABLE", False),
                (kernels, "_MM_OUT_DTYPE", False),  # addmm with out_dtype has no rule.
                (utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", head.weight.size(0)),
            ):
                if hasattr(sys.modules.get(module), name):  # Not all releases have that head.
                    stack.enter_context(_hosts.replaced(sys.modules[module], name, value))
        yield


def _padded_side(tensors: Mapping[str, Tensor]) -> str | None:
    """The side on which the attention mask shows padding, if it shows any."""
    mask = tensors.get("attention_mask")
    if mask is None or mask.dim() != 2 or mask.numel() == 0:
        return None
    if not mask[:, -1].all():
        return "right"
    return None if mask[:, 0].all() else "left"
