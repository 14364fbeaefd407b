"""Convert an `nn.Sequential` to layer specifications, if the dense backend supports it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from initlab.backends.dense.patches import ConvolutionGeometry
from initlab.graph.activations import ACTIVATIONS, get_activation_name

RESHAPING_CLASSES = (nn.Sequential, nn.Flatten, nn.Unflatten, nn.Identity)
MAX_PATCH_ELEMENTS = 5_000  # For each row. Above this, torch's convolution is as fast.


@dataclass(frozen=True)
class LayerSpec:
    """A layer with a weight and a bias, and the activation that follows it."""

    activation: str | None
    geometry: ConvolutionGeometry | None = None  # None for a linear layer.


@torch.no_grad()
def convert_sequential(model: nn.Module, inputs: Tensor) -> list[LayerSpec]:
    """Return the layers in order, or [] if `model` contains anything else, including subclasses."""
    layer_specs: list[LayerSpec] = []
    x = inputs.clone()
    for _, module in model.named_modules(remove_duplicate=False):
        if _is_customized(module):
            return []
        if type(module) is nn.Linear and x.ndim == 2:
            layer_specs.append(LayerSpec(None))
        elif geometry := _get_supported_geometry(module, x):
            layer_specs.append(LayerSpec(None, geometry))
        elif layer_specs and not layer_specs[-1].activation and _is_default_activation(module):
            layer_specs[-1] = replace(layer_specs[-1], activation=get_activation_name(module))
        elif type(module) not in RESHAPING_CLASSES:
            return []
        if type(module) is not nn.Sequential:
            x = module(x)
        if len(x) != len(inputs):
            return []

    # This excludes missing biases, and frozen, tied or additional parameters.
    is_trainable = [parameter.requires_grad for parameter in model.parameters()]
    return layer_specs if is_trainable == [True, True] * len(layer_specs) else []


def _is_customized(module: nn.Module) -> bool:
    """Return whether `module` has a hook, or an instance attribute that overrides `forward`."""
    return any(value for name, value in vars(module).items() if "hook" in name or name == "forward")


def _get_supported_geometry(module: nn.Module, x: Tensor) -> ConvolutionGeometry | None:
    if type(module) is not nn.Conv1d and type(module) is not nn.Conv2d:
        return None
    if module.groups != 1 or max(module.dilation) != 1 or module.padding_mode != "zeros":
        return None
    if isinstance(module.padding, str) or x.ndim != module.weight.ndim:
        return None
    position_count = module(x)[0, 0].numel()
    if x.shape[1] * math.prod(module.kernel_size) * position_count > MAX_PATCH_ELEMENTS:
        return None
    return ConvolutionGeometry(
        tuple(x.shape[1:]), module.kernel_size, module.stride, module.padding
    )


def _is_default_activation(module: nn.Module) -> bool:
    """Return whether `module` is a built-in activation with its default arguments."""
    name = get_activation_name(module)
    if not name or type(module) is not ACTIVATIONS[name].module_class:
        return False
    default_attributes = vars(type(module)())
    keys = default_attributes.keys() - {"inplace", "training"}
    return all(vars(module)[key] == default_attributes[key] for key in keys)
