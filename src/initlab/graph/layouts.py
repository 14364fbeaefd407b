"""Convert a weight between its storage layout and the layout that initialisers receive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The role of each axis of a stored weight. Any other axis stacks matrices, such as experts.

    The standard layout is [stack, outputs, inputs / groups, *kernel].
    """

    output_axes: tuple[int, ...] = (0,)
    input_axes: tuple[int, ...] = (1,)
    kernel_axes: tuple[int, ...] = ()
    groups: int = 1
    is_transposed: bool = False  # A transposed convolution: [inputs, outputs / groups, *kernel].

    @classmethod
    def from_convolution(cls, ndim: int, groups: int, is_transposed: bool) -> "Layout":
        return cls(kernel_axes=tuple(range(2, ndim)), groups=groups, is_transposed=is_transposed)

    def get_standard_shape(self, shape: Sequence[int]) -> list[int]:
        stack_size, row_count, column_count = (
            math.prod(shape[axis] for axis in axes)
            for axes in (self._get_stack_axes(len(shape)), self.output_axes, self.input_axes)
        )
        if self.is_transposed:
            row_count, column_count = column_count * self.groups, row_count // self.groups
        return [stack_size, row_count, column_count, *(shape[axis] for axis in self.kernel_axes)]

    def convert_to_standard(self, weight: Tensor) -> Tensor:
        if self.is_transposed:
            return self._transpose_groups(weight)[None]
        return weight.permute(self._get_order(weight.ndim)).reshape(
            self.get_standard_shape(weight.shape)
        )

    def convert_from_standard(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        if self.is_transposed:
            return self._transpose_groups(values[0])
        order = self._get_order(len(shape))
        return values.reshape([shape[axis] for axis in order]).movedim(tuple(sorted(order)), order)

    def _get_stack_axes(self, ndim: int) -> tuple[int, ...]:
        matrix_axes = (*self.output_axes, *self.input_axes, *self.kernel_axes)
        return tuple(axis for axis in range(ndim) if axis not in matrix_axes)

    def _get_order(self, ndim: int) -> tuple[int, ...]:
        return (*self._get_stack_axes(ndim), *self.output_axes, *self.input_axes, *self.kernel_axes)

    def _transpose_groups(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True)
class Part:
    """One of `count` layers whose outputs share a tensor, such as query, key and value."""

    index: int = 0
    count: int = 1
    repeat_count: int = 1  # Above 1 if the parts alternate, as they may for each attention head.

    def select(self, tensor: Tensor, output_axis: int) -> Tensor:
        """Return a view of this part, with `output_axis` split into [repeats, outputs]."""
        output_axis %= tensor.ndim
        blocks = tensor.unflatten(output_axis, (self.repeat_count, self.count, -1))
        return blocks.select(output_axis + 1, self.index)


SINGLE_PART = Part()
