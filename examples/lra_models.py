"""The Transformer and the Performer of lra.py. They are plain PyTorch."""

import argparse
import itertools

import torch
import torch.nn.functional as F
from lra_tasks import PADDING, Task, fixed_positions
from torch import Tensor, nn


class SoftmaxAttention(nn.Module):
    """Takes [batch, heads, length, depth], and holds a [length, length] matrix for each head."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_token: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, is_token[:, None, None], dropout)


class FavorAttention(nn.Module):
    """The Performer's estimate of softmax attention, from positive orthogonal random features."""

    projection: Tensor

    def __init__(self, depth: int, features: int) -> None:
        super().__init__()
        blocks = [nn.init.orthogonal_(torch.empty(depth, depth)) for _ in range(0, features, depth)]
        lengths = torch.randn(features, depth).norm(dim=1, keepdim=True)
        self.register_buffer("projection", torch.cat(blocks)[:features] * lengths)

    def exponents(self, x: Tensor) -> Tensor:
        x = x * x.size(-1) ** -0.25
        return x @ self.projection.T - x.square().sum(-1, keepdim=True) / 2

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_token: Tensor) -> Tensor:
        query = self.exponents(query)
        key = self.exponents(key).masked_fill(~is_token[:, None, :, None], -torch.inf)
        # Both shifts cancel in the quotient.
        query = (query - query.detach().amax(-1, keepdim=True)).exp()
        key = (key - key.detach().amax((-2, -1), keepdim=True)).exp()
        return query @ (key.mT @ value) / (query @ key.sum(-2).unsqueeze(-1) + 1e-6)


class Layer(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.heads = args.heads
        self.project = nn.Sequential(
            nn.LayerNorm(args.width), nn.Linear(args.width, 3 * args.qkv, bias=False)
        )
        self.attend = (
            FavorAttention(args.qkv // args.heads, args.features)
            if args.model == "performer"
            else SoftmaxAttention(args.attention_dropout)
        )
        self.merge = nn.Sequential(
            nn.Linear(args.qkv, args.width, bias=False), nn.Dropout(args.dropout)
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(args.width),
            nn.Linear(args.width, args.mlp),
            nn.GELU(),
            nn.Dropout(args.dropout),
            nn.Linear(args.mlp, args.width),
            nn.Dropout(args.dropout),
        )

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(self.attend(query, key, value, is_token).transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Classifier(nn.Module):
    """An encoder that reads its answer from a learnt token in front, or from all of them."""

    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        super().__init__()
        self.first_token, self.pool = task.vocabulary, args.pool
        self.embed = nn.Embedding(task.vocabulary + 1, args.width)
        if args.positions == "learned":
            self.position = nn.Parameter(torch.randn(task.length + 1, args.width) * 0.02)
        else:
            fixed = torch.tensor(fixed_positions(args.positions, task.length, args.width))
            self.register_buffer("position", fixed.to(self.embed.weight))
        self.dropout = nn.Dropout(args.dropout)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.layers))
        self.norm = nn.LayerNorm(args.width)
        widths = (
            [4 * args.width, args.mlp, -(-args.mlp // 2)]
            if task.has_pairs
            else [args.width, args.mlp]
        )
        self.head = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            self.head.extend([nn.Linear(before, after), nn.ReLU()])
        self.head.append(nn.Linear(widths[-1], task.classes))

    def encode(self, tokens: Tensor) -> Tensor:
        tokens = F.pad(tokens, (1, 0), value=self.first_token)
        is_token = tokens != PADDING
        x = self.dropout(self.embed(tokens) + self.position)
        for layer in self.layers:
            x = layer(x, is_token)
        if self.pool == "first":
            return self.norm(x[:, 0])
        if self.pool == "max":
            return self.norm(x).masked_fill(~is_token[..., None], -torch.inf).amax(1)
        return (self.norm(x) * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.dim() == 2:
            return self.head(self.encode(tokens))
        a, b = self.encode(tokens[:, 0]), self.encode(tokens[:, 1])  # Neither sees the other.
        return self.head(torch.cat([a, b, a * b, a - b], 1))
