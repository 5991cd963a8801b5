"""Training steps, each in the ways that people run it today."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import higher
import torch
import torch.nn.functional as F
from measure import Step
from models import ResNet, Transformer, mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

import wholebatch as wb

Loss = Callable[..., Tensor]

#: The micro-batches of a hand-written loop or a gradient cache.
PIECES = 8


@dataclass
class Workload:
    """`step` is the full-batch step. It calls `split`, which does nothing outside a block."""

    model: nn.Module
    step: Step
    peers: dict[str, Step]


def full_batch(loss: Loss, *batch: Tensor) -> Step:
    return lambda: loss(*wb.split(batch)).backward()


def hand_loop(loss: Loss, *batch: Tensor) -> Step:
    def step() -> None:
        for piece in zip(*(tensor.chunk(PIECES) for tensor in batch), strict=True):
            (loss(*piece) / PIECES).backward()

    return step


def checkpointed(model: ResNet | Transformer, step: Step) -> Step:
    def run() -> None:
        model.checkpointed = True
        step()
        model.checkpointed = False

    return run


def classifier_loss(model: Loss) -> Loss:
    return lambda x, y: F.cross_entropy(model(x), y)


def perceptron() -> Workload:
    model = mlp(784, 1024, 1024, 1024, 10)
    batch = torch.randn(8192, 784), torch.randint(10, (8192,))
    loss = classifier_loss(model)
    in_segments = functools.partial(checkpoint_sequential, model, 3, use_reentrant=False)
    peers = {
        "hand loop": hand_loop(loss, *batch),
        "hand loop, compiled": hand_loop(torch.compile(loss), *batch),
        "checkpointing": full_batch(classifier_loss(in_segments), *batch),
    }
    return Workload(model, full_batch(loss, *batch), peers)


def language_model(padded: bool) -> Workload:
    body, head = Transformer(8000, 128, 256, 2, 0.1), nn.Linear(256, 8000)
    tokens = torch.randint(1, 8000, (32, 129))
    if padded:
        tokens *= torch.arange(129) < torch.linspace(2, 129, 32)[torch.randperm(32), None]

    def loss(tokens: Tensor) -> Tensor:
        logits = head(body(tokens[:, :-1]))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)

    peers = {
        "hand loop": hand_loop(loss, tokens),
        "hand loop, compiled": hand_loop(torch.compile(loss), tokens),
        "checkpointing": checkpointed(body, full_batch(loss, tokens)),
    }
    return Workload(nn.ModuleList([body, head]), full_batch(loss, tokens), peers)


def resnet() -> Workload:
    model = ResNet(18)
    batch = torch.randn(64, 3, 96, 96), torch.randint(10, (64,))
    step = full_batch(classifier_loss(model), *batch)
    peers = {
        "checkpointing": checkpointed(model, step),
        "hand loop": hand_loop(classifier_loss(model), *batch),
    }
    return Workload(model, step, peers)


def contrastive() -> Workload:
    model = Transformer(1000, 32, 128, 2, 0.0)
    views = torch.randint(1000, (2, 256, 32)).unbind()

    def encode(tokens: Tensor) -> Tensor:
        return F.normalize(model(tokens).mean(1))

    def compare(a: Tensor, b: Tensor) -> Tensor:
        return F.cross_entropy(10 * a @ b.T, torch.arange(len(a)))

    def gradient_cache() -> None:
        pieces = [piece for view in views for piece in view.chunk(PIECES)]
        with torch.no_grad():
            codes = torch.cat([encode(piece) for piece in pieces]).requires_grad_()
        (grads,) = torch.autograd.grad(compare(*codes.chunk(2)), codes)
        for piece, grad in zip(pieces, grads.chunk(len(pieces)), strict=True):
            encode(piece).backward(grad)

    step = full_batch(lambda a, b: compare(encode(a), encode(b)), *views)
    peers = {"gradient cache": gradient_cache, "checkpointing": checkpointed(model, step)}
    return Workload(model, step, peers)


def maml() -> Workload:
    model = mlp(64, 256, 256, 256, 5)
    support, query = ((torch.randn(8192, 64), torch.randint(5, (8192,))) for _ in range(2))

    def step() -> None:
        learner = wb.meta.MAML(model, lr=0.1).clone()
        for _ in range(5):
            learner.adapt(classifier_loss(learner)(*wb.split(support)))
        classifier_loss(learner)(*wb.split(query)).backward()

    def with_higher() -> None:
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (learner, optimizer):
            for _ in range(5):
                optimizer.step(classifier_loss(learner)(*support))
            classifier_loss(learner)(*query).backward()

    return Workload(model, step, {"higher": with_higher})


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "MLP": perceptron,
    "LM": functools.partial(language_model, padded=False),
    "padded LM": functools.partial(language_model, padded=True),
    "ResNet-18": resnet,
    "contrastive": contrastive,
    "MAML": maml,
}
