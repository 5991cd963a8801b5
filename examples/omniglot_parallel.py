"""Second-order MAML on Omniglot, with the tasks of each meta-batch shared between processes.

    torchrun --nproc-per-node 2 examples/omniglot_parallel.py omniglot.tar.xz --memory 64MiB

Each process adapts to its own tasks, in a block of its own, and one call then averages the
gradients. The result does not depend on the number of processes.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from launch import make_parser, own_memory, own_share, positive, process_group, say
from omniglot import (
    WAYS,
    Task,
    accumulate_gradient,
    conv4,
    evaluate,
    load,
    sample_task,
    with_rotations,
)
from torch import Tensor

import wholebatch as wb
from wholebatch.meta import MAML


def train(maml: MAML, images: Tensor, args: argparse.Namespace, device: torch.device) -> None:
    images = with_rotations(images)
    optimizer = torch.optim.Adam(maml.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    seeds = torch.Generator().manual_seed(args.seed)
    losses = torch.zeros((), device=device)
    for iteration in range(1, args.iterations + 1):
        task_seeds = torch.randint(1 << 31, (args.tasks,), generator=seeds).tolist()
        tasks = []
        for index in own_share(args.tasks):
            task = sample_task(images, args.ways, torch.Generator().manual_seed(task_seeds[index]))
            tasks.append(Task(*(tensor.to(device) for tensor in task)))
        if tasks:
            with wb.budget(own_memory(args, device), micro_batch=args.micro_batch):
                loss = accumulate_gradient(maml, tasks)
            losses += loss * len(tasks)
        wb.distributed.average_gradients(maml.parameters(), weight=len(tasks))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        if iteration % 100 == 0 or iteration == args.iterations:
            dist.all_reduce(losses)
            count = args.tasks * ((iteration - 1) % 100 + 1)
            say(f"iteration {iteration}: loss {losses.item() / count:.4f}")
            losses.zero_()


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("data", type=Path, help="omniglot.tar.xz, or the folder it unpacks to")
    parser.add_argument("--iterations", type=positive, default=500, help="outer steps")
    parser.add_argument("--tasks", type=positive, default=4, help="of all processes, in a step")
    parser.add_argument("--ways", type=positive, default=20, help="classes in a training task")
    parser.add_argument("--eval-tasks", type=positive, default=1000, help="tasks to score")
    parser.add_argument("--filters", type=positive, default=32, help="channels of each layer")
    parser.add_argument("--lr", type=float, default=0.01, help="Adam's initial rate")
    args = parser.parse_args(argv)
    if args.ways < WAYS:
        parser.error(f"--ways must be {WAYS} or more")
    if not args.data.exists():
        parser.error(f"{args.data} does not exist")

    training, test = load(args.data)
    with process_group(args.cpu) as device:
        torch.manual_seed(args.seed)
        maml = MAML(conv4(args.filters, args.ways), 1.0).to(device)
        wb.distributed.broadcast(maml)
        train(maml, training, args, device)
        if dist.get_rank() == 0:
            evaluate(maml.cpu(), test, args.eval_tasks)


if __name__ == "__main__":
    main()
