"""The result of tracing a model. It refers to weights by name, so copies of the model share it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from initlab.graph.layouts import SINGLE_PART, Layout, Part


@dataclass(frozen=True)
class ResidualRole:
    """A layer's position in a residual branch."""

    is_last: bool
    branch_depth: int  # The number of layers on the branch's longest path.
    branch_count: int  # In the whole model.


@dataclass(frozen=True)
class LayerNode:
    """A weight that multiplies an input, or one part of it."""

    weight_name: str
    layout: Layout
    fan_in: int
    fan_out: int
    part: Part = SINGLE_PART
    part_name: str = ""
    bias_name: str | None = None
    bias_part: Part = SINGLE_PART
    activation: str = "linear"
    activation_function: Callable[[Tensor], Tensor] | None = None
    residual: ResidualRole | None = None
    is_output: bool = False  # No other layer follows it, and it is in no residual branch.
    is_recurrent: bool = False
    is_embedding: bool = False  # The same weight is also a lookup table.

    @property
    def name(self) -> str:
        name = self.weight_name.removesuffix(".weight")
        return f"{name}[{self.part_name}]" if self.part_name else name

    def select_values(self, weight: Tensor) -> Tensor:
        """Return this layer's elements of a tensor in the weight's storage layout."""
        return self.part.select(self.layout.convert_to_standard(weight), 1)


@dataclass(frozen=True)
class LayerGraph:
    layers: tuple[LayerNode, ...]  # In execution order, including frozen layers.
    embeddings: tuple[LayerNode, ...]  # The lookup tables that are not also in `layers`.
    unresolved_names: tuple[str, ...]  # Matrices whose role is unknown.
    is_traced: bool  # False if it was derived from module classes, without a batch.
