"""The optional normalisation and dropout layers of the built-in models."""

from torch import nn


def build_norm_layers(norm: str, width: int, spatial_dimensions: int = 0) -> list[nn.Module]:
    """After a convolution, "layer" normalises over channels and positions together."""
    if norm == "batch":
        return [nn.BatchNorm2d(width) if spatial_dimensions == 2 else nn.BatchNorm1d(width)]
    if norm == "layer":
        return [nn.GroupNorm(1, width) if spatial_dimensions else nn.LayerNorm(width)]
    return []


def build_dropout_layers(dropout: float) -> list[nn.Module]:
    return [nn.Dropout(dropout)] if dropout else []
