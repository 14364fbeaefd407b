"""Batched matrix products.

On a CPU they use NumPy's OpenBLAS. torch uses MKL, which takes twice as long on an AMD Zen 5.
"""

import numpy as np
import torch
from torch import Tensor


@np.errstate(all="ignore")  # A diverging network overflows.
def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. `left` is a stack of matrices, and `right` a stack or one matrix."""
    if not left.is_cpu:
        return left @ right
    if right.ndim == 2:  # One large product is faster than many small ones.
        product = left.flatten(0, 1).numpy() @ right.numpy()
        return torch.from_numpy(product).unflatten(0, left.shape[:2])
    return torch.from_numpy(left.numpy() @ right.numpy())
