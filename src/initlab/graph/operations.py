"""The operations of a forward pass that depend on the batch, as a directed acyclic graph."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from initlab.graph.layouts import Layout


@dataclass(frozen=True)
class Operand:
    """A view of the output of `operation`."""

    operation: "Operation"
    offset: int
    element_count: int
    is_differentiable: bool


@dataclass(eq=False)
class Operation:
    index: int  # In execution order.
    name: str  # The ATen operator without a trailing underscore, or "input" or "recurrent".
    function: Any = None
    operands: list[Operand] = field(default_factory=list)
    # The weights that multiply an input here. The layout is None if only the class can tell it.
    layouts: dict[str, Layout | None] = field(default_factory=dict)
    parameter_names: list[str] = field(default_factory=list)  # Of all weights among its arguments.
    # For replaying an elementwise operation. None if it has a constant operand that is no scalar.
    arguments: tuple[list[Any], dict[str, Any]] | None = None
    shape: tuple[int, ...] = ()  # Of its first output.
    output: Tensor | None = None  # A copy of its first output, if the tracer keeps outputs.
    consumers: list["Operation"] = field(default_factory=list, repr=False)

    @property
    def parents(self) -> list["Operation"]:
        """Indices and masks are not part of the signal path."""
        return [operand.operation for operand in self.operands if operand.is_differentiable]

    def __repr__(self) -> str:
        return f"{self.name}#{self.index}"
