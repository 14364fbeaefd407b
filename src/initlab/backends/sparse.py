"""First-layer products with inputs that are mostly zeros, such as MNIST or one-hot columns."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# A tile holds the weights of a few networks, and must fit in the L2 cache.
MAX_TILE_UNITS = 200


@dataclass(frozen=True)
class CsrMatrix:
    """A matrix in compressed sparse row format."""

    column_indices: np.ndarray
    row_offsets: np.ndarray
    values: np.ndarray


class SparseInputs:
    """A sparse representation of a [features, rows] input tensor."""

    def __init__(self, inputs: Tensor) -> None:
        self.by_row = _compress_rows(inputs.T.numpy())
        self.by_feature = _compress_rows(inputs.numpy())

    def multiply_weight(self, tiled_weight: Tensor) -> Tensor:
        """Return `weight @ inputs` as [networks, units, rows]."""
        return untile_weight(_multiply_sparse(self.by_row, tiled_weight))

    def compute_weight_gradient(self, delta: Tensor) -> Tensor:
        """Return `delta @ inputs.T` in the tiled layout. `delta` is [networks, units, rows]."""
        return _multiply_sparse(self.by_feature, tile_weight(delta))


def tile_weight(weight: Tensor) -> Tensor:
    """Reshape [networks, units, features] to [tiles, features, networks per tile, units]."""
    network_count, unit_count, _ = weight.shape
    max_tile_size = max(MAX_TILE_UNITS // unit_count, 1)
    tile_size = max(size for size in range(1, max_tile_size + 1) if network_count % size == 0)
    return weight.unflatten(0, (-1, tile_size)).permute(0, 3, 1, 2).contiguous()


def untile_weight(tiles: Tensor) -> Tensor:
    """The inverse of `tile_weight`. In the result, the unit axis is last in memory."""
    return tiles.permute(0, 2, 1, 3).contiguous().flatten(0, 1).mT


def _compress_rows(matrix: np.ndarray) -> CsrMatrix:
    """Equivalent to `scipy.sparse.csr_array`, whose constructor is slower for small matrices."""
    row_count, column_count = matrix.shape
    values = matrix.ravel()
    flat_indices = np.flatnonzero(values != 0)
    row_offsets = np.searchsorted(flat_indices, np.arange(row_count) * column_count)
    column_indices = flat_indices - flat_indices // column_count * column_count
    return CsrMatrix(
        column_indices.astype(np.int32), row_offsets.astype(np.int32), values[flat_indices]
    )


def _multiply_sparse(matrix: CsrMatrix, tiles: Tensor) -> Tensor:
    """Return `matrix @ tile` for each tile.

    A weighted embedding bag is torch's fastest sparse-dense product on a CPU. `matrix` is repeated
    for each tile, so that one call processes all tiles in sequence.
    """
    tile_count, inner_size, tile_size, unit_count = tiles.shape
    tile_indices = np.arange(tile_count, dtype=matrix.column_indices.dtype)[:, None]
    indices = matrix.column_indices + tile_indices * inner_size
    offsets = matrix.row_offsets + tile_indices * len(matrix.values)
    values = np.broadcast_to(matrix.values, indices.shape).copy()
    products = torch.embedding_bag(
        tiles.view(tile_count * inner_size, -1),
        torch.from_numpy(indices.ravel()),
        torch.from_numpy(offsets.ravel()),
        per_sample_weights=torch.from_numpy(values.ravel()),
    )[0]
    return products.view(tile_count, -1, tile_size, unit_count)
