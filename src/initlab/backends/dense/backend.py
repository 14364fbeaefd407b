"""Build a `DenseStack` from a formula, or from the weights of initialised models."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from initlab.backends.batches import SplitDataModule
from initlab.backends.builtin import BuiltinBackend, StackedFits
from initlab.backends.dense.conversion import LayerSpec, convert_sequential
from initlab.backends.dense.layers import DenseStack
from initlab.backends.model_factory import ModelFactory
from initlab.backends.stacked_weights import can_sample_directly
from initlab.core.results import Failure
from initlab.core.specs import CellSpec, FitSpec


class DenseBackend(BuiltinBackend):
    uses_single_thread = True

    def prefetch_population(self, fit_specs: Sequence[FitSpec]) -> None:
        if self.context.is_gpu and _are_formulas(fit_specs):
            self.context.weight_prefetcher.start_sampling(fit_specs)

    def build_stacks(
        self, fit_specs: Sequence[FitSpec], data: SplitDataModule, failures: dict[FitSpec, Failure]
    ) -> list[StackedFits]:
        cell = fit_specs[0].trial.cell
        if _are_formulas(fit_specs):
            weights = self.context.weight_prefetcher.get_weights(fit_specs, self.context.is_gpu)
            has_scalar_bias = cell.config.model.name == "paper"
            biases = [w.new_zeros(len(w), 1 if has_scalar_bias else w.shape[1]) for w in weights]
            return [(build_dense_stack(cell, weights, biases, data), fit_specs)]

        networks = {
            fit_spec: _copy_parameters(model)
            for fit_spec, model in self.initialize_models(fit_specs, failures)
        }
        if not networks:
            return []
        tensors = [torch.stack(group) for group in zip(*networks.values(), strict=True)]
        return [(build_dense_stack(cell, tensors[::2], tensors[1::2], data), list(networks))]


def build_dense_stack(
    cell: CellSpec, weights: list[Tensor], biases: list[Tensor], data: SplitDataModule
) -> DenseStack:
    model_config = cell.config.model
    if model_config.is_plain_mlp:
        layer_specs = [LayerSpec(activation) for activation in cell.config.layer_activations]
    else:
        factory = ModelFactory(cell, data.splits[0])
        layer_specs = convert_sequential(factory.create_default_model(0), factory.sample_batch)
    return DenseStack(
        weights=[weight.to(data.device, non_blocking=True).to(data.dtype) for weight in weights],
        biases=[bias.to(data.device, data.dtype) for bias in biases],
        layer_specs=layer_specs,
        uses_paper_bias=model_config.is_plain_mlp and model_config.name == "paper",
        has_sparse_inputs=data.is_sparse,
    )


def _are_formulas(fit_specs: Sequence[FitSpec]) -> bool:
    return all(map(can_sample_directly, {fit_spec.trial.cell for fit_spec in fit_specs}))


def _copy_parameters(model: nn.Module) -> list[Tensor]:
    """Return each layer's weight and bias, alternating. The model may be reused."""
    return [parameter.detach().clone() for parameter in model.parameters()]
