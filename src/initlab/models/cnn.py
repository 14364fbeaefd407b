"""Strided convolutions, followed by a linear classifier."""

import math
from collections.abc import Sequence

from torch import nn

from initlab.core.errors import require
from initlab.models.layers import build_dropout_layers, build_norm_layers


def build_cnn(
    input_shape: Sequence[int],
    outputs: int,
    hidden: Sequence[int] = (25, 25, 25),
    activation: type[nn.Module] = nn.ReLU,
    norm: str = "none",
    dropout: float = 0.0,
) -> nn.Sequential:
    """`input_shape` is [length], [channels, length], [side, side] or [channels, height, width]."""
    layers: list[nn.Module] = []
    is_square_image = len(input_shape) == 2 and input_shape[0] == input_shape[1]
    if len(input_shape) == 1 or is_square_image:  # Insert a channel axis.
        layers.append(nn.Unflatten(1, (1, input_shape[0])))
        input_shape = (1, *input_shape)
    channel_count, *spatial_sizes = input_shape
    require(
        len(spatial_sizes) <= 2 and min(spatial_sizes) > 4,
        "model=cnn needs channels-first signals or images with more than 4 positions on each "
        f"axis; got the input shape {list(input_shape)}",
    )

    convolution_class = nn.Conv1d if len(spatial_sizes) == 1 else nn.Conv2d
    for layer_index, width in enumerate(hidden):
        kernel_size = 5 if layer_index == 0 else 3
        layers.append(convolution_class(channel_count, width, kernel_size, stride=2, padding=1))
        layers += build_norm_layers(norm, width, len(spatial_sizes))
        layers.append(activation())
        layers += build_dropout_layers(dropout)
        channel_count = width
        spatial_sizes = [(size + 2 - kernel_size) // 2 + 1 for size in spatial_sizes]
    feature_count = channel_count * math.prod(spatial_sizes)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, outputs))
