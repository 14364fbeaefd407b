"""Track which axes of a weight the dimensions of another tensor come from.

An axis is located by its stride in a storage, so every view of that storage can be interpreted
without tracking the view operations. Only an operation that writes a new storage needs
`propagate_to_output`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from initlab.graph.layouts import Layout
from initlab.graph.weights import Weight


@dataclass(frozen=True)
class Span:
    """`size` positions along `axis` of the weight lie `stride` elements apart in the storage."""

    axis: int
    stride: int
    size: int


@dataclass(frozen=True)
class Source:
    """A weight from which a storage was computed."""

    weight: Weight
    shape: tuple[int, ...]
    spans: tuple[Span, ...]
    inner_axes: tuple[int, ...] = ()  # Contracted with another weight, as in a factorised matrix.

    @classmethod
    def from_tensor(cls, weight: Weight, tensor: Tensor) -> "Source":
        spans = [Span(axis, tensor.stride(axis), size) for axis, size in enumerate(tensor.shape)]
        return cls(weight, tuple(tensor.shape), tuple(spans))

    def find_axes(self, view: Tensor, dimensions: Iterable[int]) -> tuple[int, ...]:
        """Return the weight's axes that `dimensions` of `view` run along."""
        overlaps = [span for d in dimensions for span in self._iterate_overlaps(view, d)]
        return tuple(sorted({span.axis for span in overlaps}))

    def propagate_to_output(
        self, output: Tensor, view: Tensor, dimensions: Iterable[int]
    ) -> "Source":
        """Return the source of `output`, which has the (negative) `dimensions` of `view`."""
        spans = []
        for dimension in dimensions:
            if output.ndim < -dimension or output.shape[dimension] != view.shape[dimension]:
                continue
            for span in self._iterate_overlaps(view, dimension):
                step = span.stride // view.stride(dimension)
                spans.append(replace(span, stride=step * output.stride(dimension)))
        return replace(self, spans=tuple(spans))

    def infer_layout(
        self, view: Tensor, contracted_dimensions: list[int], free_dimensions: list[int]
    ) -> Layout | None:
        """Return the layout if `view` is an operand of a product, or None if it is ambiguous."""
        input_axes = self.find_axes(view, contracted_dimensions)
        output_axes = self.find_axes(view, free_dimensions)
        if input_axes:
            output_axes = output_axes or self.inner_axes
        elif output_axes and self.inner_axes:
            input_axes = self.inner_axes
        elif not output_axes or any(view.shape[d] > 1 for d in contracted_dimensions):
            return None
        if set(input_axes) & set(output_axes):
            return None
        other_axes = [axis for axis in range(len(self.shape)) if axis not in input_axes]
        return Layout(output_axes or tuple(other_axes[-1:]), input_axes)

    def _iterate_overlaps(self, view: Tensor, dimension: int) -> Iterator[Span]:
        stride = view.stride(dimension)
        for span in self.spans:
            start = max(stride, span.stride)
            stop = min(stride * view.shape[dimension], span.stride * span.size)
            if stop >= 2 * start > 0:
                yield Span(span.axis, start, stop // start)
