"""Fully connected residual blocks of two layers, with normalisation at the start of the branch."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from initlab.models.layers import build_dropout_layers, build_norm_layers


class ResidualBlock(nn.Module):
    def __init__(
        self, fan_in: int, fan_out: int, activation: type[nn.Module], norm: str, dropout: float
    ) -> None:
        super().__init__()
        self.shortcut = nn.Identity() if fan_in == fan_out else nn.Linear(fan_in, fan_out)
        self.branch = nn.Sequential(
            *build_norm_layers(norm, fan_in),
            nn.Linear(fan_in, fan_out),
            activation(),
            *build_dropout_layers(dropout),
            nn.Linear(fan_out, fan_out),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


class ResidualMLP(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64, 64, 64),
        activation: type[nn.Module] = nn.ReLU,
        norm: str = "none",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.stem = nn.Linear(inputs, hidden[0])
        self.blocks = nn.Sequential()
        for fan_in, fan_out in pairwise([hidden[0], *hidden]):
            self.blocks.append(ResidualBlock(fan_in, fan_out, activation, norm, dropout))
        self.head = nn.Linear(hidden[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x.flatten(1))))
