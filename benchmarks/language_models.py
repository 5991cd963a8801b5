"""Llama models for the benchmarks of fine-tuning, with random weights."""

from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn


def llama(dtype: torch.dtype, **sizes: int) -> nn.Module:
    config = transformers.LlamaConfig(max_position_embeddings=1 << 20, use_cache=False, **sizes)
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.train()


def in_4_bits(model: Any) -> Any:
    """With bitsandbytes' NF4 weights in all its decoder's linear layers."""
    import bitsandbytes

    for parent in list(model.model.modules()):
        for name, dense in parent.named_children():
            if isinstance(dense, nn.Linear):
                weight = dense.weight.detach()
                layer = bitsandbytes.nn.Linear4bit(
                    *reversed(weight.shape), False, weight.dtype, quant_type="nf4", device="meta"
                )
                layer.weight = bitsandbytes.nn.Params4bit(weight, quant_type="nf4", module=layer)
                setattr(parent, name, layer.to(weight.device))
    model.is_loaded_in_4bit = True
    return model


def with_adapters(model: Any, rank: int = 16) -> nn.Module:
    config = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    adapted: nn.Module = get_peft_model(model, config, autocast_adapter_dtype=False)
    return adapted.train()
