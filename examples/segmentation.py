"""Few-shot segmentation with second-order MAML, with each large task spread over processes.

    torchrun --nproc-per-node 2 examples/segmentation.py --memory 128MiB

A task is to find the discs of one colour, among discs of others. Each process has only its share of
the support and query images. BatchNorm, the Dice loss and the inner gradients are those of the
whole sets, so the result does not depend on the number of processes.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import make_parser, own_memory, own_share, positive, process_group, say
from torch import Tensor, nn

import wholebatch as wb
from wholebatch.meta import MAML

DISCS = 4  # in an image, each of another of the task's colours


def draw_images(task: int, indices: range, side: int) -> tuple[Tensor, Tensor]:
    """Those images of a task, as [image, 3, side, side], and where its first colour shows."""
    colours = F.normalize(torch.randn(DISCS, 3, generator=torch.Generator().manual_seed(task)))
    grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, side)] * 2, indexing="ij"), -1)
    images, masks = torch.zeros(len(indices), side, side, 3), torch.zeros(len(indices), side, side)
    for image, mask, index in zip(images, masks, indices, strict=True):
        generator = torch.Generator().manual_seed(task * 100_003 + index + 1)
        for disc in torch.randperm(DISCS, generator=generator):
            inside = (grid - torch.rand(2, generator=generator)).norm(dim=-1) < 0.3
            image[inside], mask[inside] = colours[disc], float(disc == 0)
        image += 0.2 * torch.randn(image.shape, generator=generator)
    return images.permute(0, 3, 1, 2).contiguous(), masks[:, None]


def make_network(width: int) -> nn.Module:
    layers = [
        layer
        for channels in (3, width)
        for layer in (
            nn.Conv2d(channels, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width, track_running_stats=False),
            nn.ReLU(),
        )
    ]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 1))


def dice(found: Tensor, masks: Tensor) -> Tensor:
    return 2 * (found * masks).sum() / (found.sum() + masks.sum() + 1)


def segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice(logits.sigmoid(), masks)


def train(args: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(args.seed)
    maml = MAML(make_network(args.width), args.inner_lr).to(device)
    wb.distributed.broadcast(maml)
    optimizer = torch.optim.Adam(maml.parameters(), args.lr)
    own_query = own_share(args.query)
    own_query = range(args.support + own_query.start, args.support + own_query.stop)

    for iteration in range(1, args.iterations + 1):
        task = args.seed * args.iterations + iteration
        support = draw_images(task, own_share(args.support), args.side)
        query = draw_images(task, own_query, args.side)
        with wb.budget(
            own_memory(args, device), micro_batch=args.micro_batch, batch_across=dist.group.WORLD
        ) as run:
            images, masks = (tensor.to(device) for tensor in wb.split(support))
            learner = maml.clone()
            for _ in range(args.steps):
                learner.adapt(segmentation_loss(learner(images), masks))
            images, masks = (tensor.to(device) for tensor in wb.split(query))
            logits = learner(images)
            loss = segmentation_loss(logits, masks)
            torch.autograd.backward(loss)
            score = dice(logits > 0, masks)
        optimizer.step()
        optimizer.zero_grad()

        if iteration == 1:
            say(run.report)
        if iteration == 1 or iteration % 10 == 0 or iteration == args.iterations:
            say(f"task {iteration}: loss {loss.item():.4f}, Dice {score.item():.3f}")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--iterations", type=positive, default=50, help="tasks, one to a step")
    parser.add_argument("--support", type=positive, default=64, help="images, of all processes")
    parser.add_argument("--query", type=positive, default=16, help="images, of all processes")
    parser.add_argument("--side", type=positive, default=48, help="of an image, in pixels")
    parser.add_argument("--width", type=positive, default=16, help="channels of each layer")
    parser.add_argument("--steps", type=positive, default=2, help="inner steps")
    parser.add_argument("--inner-lr", type=float, default=1.0)
    parser.add_argument("--lr", type=float, default=0.02)
    args = parser.parse_args(argv)
    with process_group(args.cpu) as device:
        train(args, device)


if __name__ == "__main__":
    main()
