"""The built-in activation functions, each with its module and its backward function."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

aten = torch.ops.aten
LEAKY_RELU_SLOPE = 0.01


@dataclass(frozen=True)
class Activation:
    """`z` is the pre-activation, and `a` is the activation."""

    module_class: type[nn.Module]
    forward: Callable[[Tensor], Tensor]  # z -> a
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]  # (dloss/da, z, a) -> dloss/dz


def compute_tanh(z: Tensor) -> Tensor:
    """On a CPU, use NumPy: torch calls MKL, whose tanh is 12 times slower on an AMD Zen 5."""
    return torch.from_numpy(np.tanh(z.numpy())) if z.is_cpu else z.tanh()


# The backward functions are the kernels that autograd calls. ReLU's gradient does not need z, so
# both of its functions operate in place.
ACTIVATIONS = {
    "relu": Activation(
        nn.ReLU,
        torch.relu_,
        lambda grad, z, a: aten.threshold_backward.grad_input(grad, a, 0, grad_input=grad),
    ),
    "swish": Activation(nn.SiLU, functional.silu, lambda grad, z, a: aten.silu_backward(grad, z)),
    "tanh": Activation(nn.Tanh, compute_tanh, lambda grad, z, a: aten.tanh_backward(grad, a)),
    "sigmoid": Activation(
        nn.Sigmoid, torch.sigmoid, lambda grad, z, a: aten.sigmoid_backward(grad, a)
    ),
    "gelu": Activation(nn.GELU, functional.gelu, lambda grad, z, a: aten.gelu_backward(grad, z)),
    "leaky_relu": Activation(
        nn.LeakyReLU,
        lambda z: functional.leaky_relu(z, LEAKY_RELU_SLOPE),
        lambda grad, z, a: aten.leaky_relu_backward(grad, z, LEAKY_RELU_SLOPE, False),
    ),
    "linear": Activation(nn.Identity, lambda z: z, lambda grad, z, a: grad),
}


def get_activation_name(module: nn.Module) -> str | None:
    """Return the key of `module` in ACTIVATIONS, or None if it is not a nonlinearity."""
    if isinstance(module, nn.Identity):  # Usually a placeholder for a normalisation layer.
        return None
    for name, activation in ACTIVATIONS.items():
        if isinstance(module, activation.module_class):
            return name
    return None
