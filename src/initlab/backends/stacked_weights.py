"""Sample the initial weights of a formula directly into stacked tensors, without any module.

The values equal those that `ModelFactory` gives: each network has its own seed, and fills its
layers in order.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from initlab.backends.seeding import RandomStream, derive_seed
from initlab.core import resources
from initlab.core.specs import CellSpec, FitSpec
from initlab.data.encoding import encode_split
from initlab.initializers import evaluate_scale

MIN_WEIGHTS_PER_THREAD = 500_000


def can_sample_directly(cell: CellSpec) -> bool:
    init = cell.config.init
    is_formula = "init.scale" in cell.settings and not init.unit_variance and not init.has_patterns
    return is_formula and cell.config.model.is_plain_mlp


def sample_weights(fit_specs: Sequence[FitSpec], uses_threads: bool) -> list[Tensor]:
    """Return each layer's weights as [networks, outputs, inputs]."""
    cell = fit_specs[0].trial.cell
    data = encode_split(cell.dataset, fit_specs[0].trial.split)
    fans = list(pairwise([data.input_count, *cell.config.model.hidden, data.output_count]))
    is_pinned = uses_threads and torch.cuda.is_initialized()
    weights = [
        torch.empty(len(fit_specs), m, n, dtype=torch.float32, device="cpu", pin_memory=is_pinned)
        for n, m in fans
    ]

    def fill_networks(start: int, stop: int) -> None:
        generator = torch.Generator()
        networks = zip(*(weight[start:stop].unbind() for weight in weights), strict=True)
        for fit_spec, matrices in zip(fit_specs[start:stop], networks, strict=True):
            settings = fit_spec.trial.cell.settings
            seed = derive_seed(fit_spec.trial.initializer_seed, RandomStream.INITIALIZATION)
            generator.manual_seed(seed)
            for number, (matrix, (n, m)) in enumerate(zip(matrices, fans, strict=True), 1):
                scale = evaluate_scale(settings["init.scale"], n, m, number, len(fans))
                if settings["init.distribution"] == "uniform":
                    matrix.uniform_(-scale, scale, generator=generator)
                else:
                    matrix.normal_(0, scale, generator=generator)
                if fit_spec.gain not in (None, 1):
                    values = matrix.numpy()  # torch would start threads of its own.
                    values *= fit_spec.gain

    thread_count = resources.get_worker_count() if uses_threads else 1
    thread_count = min(thread_count, sum(map(Tensor.numel, weights)) // MIN_WEIGHTS_PER_THREAD)
    if thread_count <= 1:
        fill_networks(0, len(fit_specs))
        return weights
    boundaries = [len(fit_specs) * index // thread_count for index in range(thread_count + 1)]
    with ThreadPoolExecutor(thread_count) as threads:  # torch releases the GIL while it samples.
        list(threads.map(fill_networks, boundaries, boundaries[1:]))
    return weights


class WeightPrefetcher:
    """Samples the next population's weights while the GPU trains the current one."""

    def __init__(self) -> None:
        self.futures: dict[tuple[object, ...], Future[list[Tensor]]] = {}

    def start_sampling(self, fit_specs: Sequence[FitSpec]) -> None:
        for key in list(self.futures)[:-1]:  # Keep the one that is about to be used.
            del self.futures[key]
        thread = ThreadPoolExecutor(1)
        self.futures[_get_key(fit_specs)] = thread.submit(sample_weights, fit_specs, True)
        thread.shutdown(wait=False)

    def get_weights(self, fit_specs: Sequence[FitSpec], uses_threads: bool) -> list[Tensor]:
        future = self.futures.pop(_get_key(fit_specs), None) if self.futures else None
        return future.result() if future else sample_weights(fit_specs, uses_threads)


def _get_key(fit_specs: Sequence[FitSpec]) -> tuple[object, ...]:
    return tuple((spec.trial.cell.key, spec.trial.index, spec.gain) for spec in fit_specs)
