"""What the examples for several processes share: joining the group, and their common flags."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, but got {text}")
    return int(text)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--memory", help="each process's budget (default: a share of what is free)")
    parser.add_argument("--micro-batch", type=positive, help="the most rows in a micro-batch")
    parser.add_argument("--cpu", action="store_true", help="compute on the CPU, even beside a GPU")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def own_memory(args: argparse.Namespace, device: torch.device) -> str | None:
    """The processes of one machine have a GPU each, but share its main memory."""
    if args.memory is not None or device.type != "cpu":
        return args.memory  # type: ignore[no-any-return]
    return f"{80 / int(os.environ.get('LOCAL_WORLD_SIZE', 1))}%"


@contextlib.contextmanager
def process_group(cpu: bool) -> Iterator[torch.device]:
    """Joins the processes that torchrun has started, or makes a group of this one alone."""
    device = torch.device("cpu")
    if torch.cuda.is_available() and not cpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield device
        return
    backend = "gloo" if device.type == "cpu" else "nccl"
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def own_share(count: int) -> range:
    """This process's part of `count` items. The parts lie in rank order, and may be empty."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return range(count * rank // size, count * (rank + 1) // size)


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
