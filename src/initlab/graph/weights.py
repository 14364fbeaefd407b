"""Read and write a weight, whether it is a parameter or is computed from parameters."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

POWER_ITERATIONS = 15  # As torch uses when it registers a spectral norm.


@dataclass(eq=False)
class Weight:
    """The tensor `module.<attribute>`. Biases and other parameters are represented alike."""

    name: str
    module: nn.Module
    attribute: str
    parameters: list[nn.Parameter]  # The last one has the weight's shape and layout.
    # What computes the tensor from `parameters`: a parametrisation, or a forward pre-hook.
    transforms: list[Any] = field(default_factory=list)
    aliases: set[str] = field(default_factory=set)  # All names of it and of its parameters.
    owners: list[nn.Module] = field(default_factory=list)  # Several modules, if it is tied.

    @property
    def is_trainable(self) -> bool:
        return all(parameter.requires_grad for parameter in self.parameters)

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.parameters[-1].shape) > 1

    @property
    def has_spectral_norm(self) -> bool:
        return any(isinstance(t, SpectralNorm | _SpectralNorm) for t in self.transforms)

    def read(self) -> Tensor:
        """Return the values that `write` accepts. Pruning and spectral norm are not applied."""
        if weight_norm := self._get_weight_norm():
            magnitude, direction = self.parameters
            return torch._weight_norm(direction, magnitude, weight_norm.dim).detach()
        if self._is_invertible():
            return getattr(self.module, self.attribute).detach()
        return self.parameters[-1].detach()

    @torch.no_grad()
    def write(self, values: Tensor) -> None:
        if weight_norm := self._get_weight_norm():
            magnitude, direction = self.parameters
            values = values.to(direction)
            magnitude.copy_(torch.norm_except_dim(values, 2, weight_norm.dim))
            direction.copy_(values.where(magnitude != 0, direction))  # Zero has no direction.
        elif self._is_invertible():
            setattr(self.module, self.attribute, values.to(self.parameters[-1]).contiguous())
        else:
            self.parameters[-1].copy_(values)
        for transform in self.transforms:
            self._refresh_transform(transform)

    def _get_weight_norm(self) -> Any:
        is_weight_norm = [isinstance(t, WeightNorm | _WeightNorm) for t in self.transforms]
        return self.transforms[0] if is_weight_norm == [True] else None

    def _is_invertible(self) -> bool:
        has_inverses = [hasattr(transform, "right_inverse") for transform in self.transforms]
        return bool(has_inverses) and all(has_inverses) and not self.has_spectral_norm

    def _refresh_transform(self, transform: Any) -> None:
        """Update the singular vectors of a spectral norm, and the tensor that a hook caches."""
        if isinstance(transform, _SpectralNorm) and self.is_matrix:
            matrix = transform._reshape_weight_to_matrix(self.parameters[-1])
            transform._power_method(matrix, POWER_ITERATIONS)
        elif isinstance(transform, SpectralNorm):
            for _ in range(POWER_ITERATIONS):
                transform.compute_weight(self.module, do_power_iteration=True)
        if not isinstance(transform, nn.Module):
            transform(self.module, None)


def find_weights(model: nn.Module) -> dict[str, Weight]:
    """Return the weights by name, in definition order. A tied weight appears once."""
    weights: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, parametrize.ParametrizationList):
            continue
        prefix = f"{prefix}." if prefix else ""
        for attribute, parameters, transforms in _list_module_weights(module):
            weight = Weight(
                prefix + attribute, module, attribute, [*parameters.values()], transforms
            )
            weight = weights.setdefault(id(weight.parameters[-1]), weight)
            weight.aliases |= {prefix + name for name in (attribute, *parameters)}
            weight.owners.append(module)
    return {weight.name: weight for weight in weights.values()}


def _list_module_weights(module: Any) -> list[tuple[str, dict[str, nn.Parameter], list[Any]]]:
    """Return each attribute's name, with its parameters by name and its transforms."""
    plain_parameters = {name: p for name, p in module._parameters.items() if p is not None}
    weights: list[tuple[str, dict[str, nn.Parameter], list[Any]]] = []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            attribute, suffixes = hook.name, ["_g", "_v"]
        elif isinstance(hook, SpectralNorm):
            attribute, suffixes = hook.name, ["_orig"]
        elif isinstance(hook, prune.BasePruningMethod):
            attribute, suffixes = hook._tensor_name, ["_orig"]
        else:
            continue
        names = [attribute + suffix for suffix in suffixes]
        if all(name in plain_parameters for name in names):
            weights.append((attribute, {n: plain_parameters.pop(n) for n in names}, [hook]))
    for attribute, transforms in dict(module._modules).get("parametrizations", {}).items():
        prefix = f"parametrizations.{attribute}"
        if parameters := dict(transforms.named_parameters(prefix, recurse=False)):
            weights.append((attribute, parameters, list(transforms)))
    return weights + [(name, {name: p}, []) for name, p in plain_parameters.items()]
