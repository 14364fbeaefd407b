"""Apply a verdict to your own model and data: `initialize` and `standardize`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from initlab.api.composition import get_composer
from initlab.config.arguments import InitializerLike, parse_initializer
from initlab.config.grid import expand_grid
from initlab.core.errors import require

if TYPE_CHECKING:
    from torch import Tensor, nn

Model = TypeVar("Model", bound="nn.Module")


def initialize(
    model: Model,
    initializer: InitializerLike,
    batch: Any = None,
    gain: float | None = None,
    activation: str = "relu",
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    **arguments: Any,
) -> Model:
    """Set a model's weights in place, exactly as `compare` sets them, and return the model.

    Args:
        model: The module to initialise.
        initializer: A name, a `Formula` or a function.
        batch: Training inputs: a tensor, a tuple of positional arguments or a dict of keyword
            arguments. With it, the layers are found from a forward pass, not by their classes.
        gain: A factor for the weights that `initializer` sets.
        activation: Without `batch`, the hidden activation of a model with no activation modules.
        include: Glob patterns of the parameter names to set. By default, all.
        exclude: Glob patterns of the parameter names to leave unchanged.
        **arguments: Keyword arguments for `initializer`. `unit_variance=True` also rescales each
            layer on `batch`, as LSUV does.

    Returns:
        `model` itself.

    Example:
        >>> import initlab, torch
        >>> model = initlab.initialize(torch.nn.Linear(200, 500), "he")
        >>> round(model.weight.std().item(), 2)
        0.1
    """
    from torch import nn

    from initlab.graph.discovery import discover_layers
    from initlab.graph.execution import materialize_model
    from initlab.graph.training_step import adapt_batch
    from initlab.init.initializer import Initializer

    require(isinstance(model, nn.Module), f"initialize takes an nn.Module, not {model!r}")
    parsed = parse_initializer(initializer)
    objects = parsed.objects | {"init.gain": gain and float(gain)}
    for key, patterns in (("init.include", include), ("init.exclude", exclude)):
        objects[key] = [patterns] if isinstance(patterns, str) else list(patterns or ())
    if arguments.pop("unit_variance", False):
        objects["init.unit_variance"] = True
    (config,) = expand_grid(get_composer("train"), parsed.overrides, objects)
    init_config = replace(config.init, arguments=config.init.arguments | arguments)
    model_initializer = Initializer(init_config)
    batch = adapt_batch(model, batch)
    find_graph = partial(
        discover_layers,
        batch=batch,
        default_activation=activation,
        needs_residuals=model_initializer.needs_residuals,
    )
    materialize_model(model, batch)
    model_initializer.initialize_model(model, batch, gain, find_graph)
    return model


def standardize(x: Any, train_x: Any = None) -> "Tensor":
    """Scale numeric inputs as a study does: a matrix by column, and images or signals as a whole.

    Args:
        x: A tensor, an array or a DataFrame of numbers, with one row for each example.
        train_x: The training inputs, which supply the statistics. By default, `x` itself.

    Returns:
        A float32 tensor on the device of `x`. Outliers are clipped, and NaN becomes the mean.

    Example:
        >>> import initlab, torch
        >>> initlab.standardize(torch.tensor([[10.0], [30.0]])).flatten().tolist()
        [-1.0, 1.0]
    """
    import torch

    from initlab.data.arrays import standardize_inputs

    def convert_to_array(values: Any) -> np.ndarray:
        return np.asarray(values.detach().cpu() if torch.is_tensor(values) else values, float)

    reference = convert_to_array(x if train_x is None else train_x)
    rows = reference if train_x is None else np.concatenate([reference, convert_to_array(x)])
    require(rows.ndim > 1, f"x must have a row for each example, not the shape {list(rows.shape)}")
    inputs = standardize_inputs(rows, np.arange(len(reference)))
    values = torch.from_numpy(inputs.numbers[len(rows) - len(x) :]) / float(inputs.divisor)
    return values.to(x.device) if torch.is_tensor(x) else values
