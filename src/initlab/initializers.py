"""Per-tensor initialisers, as formulas of a layer's fan-in `n` and fan-out `m`.

Each fills a linear or convolution weight in place and returns it, as `torch.nn.init` does.
This module does not import torch, so that the analysis can plot the same formulas.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from simpleeval import InvalidExpression, SimpleEval

from initlab.core.errors import InputError, require

if TYPE_CHECKING:
    from torch import Generator, Tensor

FORMULA_FUNCTIONS = {
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "log2": math.log2,
    "log10": math.log10,
    "tanh": math.tanh,
    "min": min,
    "max": max,
    "abs": abs,
}
FORMULA_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda left, right: float(left) * float(right),
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # Raises OverflowError for 9**9**9, which integer arithmetic would compute.
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
MAX_SCALE = 1e37  # Larger scales overflow float32.
# Weight variance times fan-in. Kumar (2017) derives the first four, and the others follow from
# the same rules, which are in `_derive_kumar_constant`.
KUMAR_CONSTANTS = {
    "tanh": 1,
    "relu": 2,
    "swish": 4,
    "sigmoid": 12.8,
    "linear": 1,
    "leaky_relu": 2,
    "gelu": 4,
}


@dataclass(frozen=True)
class Formula:
    """Weights from U(-scale, scale) or from N(0, scale²), with `scale` a formula of n and m."""

    distribution: str
    scale: str

    def __post_init__(self) -> None:
        require(
            self.distribution in ("uniform", "normal"),
            f"formula.distribution must be uniform or normal, not {self.distribution!r}",
        )

    def __call__(
        self,
        tensor: Tensor,
        gain: float = 1.0,
        generator: Generator | None = None,
        *,
        groups: int = 1,
        layer: int | None = None,
        depth: int | None = None,
    ) -> Tensor:
        """Fill `tensor`, which has the shape [outputs, inputs / groups, *kernel]."""
        fan_in, fan_out = compute_fans(tensor, groups)
        if tensor.numel() == 0:
            return tensor
        scale = gain * evaluate_scale(self.scale, fan_in, fan_out, layer, depth)
        if self.distribution == "uniform":
            tensor.detach().uniform_(-scale, scale, generator=generator)
        else:
            tensor.detach().normal_(0, scale, generator=generator)
        return tensor

    def compute_std(
        self, fan_in: float, fan_out: float, layer: int | None = None, depth: int | None = None
    ) -> float:
        scale = evaluate_scale(self.scale, fan_in, fan_out, layer, depth)
        return scale / math.sqrt(3) if self.distribution == "uniform" else scale


# The five initialisers of Karem (2023). In that paper, "Xavier" is the default of nn.Linear and
# "Nox" is torch's xavier_uniform_. The formula strings are part of stored cell identities.
he_ = Formula("normal", "sqrt(2 / n)")
nox_ = Formula("uniform", "sqrt(6 / (n + m))")
xavier_ = Formula("uniform", "1 / sqrt(n)")
plutonian_ = Formula("uniform", "10 * n / n**1.85")
self_root_ = Formula("normal", "(n + 20) ** (4 / (n + 20)) - 1")

lecun_ = Formula("normal", "sqrt(1 / n)")
glorot_normal_ = Formula("normal", "sqrt(2 / (n + m))")
he_uniform_ = Formula("uniform", "sqrt(6 / n)")


def kumar_(
    tensor: Tensor,
    activation: str = "relu",
    gain: float = 1.0,
    generator: Generator | None = None,
    activation_function: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Fill `tensor` from a normal distribution whose variance depends on the next activation."""
    constant = KUMAR_CONSTANTS.get(activation)
    if activation_function:
        constant = _derive_kumar_constant(activation_function)
    require(
        constant,
        f"kumar has no variance for the activation {activation!r}. It needs a non-zero derivative "
        "at 0, or to be linear on each side of 0.",
    )
    return Formula("normal", f"sqrt({constant} / n)")(tensor, gain, generator)


def _derive_kumar_constant(function: Callable[[Tensor], Tensor]) -> float | None:
    """Return 1 / (g'(0)² (1 + g(0)²)), or He's 2 / (a² + b²) for a rectifier with slopes a, b."""
    import torch

    step = 1e-7
    inputs = torch.tensor([-1, -step, 0, step, 1], dtype=torch.float64, device="cpu")
    far_left, left, center, right, far_right = function(inputs).tolist()
    left_slope, right_slope = (center - left) / step, (right - center) / step
    if math.isclose(left_slope, right_slope, rel_tol=1e-3):
        inverse = left_slope * right_slope * (1 + center**2)
    elif math.hypot(center, far_left + left_slope, far_right - right_slope) < 1e-6:
        inverse = (left_slope**2 + right_slope**2) / 2
    else:
        return None
    return float(f"{1 / inverse:.3g}") if inverse > 1e-9 else None


def trunc_normal_(tensor: Tensor, std: float = 0.02, generator: Generator | None = None) -> Tensor:
    """Fill `tensor` from N(0, std²), truncated at two standard deviations."""
    from torch.nn import init

    return init.trunc_normal_(tensor, 0, std, -2 * std, 2 * std, generator)


def compute_fans(tensor: Tensor, groups: int = 1) -> tuple[int, int]:
    """Return the fan-in and fan-out of a weight shaped [outputs, inputs / groups, *kernel]."""
    require(tensor.ndim >= 2, "a weight needs at least 2 dimensions to have a fan-in")
    kernel_size = math.prod(tensor.shape[2:])
    return tensor.shape[1] * kernel_size, tensor.shape[0] // groups * kernel_size


@lru_cache(maxsize=1024)
def evaluate_scale(
    formula: str, fan_in: float, fan_out: float, layer: int | None = None, depth: int | None = None
) -> float:
    """Return the value of a scale formula for one layer."""
    source = formula.replace("^", "**").strip()
    values = {"n": fan_in, "m": fan_out, "layer": layer, "depth": depth, "pi": math.pi, "e": math.e}
    variables = {name: float(value) for name, value in values.items() if value is not None}
    try:
        ast.parse(source, mode="eval")  # Rejects `n=2` and `1; 2`, for which simpleeval only warns.
        scale = float(SimpleEval(FORMULA_OPERATORS, FORMULA_FUNCTIONS, variables).eval(source))
    except (InvalidExpression, SyntaxError, ArithmeticError, TypeError, ValueError) as error:
        raise InputError(
            f"formula.scale {formula!r} fails at n={fan_in}, m={fan_out}: "
            f"{str(error).rstrip('.')}. A formula may use {', '.join(variables)}, + - * / ** and "
            f"{', '.join(FORMULA_FUNCTIONS)}."
        ) from error
    require(
        0 <= scale <= MAX_SCALE,
        f"formula.scale {formula!r} gives {scale:g} at n={fan_in}, m={fan_out}; "
        "a scale must be finite in float32, and not negative",
    )
    return scale
