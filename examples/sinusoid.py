"""Few-shot regression of sine waves with second-order MAML.

    python examples/sinusoid.py
    python examples/sinusoid.py --shots 100000 --memory 16MiB --iterations 5

Each task is a wave of unknown amplitude and phase, of which the learner sees `--shots` points.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import wholebatch as wb
from wholebatch.meta import MAML

Points = tuple[Tensor, Tensor]
Task = tuple[Points, Points]


def sample_task(shots: int, generator: torch.Generator) -> Task:
    """Returns a support set and a query set from one wave."""
    amplitude = torch.empty(()).uniform_(0.1, 5, generator=generator)
    phase = torch.empty(()).uniform_(0, math.pi, generator=generator)
    x = torch.empty(2, shots, 1).uniform_(-5, 5, generator=generator)
    y = amplitude * torch.sin(x + phase)
    return (x[0], y[0]), (x[1], y[1])


def error(model: nn.Module, points: Points) -> Tensor:
    x, y = wb.split(points)
    return F.mse_loss(model(x), y)


def adapted_error(maml: MAML, task: Task, steps: int) -> Tensor:
    support, query = task
    learner = maml.clone()
    for _ in range(steps):
        learner.adapt(error(learner, support))
    return error(learner, query)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", help="the budget, such as 16MiB (default: what is free)")
    parser.add_argument("--micro-batch", type=int, help="the most rows in a micro-batch")
    parser.add_argument("--plain", action="store_true", help="train in plain PyTorch")
    parser.add_argument("--iterations", type=int, default=2000, help="outer steps")
    parser.add_argument("--tasks", type=int, default=4, help="tasks in an outer step")
    parser.add_argument("--shots", type=int, default=10, help="points in a support or query set")
    parser.add_argument("--steps", type=int, default=1, help="inner steps")
    parser.add_argument("--learn-lr", action="store_true", help="learn the inner rates (Meta-SGD)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.iterations, args.tasks, args.shots, args.steps) < 1:
        parser.error("--iterations, --tasks, --shots and --steps must be 1 or more")

    torch.manual_seed(args.seed)
    generator = torch.Generator().manual_seed(args.seed)
    model = nn.Sequential(
        nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
    )
    maml = MAML(model, lr=0.01, learn_lr=args.learn_lr)
    optimizer = torch.optim.Adam(maml.parameters(), 0.002)

    for iteration in range(1, args.iterations + 1):
        tasks = [sample_task(args.shots, generator) for _ in range(args.tasks)]
        with wb.budget(args.memory, micro_batch=args.micro_batch, enabled=not args.plain) as run:
            for task in tasks:
                loss = adapted_error(maml, task, args.steps)
                (loss / len(tasks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if iteration == 1 and not args.plain:
            print(run.report)
        if iteration % 500 == 0:
            print(f"iteration {iteration}: error on the last task {loss.item():.3f}", flush=True)

    tasks = [sample_task(10, generator) for _ in range(200)]
    for steps in (0, args.steps):
        mean = sum(adapted_error(maml, task, steps).item() for task in tasks) / len(tasks)
        print(f"10-shot error on new waves at inner step {steps}: {mean:.4f}")


if __name__ == "__main__":
    main()
