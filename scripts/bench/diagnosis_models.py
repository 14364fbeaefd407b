"""Small models for the digits, with good and bad initial weights."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from initlab.models.residual import ResidualMLP


@cache
def load_data() -> tuple[Tensor, Tensor]:
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return ((x - x.mean()) / x.std()).float()[order], y[order]


def build_mlp(depth: int, activation: Any = nn.ReLU, norm: Any = nn.Identity) -> nn.Module:
    layers = [m for _ in range(depth) for m in (nn.Linear(64, 64), norm(64), activation())]
    return nn.Sequential(*layers, nn.Linear(64, 10))


def build_cnn(depth: int, norm: Any = nn.Identity) -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 8, 8))]
    for fan_in, fan_out in pairwise([1, *[16] * depth]):
        stride = 2 if fan_in == 1 else 1
        layers += [nn.Conv2d(fan_in, fan_out, 3, stride, 1), norm(fan_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


class Recurrent(nn.Module):
    def __init__(self, cell_class: Any, step_count: int, **arguments: Any) -> None:
        super().__init__()
        self.step_count = step_count
        self.cell = cell_class(64 // step_count, 48, batch_first=True, **arguments)
        self.head = nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(x.unflatten(1, (self.step_count, -1)))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self, depth: int, norm_first: bool) -> None:
        super().__init__()
        self.patches, self.positions = nn.Linear(16, 32), nn.Embedding(4, 32)
        create_block = partial(nn.TransformerEncoderLayer, 32, 2, 64, 0, batch_first=True)
        self.blocks = nn.Sequential(*(create_block(norm_first=norm_first) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.patches(x.unflatten(1, (4, 16))) + self.positions.weight
        return self.head(self.blocks(tokens).mean(1))


ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "mlp/relu 2": partial(build_mlp, 2),
    "mlp/relu 10": partial(build_mlp, 10),
    "mlp/relu 24": partial(build_mlp, 24),
    "mlp/tanh 3": partial(build_mlp, 3, nn.Tanh),
    "mlp/tanh 20": partial(build_mlp, 20, nn.Tanh),
    "mlp/sigmoid 1": partial(build_mlp, 1, nn.Sigmoid),
    "mlp/sigmoid 12": partial(build_mlp, 12, nn.Sigmoid),
    "mlp/batch norm 6": partial(build_mlp, 6, norm=nn.BatchNorm1d),
    "mlp/layer norm 6": partial(build_mlp, 6, nn.GELU, nn.LayerNorm),
    "convolutional/plain 2": partial(build_cnn, 2),
    "convolutional/plain 14": partial(build_cnn, 14),
    "convolutional/batch norm 4": partial(build_cnn, 4, nn.BatchNorm2d),
    "residual/plain 2": partial(ResidualMLP, 64, 10, [64] * 2),
    "residual/plain 16": partial(ResidualMLP, 64, 10, [64] * 16),
    "residual/layer norm 6": partial(ResidualMLP, 64, 10, [64] * 6, norm="layer"),
    "recurrent/tanh": partial(Recurrent, nn.RNN, 16),
    "recurrent/relu": partial(Recurrent, nn.RNN, 16, nonlinearity="relu"),
    "recurrent/lstm": partial(Recurrent, nn.LSTM, 8),
    "transformer/pre-norm 1": partial(Transformer, 1, norm_first=True),
    "transformer/post-norm 4": partial(Transformer, 4, norm_first=False),
    # The thresholds are fitted on the architectures above, and evaluated on those below.
    "mlp/relu 3": partial(build_mlp, 3),
    "mlp/gelu 8": partial(build_mlp, 8, nn.GELU),
    "mlp/leaky relu 20": partial(build_mlp, 20, nn.LeakyReLU),
    "mlp/tanh 1": partial(build_mlp, 1, nn.Tanh),
    "mlp/tanh 12": partial(build_mlp, 12, nn.Tanh),
    "mlp/elu 16": partial(build_mlp, 16, nn.ELU),
    "mlp/sigmoid 8": partial(build_mlp, 8, nn.Sigmoid),
    "mlp/batch norm 3": partial(build_mlp, 3, nn.SiLU, nn.BatchNorm1d),
    "mlp/layer norm 10": partial(build_mlp, 10, norm=nn.LayerNorm),
    "convolutional/plain 3": partial(build_cnn, 3),
    "convolutional/plain 10": partial(build_cnn, 10),
    "convolutional/batch norm 7": partial(build_cnn, 7, nn.BatchNorm2d),
    "residual/plain 4": partial(ResidualMLP, 64, 10, [64] * 4),
    "residual/plain 12": partial(ResidualMLP, 64, 10, [48] * 12, nn.GELU),
    "residual/batch norm 4": partial(ResidualMLP, 64, 10, [64] * 4, norm="batch"),
    "recurrent/tanh over 8 steps": partial(Recurrent, nn.RNN, 8),
    "recurrent/relu over 8 steps": partial(Recurrent, nn.RNN, 8, nonlinearity="relu"),
    "recurrent/gru": partial(Recurrent, nn.GRU, 8),
    "transformer/pre-norm 3": partial(Transformer, 3, norm_first=True),
    "transformer/post-norm 2": partial(Transformer, 2, norm_first=False),
    # These were added after the thresholds and the grades had been fixed.
    "mlp/relu 1": partial(build_mlp, 1),
    "mlp/relu 6": partial(build_mlp, 6),
    "mlp/silu 14": partial(build_mlp, 14, nn.SiLU),
    "mlp/selu 5": partial(build_mlp, 5, nn.SELU),
    "mlp/mish 2": partial(build_mlp, 2, nn.Mish),
    "mlp/tanh 7": partial(build_mlp, 7, nn.Tanh),
    "mlp/sigmoid 3": partial(build_mlp, 3, nn.Sigmoid),
    "mlp/batch norm 12": partial(build_mlp, 12, nn.Tanh, nn.BatchNorm1d),
    "mlp/rms norm 4": partial(build_mlp, 4, norm=nn.RMSNorm),
    "convolutional/plain 1": partial(build_cnn, 1),
    "convolutional/plain 6": partial(build_cnn, 6),
    "convolutional/group norm 5": partial(build_cnn, 5, partial(nn.GroupNorm, 4)),
    "residual/plain 8": partial(ResidualMLP, 64, 10, [32] * 8, nn.SiLU),
    "residual/layer norm 12": partial(ResidualMLP, 64, 10, [64] * 12, norm="layer"),
    "residual/batch norm 2": partial(ResidualMLP, 64, 10, [96] * 2, norm="batch"),
    "recurrent/two tanh layers": partial(Recurrent, nn.RNN, 4, num_layers=2),
    "recurrent/lstm over 4 steps": partial(Recurrent, nn.LSTM, 4),
    "recurrent/gru over 16 steps": partial(Recurrent, nn.GRU, 16),
    "transformer/pre-norm 2": partial(Transformer, 2, norm_first=True),
    "transformer/post-norm 1": partial(Transformer, 1, norm_first=False),
}
# By name: how each matrix is filled, and the value of each bias. None keeps torch's default.
INITIALIZATIONS: dict[str, tuple[Callable[[Tensor], Any], float] | None] = {
    "default": None,
    "he": (nn.init.kaiming_normal_, 0),
    "std 0.01": (partial(nn.init.normal_, std=0.01), 0),
    "std 1": (nn.init.normal_, 0),
    "constant": (partial(nn.init.constant_, val=0.02), 0),
    "zeros": (nn.init.zeros_, 0),
    "bias -5": (nn.init.xavier_uniform_, -5),
}
MODEL_NAMES = [f"{model}, {name}" for model in ARCHITECTURES for name in INITIALIZATIONS]


def build_model(name: str) -> nn.Module:
    architecture, initialization_name = name.split(", ")
    torch.manual_seed(MODEL_NAMES.index(name))
    model = ARCHITECTURES[architecture]()
    if initialization := INITIALIZATIONS[initialization_name]:
        fill_matrix, bias = initialization
        for parameter_name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                fill_matrix(parameter)
            elif "bias" in parameter_name:
                nn.init.constant_(parameter, bias)
    return model
