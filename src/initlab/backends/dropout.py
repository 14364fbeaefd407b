"""`nn.Dropout` for stacked networks on a CPU. Each gets the masks that it would sample alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from initlab.backends.seeding import RandomStream, derive_seed
from initlab.graph.execution import isolate_model


def list_dropout_modules(model: nn.Module) -> list[nn.Dropout]:
    """Other kinds of dropout use the global generator, so their networks cannot be stacked."""
    return [
        module
        for module in model.modules()
        if type(module) is nn.Dropout and 0 < module.p < 1 and "forward" not in vars(module)
    ]


@contextmanager
def replace_dropout(
    modules: Sequence[nn.Dropout], apply_dropout: Callable[[float, Tensor], Tensor]
) -> Iterator[None]:
    """In training mode, each module returns `apply_dropout(p, input)`."""

    def forward(module: nn.Dropout, input: Tensor) -> Tensor:
        return apply_dropout(module.p, input) if module.training else input

    try:
        for module in modules:
            vars(module)["forward"] = partial(forward, module)
        yield
    finally:
        for module in modules:
            del module.forward


class MaskSampler:
    """The fits of one trial have the same seed, so their masks are sampled only once."""

    def __init__(self, model: nn.Module, seeds: Sequence[int]) -> None:
        self.model = model
        self.modules = list_dropout_modules(model)
        distinct_seeds = list(dict.fromkeys(seeds))
        self.generators = [
            torch.Generator().manual_seed(derive_seed(seed, RandomStream.TRAINING))
            for seed in distinct_seeds
        ]
        self.generator_indices = torch.tensor([distinct_seeds.index(seed) for seed in seeds])
        self.calls_by_shape: dict[torch.Size, list[tuple[float, Tensor]]] = {}

    def sample_masks(self, inputs: Tensor) -> list[Tensor]:
        """Return [networks, ...] for each dropout call. `inputs` is one network's batch."""
        if inputs.shape not in self.calls_by_shape:
            self.calls_by_shape[inputs.shape] = self._record_calls(inputs)
        masks = []
        for probability, template in self.calls_by_shape[inputs.shape]:
            samples = torch.empty(len(self.generators), *template.shape, dtype=template.dtype)
            for sample, generator in zip(samples, self.generators, strict=True):
                sample.bernoulli_(1 - probability, generator=generator)
            masks.append(samples.div_(1 - probability).index_select(0, self.generator_indices))
        return masks

    def get_rng_state(self, network_index: int) -> Tensor:
        return self.generators[self.generator_indices[network_index]].get_state()

    def _record_calls(self, inputs: Tensor) -> list[tuple[float, Tensor]]:
        """Return each call's probability, and a tensor with the shape and dtype of its input."""
        calls = []

        def record_call(probability: float, values: Tensor) -> Tensor:
            calls.append((probability, values.to("meta")))
            return values

        with (
            isolate_model(self.model, is_training=True),
            torch.no_grad(),
            replace_dropout(self.modules, record_call),
        ):
            self.model(inputs.clone())
        return calls
