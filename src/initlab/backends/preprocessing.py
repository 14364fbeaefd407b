"""Wrap a network with the scaling of its trial, so that it takes and returns raw values."""

from collections import OrderedDict
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from initlab.core.dataset import Inputs, Split
from initlab.core.errors import require
from initlab.core.settings import format_value
from initlab.core.specs import CellSpec
from initlab.data.encoding import compute_target_scaling, encode_split
from initlab.data.numbers import fold_category, normalize_text
from initlab.data.scaling import MAX_Z_SCORE


class ScaleValues(nn.Module):
    """Computes `(x - offset) / divisor`, with each row reshaped to `shape`."""

    offset: Tensor
    divisor: Tensor

    def __init__(self, offset: Any, divisor: Any, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("offset", torch.as_tensor(offset, dtype=torch.float64))
        self.register_buffer("divisor", torch.as_tensor(divisor, dtype=torch.float64))
        self.register_buffer("template", torch.zeros(0), persistent=False)

    def forward(self, x: Any) -> Tensor:
        x = torch.as_tensor(x).reshape(len(x), *self.shape).to(self.offset)
        return ((x - self.offset) / self.divisor).to(self.get_buffer("template").dtype)


class EncodeColumns(nn.Module):
    """Takes a DataFrame, or a matrix with every column of the table except the target."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        assert inputs.columns
        self.columns = inputs.columns
        self.category_count = inputs.category_count
        scalings = [astuple(scaling) for scaling in self.columns.scalings.values()]
        self.register_buffer("scalings", torch.tensor(scalings, dtype=torch.float64).view(-1, 4).T)
        self.register_buffer("template", torch.zeros(0), persistent=False)

    def forward(self, x: Any) -> Tensor:
        numbers, texts = self._read_frame(x) if hasattr(x, "iloc") else self._read_matrix(x)
        low, high, mean, std = scalings = self.get_buffer("scalings")
        z_scores = ((numbers.to(scalings).clamp(low, high) - mean) / std).nan_to_num()
        one_hot = z_scores.new_zeros(len(x), self.category_count + 1)
        for name, codes in self.columns.codes.items():
            fold_text = normalize_text if name in self.columns.exact_names else fold_category
            row_codes = [codes.get(fold_text(text), 0) for text in texts[name]]
            one_hot[torch.arange(len(x)), row_codes] = 1
        inputs = torch.cat([z_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE), one_hot[:, 1:]], 1)
        return inputs.to(self.get_buffer("template").dtype)

    def _read_frame(self, frame: Any) -> tuple[Tensor, dict[str, list[str]]]:
        from initlab.data.columns import parse_columns
        from initlab.data.files import convert_frame

        table = convert_frame(frame, "the DataFrame")
        names = [table.get_column(name, "the input") for name in self.columns.scalings]
        options = self.columns.decimal, False, self.columns.date_format
        values = [
            column.values if column.is_numeric or not column.levels else None
            for column in parse_columns(table, names, (), *options)
        ]
        for name, column_values in zip(names, values, strict=True):
            require(column_values is not None, f"the column {name!r} must hold numbers or dates")
        texts = {n: table.get_texts(table.get_column(n, "the input")) for n in self.columns.codes}
        return torch.tensor(np.array(values).reshape(len(names), len(frame)).T), texts

    def _read_matrix(self, x: Any) -> tuple[Tensor, dict[str, list[str]]]:
        x, names = torch.as_tensor(x), self.columns.names
        require(
            x.shape[1:] == (len(names),),
            f"the model takes a DataFrame or {len(names)} columns, not the shape {list(x.shape)}",
        )
        texts = {
            n: list(map(format_value, x[:, names.index(n)].tolist())) for n in self.columns.codes
        }
        return x[:, [names.index(name) for name in self.columns.scalings]], texts


def add_preprocessing(network: nn.Module, cell: CellSpec, split: Split) -> nn.Module:
    """Return `network` itself if the trial used its data as given."""
    if cell.config.dataset.is_external:
        return network
    data = encode_split(cell.dataset, split, cell.traits.uses_raw_inputs)
    inputs, layers = data.inputs, OrderedDict[str, nn.Module]()
    if inputs.columns:
        layers["encode"] = EncodeColumns(inputs)
    elif inputs.offset or np.any(inputs.divisor != 1):
        layers["encode"] = ScaleValues(inputs.offset, inputs.divisor, inputs.shape)
    layers["network"] = network
    if target_scaling := compute_target_scaling(cell.dataset, split):
        mean, std = target_scaling
        layers["decode"] = ScaleValues(-mean / std, 1 / std, (data.output_count,))
    if len(layers) == 1:
        return network
    for name in layers.keys() - {"network"}:
        layers[name].template = torch.zeros(0, dtype=next(network.parameters()).dtype)
    return nn.Sequential(layers)
