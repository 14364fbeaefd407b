"""Convolution as a matrix product of the kernels with input patches (im2col).

The row axis is last in memory, so each patch is a [kernel * channels, rows] matrix that is copied
in long contiguous runs. For few channels, this is faster than torch's convolution.
"""

import copy
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class ConvolutionGeometry:
    input_shape: tuple[int, ...]  # [channels, *spatial sizes] of one row.
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]


def flatten_kernels(weight: Tensor) -> Tensor:
    """Reshape [networks, outputs, channels, *kernel] to [networks, outputs, kernel * channels]."""
    return weight.movedim(2, -1).flatten(2)


class PatchInputs:
    """The inputs of a convolution layer. Its buffers hold the patches of one network at a time."""

    inputs: Tensor
    binding_id: object

    def __init__(self, geometry: ConvolutionGeometry, row_count: int, dtype: torch.dtype) -> None:
        channel_count, *sizes = geometry.input_shape
        padded_sizes = [size + 2 * pad for size, pad in zip(sizes, geometry.padding, strict=True)]
        self.padded = torch.zeros(*padded_sizes, channel_count, row_count, dtype=dtype)
        interior = windows = self.padded
        for axis, size in enumerate(sizes):
            interior = interior.narrow(axis, geometry.padding[axis], size)
            windows = windows.unfold(axis, geometry.kernel_size[axis], geometry.stride[axis])
        # Views of `padded`: [channels, *sizes, rows] and [*positions, *kernel, channels, rows].
        self.interior = interior.movedim(-2, 0)
        self.windows = windows.movedim((len(sizes), len(sizes) + 1), (-2, -1))

        self.row_count = row_count
        self.position_count = math.prod(windows.shape[: len(sizes)])
        self.patches = torch.empty(self.windows.shape, dtype=dtype)
        self.patch_matrices = self.patches.view(self.position_count, -1, row_count).numpy()
        self.offset_views = []  # For each kernel offset: (view of `windows`, view of `patches`).
        for offset in np.ndindex(geometry.kernel_size):
            index = (..., *offset, slice(None), slice(None))
            self.offset_views.append((self.windows[index], self.patches[index]))
        self.buffer_contents: list[object] = []  # [binding_id, network index] of `patches`.

    def bind_inputs(self, inputs: Tensor) -> Self:
        """Return a shallow copy for `inputs`, which shares this object's buffers.

        `inputs` is [networks, features, rows], or [features, rows] if all networks share it.
        """
        bound = copy.copy(self)
        bound.inputs = inputs.reshape(-1, *self.interior.shape)
        bound.binding_id = object()
        return bound

    @np.errstate(all="ignore")  # A diverging network overflows.
    def multiply_weight(self, weight: Tensor) -> Tensor:
        """Return the convolution as [networks, channels, positions * rows]."""
        outputs = weight.new_empty(*weight.shape[:2], self.position_count * self.row_count)
        output_views = self._view_by_position(outputs)
        for network_index, kernels in enumerate(weight.numpy()):
            patches = self._extract_patches(network_index)
            np.matmul(kernels, patches, out=output_views[network_index])
        return outputs

    @np.errstate(all="ignore")
    def compute_weight_gradient(self, delta: Tensor) -> Tensor:
        gradients = []
        for network_index, network_delta in enumerate(self._view_by_position(delta)):
            gradients.append((network_delta @ self._extract_patches(network_index).mT).sum(0))
        return torch.from_numpy(np.stack(gradients))

    @np.errstate(all="ignore")
    def compute_input_gradient(self, weight: Tensor, delta: Tensor) -> Tensor:
        """Sum the gradients of all patches that contain each input (col2im)."""
        gradient = torch.empty_like(self.inputs)
        self.buffer_contents.clear()
        deltas = self._view_by_position(delta)
        for network_index, kernels in enumerate(weight.numpy()):
            np.matmul(kernels.T, deltas[network_index], out=self.patch_matrices)
            self.padded.zero_()
            for window_view, patch_view in self.offset_views:
                window_view.add_(patch_view)
            gradient[network_index].copy_(self.interior)
        self.padded.zero_()
        return gradient

    def _extract_patches(self, network_index: int) -> np.ndarray:
        """Return [positions, kernel * channels, rows]. Shared inputs are extracted only once."""
        input_index = network_index % len(self.inputs)
        if self.buffer_contents != [self.binding_id, input_index]:
            self.interior.copy_(self.inputs[input_index])
            self.patches.copy_(self.windows)
            self.buffer_contents[:] = [self.binding_id, input_index]
        return self.patch_matrices

    def _view_by_position(self, tensor: Tensor) -> np.ndarray:
        """Return a view as [networks, positions, channels, rows]."""
        return tensor.unflatten(2, (self.position_count, self.row_count)).transpose(1, 2).numpy()
