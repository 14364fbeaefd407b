"""Select the device, and size populations to its memory."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits

from initlab.backends.batches import EVALUATION_BATCH_ROWS
from initlab.core.errors import format_error, require
from initlab.core.specs import CellSpec
from initlab.data.encoding import encode_split

GPU_MEMORY_FRACTION = 0.7  # Of the free memory.
# Larger populations train no faster, and the host samples the next one in the meantime.
MAX_GPU_PARAMETERS = 2**26


@dataclass(frozen=True)
class SelectedDevice:
    device: torch.device
    description: str


def select_device(accelerator: str) -> SelectedDevice:
    """Return a single device. Lightning's `auto` would distribute training over all GPUs."""
    cpu = torch.device("cpu")
    if accelerator == "cpu":
        return SelectedDevice(cpu, "CPU")
    if not torch.cuda.is_available():
        require(accelerator == "auto", f"trainer.accelerator={accelerator}, but torch finds no GPU")
        return SelectedDevice(cpu, "CPU")
    try:  # This build of torch may have no kernels for the GPU's architecture.
        with warnings.catch_warnings(action="ignore"):
            gpu = torch.device("cuda", torch.cuda.current_device())
            matrix = torch.ones(2, 2, device=gpu)
            (matrix @ matrix).sum().item()
    except Exception as error:
        reason = f"the GPU cannot run a kernel: {format_error(error).splitlines()[0]}"
        require(accelerator == "auto", f"trainer.accelerator={accelerator}, but {reason}")
        return SelectedDevice(cpu, f"CPU, because {reason}")
    return SelectedDevice(gpu, torch.cuda.get_device_name(gpu))


def compute_gpu_population_size(cell: CellSpec, device: torch.device) -> int:
    """Return how many of the cell's networks fit in the free memory of `device`."""
    config, size = cell.config, cell.traits.size
    is_sgd = config.optimizer.target == "torch.optim.SGD"
    parameter_copies = 3  # The parameters, their gradients and the optimiser's temporaries.
    parameter_copies += bool(config.optimizer.momentum) if is_sgd else 2  # Optimiser state.
    parameter_copies += config.is_tuned  # The values before a step with several learning rates.
    parameter_copies += config.trainer.select == "best"  # The best checkpoint.
    parameter_copies *= 3 if config.trainer.cuda_graphs else 1  # For the check of the graph.

    output_count = encode_split(cell.dataset, cell.splits[0]).output_count
    training_elements = 5 * cell.batch_row_count * size.activation_count
    # Metrics need about five float64 copies of the outputs.
    evaluation_elements = EVALUATION_BATCH_ROWS * (3 * size.activation_count + 10 * output_count)
    element_count = parameter_copies * size.parameter_count
    element_count += 2 * training_elements + evaluation_elements  # A graph has its own memory.
    network_bytes = element_count * int(config.trainer.precision) // 8

    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    memory_limit = int(GPU_MEMORY_FRACTION * free_bytes / network_bytes)
    return max(1, min(memory_limit, MAX_GPU_PARAMETERS // size.parameter_count))


def release_gpu_memory(device: torch.device) -> None:
    """The memory of a destroyed graph is never reused, and cannot be freed during a capture."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if cached_bytes > torch.cuda.mem_get_info(device)[0] / 4:
            torch.cuda.empty_cache()


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch, BLAS and OpenMP to one thread.

    Rounding then does not depend on the core count, and a forked worker does not wait for the
    OpenMP threads of its parent, which it has not inherited.
    """
    previous_thread_count = torch.get_num_threads()
    was_flushing_denormals = not torch.tensor(1e-40, dtype=torch.float32) * 2
    try:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # Vanishing activations produce denormals, which are slow.
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
        torch.set_flush_denormal(was_flushing_denormals)
