"""Train many copies of an `nn.Module` at once with `torch.vmap`."""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

from initlab.backends.batches import Batch, SplitDataModule
from initlab.backends.builtin import BuiltinBackend, StackedFits
from initlab.backends.dropout import MaskSampler, replace_dropout
from initlab.backends.loop import (
    SingleNetwork,
    copy_inputs,
    matches_up_to_rounding,
    record_behavior,
)
from initlab.backends.model_factory import ModelFactory
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.core.results import Failure
from initlab.core.specs import FitSpec
from initlab.graph.layers import LayerNode


class VmapBackend(BuiltinBackend):
    def build_stacks(
        self, fit_specs: Sequence[FitSpec], data: SplitDataModule, failures: dict[FitSpec, Failure]
    ) -> list[StackedFits]:
        models_by_fit = dict(self.initialize_models(fit_specs, failures))
        if not models_by_fit:
            return []
        models = list(models_by_fit.values())
        factory = ModelFactory(fit_specs[0].trial.cell, data.splits[0])
        layers = factory.list_trainable_layers(models[0])
        if len(models) == 1:
            stack = SingleNetwork(models[0].to(data.device, data.dtype), layers)
        else:
            seeds = [fit_spec.trial.model_seed for fit_spec in models_by_fit]
            models = [model.to(data.dtype) for model in models]
            stack = VmapStack(models, seeds, layers, data.device)
        return [(stack, list(models_by_fit))]


class VmapStack(SingleNetwork):
    """A `NetworkStack` whose parameters and buffers have a leading network axis."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        seeds: Sequence[int],
        layers: Sequence[LayerNode] = (),
        device: torch.device | None = None,
    ) -> None:
        self.network_count = len(models)
        parameters, self.stacked_buffers = (
            {
                name: x.detach().to(device).requires_grad_(x.requires_grad)
                for name, x in state.items()
            }
            for state in stack_module_state([model.train() for model in models])
        )
        super().__init__(models[0].to(device), layers)  # The template for `functional_call`.
        self.mask_sampler = MaskSampler(self.model, seeds)
        self.parameters = [p for p in parameters.values() if p.requires_grad]
        template_tensors = [*self.model.parameters(), *self.model.buffers()]
        stacked_tensors = [*parameters.values(), *self.buffers]
        self.stacked_by_template = dict(zip(template_tensors, stacked_tensors, strict=True))

        # List each attribute of each distinct module once. `functional_call(tie_weights=True)`
        # fails for a module that is registered twice.
        self.state: dict[str, Tensor] = {}
        for prefix, module in self.model.named_modules():
            for list_tensors in (module.named_parameters, module.named_buffers):
                for name, tensor in list_tensors(prefix, recurse=False, remove_duplicate=False):
                    self.state[name] = self.stacked_by_template[tensor]

    @property
    def buffers(self) -> list[Tensor]:
        return list(self.stacked_buffers.values())

    def call_model(self, batch: Batch) -> Tensor:
        def call_network(state: dict[str, Tensor], inputs: Tensor, masks: list[Tensor]) -> Tensor:
            with replace_dropout(self.mask_sampler.modules, lambda _, x: x * masks.pop(0)):
                return functional_call(self.model, state, inputs, tie_weights=False)

        inputs, masks = copy_inputs(batch), []
        if self.model.training and self.mask_sampler.modules:
            masks = self.mask_sampler.sample_masks(inputs if batch.is_shared else inputs[0])
        input_axis = None if batch.is_shared else 0
        outputs = torch.vmap(call_network, (0, input_axis, 0))(self.state, inputs, masks)
        return outputs.reshape(self.network_count, batch.targets.shape[-1], -1)

    def align_to(self, values: Tensor, tensor: Tensor) -> Tensor:
        return values.view(-1, *[1] * (tensor.ndim - 1))

    def load_network(self, index: int) -> nn.Module:
        for template_tensor, stacked_tensor in self.stacked_by_template.items():
            template_tensor.detach().copy_(stacked_tensor[index].detach())
        return self.model

    def load_rng_state(self, index: int) -> None:
        if self.mask_sampler.modules:
            torch.set_rng_state(self.mask_sampler.get_rng_state(index))


def is_vmap_equivalent(models: Sequence[nn.Module], inputs: Tensor) -> bool:
    """Return whether `models` give the same outputs and gradients under vmap as separately.

    They do not with randomness other than `nn.Dropout`, data-dependent control flow, tensors that
    are neither parameters nor buffers, or an operation without a batching rule.
    """
    seeds = range(len(models))
    try:
        with warnings.catch_warnings(action="error"):
            stacked_tensors = record_behavior(VmapStack(copy.deepcopy(models), seeds), inputs)
    except Exception:
        return False
    tensors_by_model = []
    for model, seed in zip(models, seeds, strict=True):
        seed_generators(seed, RandomStream.TRAINING)
        tensors_by_model.append(record_behavior(SingleNetwork(model), inputs))
    for tensor_index, actual in enumerate(stacked_tensors):
        expected = torch.cat([tensors[tensor_index].flatten() for tensors in tensors_by_model])
        if not matches_up_to_rounding(actual.flatten(), expected):
            return False
    return True
