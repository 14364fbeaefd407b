"""The initialiser `default`."""

from torch import nn


def default_(model: nn.Module) -> None:
    """Keep the weights and biases that the model's constructor sampled."""
