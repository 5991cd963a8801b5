"""The networks that the benchmarks share."""

import itertools

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def conv(a: int, b: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(a, b, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(b)
    )


class Residual(nn.Module):
    def __init__(self, a: int, b: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            convs = [conv(a, b // 4, 1), conv(b // 4, b // 4, 3, stride), conv(b // 4, b, 1)]
        else:
            convs = [conv(a, b, 3, stride), conv(b, b, 3)]
        self.body = nn.Sequential(
            *[layer for each in convs for layer in (each, nn.ReLU(True))][:-1]
        )
        self.shortcut = nn.Identity() if a == b else conv(a, b, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """ResNet-18 or ResNet-50. With `checkpointed`, each block is recomputed in backward."""

    def __init__(self, depth: int, checkpointed: bool = False) -> None:
        super().__init__()
        counts, expansion = {18: ((2, 2, 2, 2), 1), 50: ((3, 4, 6, 3), 4)}[depth]
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            [nn.Sequential(conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))]
        )
        width = 64
        for stage, count in enumerate(counts):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                self.blocks.append(Residual(width, expansion * 64 << stage, stride, expansion > 1))
                width = expansion * 64 << stage
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x.mean((2, 3)))


def conv4(ways: int) -> nn.Module:
    blocks = [nn.Sequential(conv(a, 64, 3), nn.ReLU(), nn.MaxPool2d(2)) for a in (1, 64, 64, 64)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, ways))


def mlp(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


class Transformer(nn.Module):
    """A causal encoder of tokens. With `checkpointed`, each layer is recomputed in backward."""

    def __init__(
        self, vocabulary: int, length: int, width: int, depth: int, dropout: float
    ) -> None:
        super().__init__()
        self.checkpointed = False
        self.embed = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
            for _ in range(depth)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position[: tokens.size(1)]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1))
        for layer in self.layers:
            if self.checkpointed:
                x = checkpoint(layer, x, mask, None, True, use_reentrant=False)
            else:
                x = layer(x, mask, None, True)
        return x
