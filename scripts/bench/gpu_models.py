"""Models as users write them, with random data of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY_SIZE, CONTEXT, WIDTH = 65, 64, 128


@dataclass(frozen=True)
class ModuleWorkload:
    build_model: Callable[[], nn.Module]
    batch_size: int
    row_shape: tuple[int, ...]
    has_tokens: bool = False

    def create_data(self, row_count: int) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        shape = (row_count, *self.row_shape)
        x = torch.randint(VOCABULARY_SIZE, shape) if self.has_tokens else torch.randn(shape)
        return x, torch.arange(row_count) % 10


def build_dropout_mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for _ in range(3):
        layers += [nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(64, 10))


def build_batch_norm_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out, stride in ((1, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(fan_in, fan_out, 3, stride, 1), nn.BatchNorm2d(fan_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.projection = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class SmallGPT(nn.Module):
    """nanoGPT's laptop size. It classifies a sequence from its last position."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight)[:, -1])


WORKLOADS = {
    "an MLP with dropout": ModuleWorkload(build_dropout_mlp, 100, (64,)),
    "a CNN": ModuleWorkload(build_batch_norm_cnn, 100, (1, 28, 28)),
    "a small GPT": ModuleWorkload(SmallGPT, 12, (CONTEXT,), has_tokens=True),
}
