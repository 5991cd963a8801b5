"""SyncBatchNorm from operators that have rules. Each collective is a read."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .team import Team

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Stacked(torch.autograd.Function):
    """The tensors of all processes, each of which has a loss of its own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: "ProcessGroup") -> Tensor:
        ctx.group = group
        everyone = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(everyone, own, group)
        return torch.stack(everyone)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None


def _moments(x: Tensor, group: "ProcessGroup") -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the count of each channel, over all processes."""
    dims, count = [0, *range(2, x.dim())], x.numel() // x.size(1)
    variance, mean = torch.var_mean(x, dims, correction=0) if count else (x.sum(dims),) * 2
    own = torch.stack([mean, variance, torch.full_like(mean, count)])
    means, variances, counts = _Stacked.apply(own, group).unbind(1)
    total = counts.detach().sum(0)
    shares = counts.detach() / total
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0), total


def apply(
    team: Team,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: "ProcessGroup",
    _size: int,
) -> Tensor:
    if team.shares_batch or team.can_join(group):
        team.join(group, assembles=True)
    if team.shares_batch:
        return nn.functional.batch_norm(
            x, running_mean, running_var, weight, bias, True, momentum, eps
        )
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, variance, count = _moments(wide, group)
    with torch.no_grad():
        for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            if running is not None:
                running.lerp_(new.to(running.dtype), momentum)
    shape = (-1,) + (1,) * (x.dim() - 2)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    result = (wide - mean.view(shape)) * scale.view(shape)
    return (result if bias is None else result + bias.view(shape)).to(x.dtype)
