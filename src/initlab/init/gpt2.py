"""The initial weights of GPT-2 (Radford and others, 2019)."""

import math

from torch import Tensor

from initlab.graph.layers import LayerNode


def gpt2_(weight: Tensor, node: LayerNode, std: float = 0.02) -> Tensor:
    """Sample from N(0, std²), and divide the last layer of each of N residual branches by √N."""
    if node.residual and node.residual.is_last:
        std /= math.sqrt(node.residual.branch_count)
    return weight.normal_(0, std)
