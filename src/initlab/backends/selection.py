"""Select the fastest backend that trains a cell correctly."""

from initlab.backends.base import Backend
from initlab.backends.context import DeviceContext
from initlab.backends.dense.backend import DenseBackend
from initlab.backends.loop import LoopBackend
from initlab.backends.user.selection import USER_CODE_BACKENDS
from initlab.backends.vmap import VmapBackend
from initlab.core.specs import CellSpec

# vmap is slower than separate networks if the average module processes more elements than this.
MAX_CPU_VMAP_ELEMENTS = 50_000
MAX_GPU_VMAP_ELEMENTS = 300_000


def select_backend(cell: CellSpec, context: DeviceContext) -> Backend:
    if cell.config.backend in USER_CODE_BACKENDS:
        return USER_CODE_BACKENDS[cell.config.backend](context.device)
    traits = cell.traits
    is_cpu = not context.is_gpu
    # The dense backend's convolutions are implemented for the CPU only.
    if cell.config.model.is_plain_mlp or (traits.supports_dense_backend and is_cpu):
        return DenseBackend(context)

    size = traits.size
    element_count = size.parameter_count + cell.batch_row_count * size.activation_count
    max_elements = MAX_CPU_VMAP_ELEMENTS if is_cpu else MAX_GPU_VMAP_ELEMENTS
    has_large_modules = element_count > max_elements * size.module_count
    # On a GPU, dropout needs a stream with its own generator for each network.
    if traits.supports_vmap and not has_large_modules and (is_cpu or not traits.has_dropout):
        return VmapBackend(context)
    return LoopBackend(context)
