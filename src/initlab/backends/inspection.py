"""Run a cell's model and initialiser before training, to validate and identify them.

The user's code is identified by its results from fixed seeds, not by its source. That detects an
edit in any module or notebook cell, and ignores an edit without effect.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from initlab.backends.dense.conversion import convert_sequential
from initlab.backends.dropout import list_dropout_modules
from initlab.backends.loop import (
    SingleNetwork,
    matches_up_to_rounding,
    record_behavior,
    set_memory_format,
)
from initlab.backends.model_factory import ModelFactory, build_model
from initlab.backends.purity import is_stateless
from initlab.backends.seeding import RandomStream, seed_generators
from initlab.backends.vmap import is_vmap_equivalent
from initlab.config.fingerprints import are_fingerprints_close
from initlab.core.config import CellConfig
from initlab.core.errors import InputError, format_error, require
from initlab.core.imports import is_library_target
from initlab.core.specs import CellSpec, ModelSize, ModelTraits
from initlab.core.text import format_truncated_list
from initlab.data.encoding import encode_split
from initlab.graph.execution import preserve_rng_state
from initlab.graph.weights import find_weights
from initlab.init.default import default_

SEEDS = (1, 2, 3, 4)
INSPECTION_ROWS = 8
PERTURBATION_STD = 0.02
GENERATOR_HINT = (
    "Sample from the global generators, which are seeded for each network: torch's, the functions "
    "of numpy.random, or Python's random. A new numpy.random.default_rng() cannot be seeded."
)


@dataclass(frozen=True)
class Inspection:
    traits: ModelTraits
    fingerprints: dict[str, list[float]] = field(default_factory=dict)  # By settings key.
    notes: tuple[str, ...] = ()


@preserve_rng_state()
def inspect_cell(cell: CellSpec) -> CellSpec:
    """Return `cell` with its traits, fingerprints and notes, or raise an exception."""
    model_inspection = Inspection(cell.traits)
    if not cell.config.model.is_plain_mlp:
        model_inspection = _inspect_model(cell)
    inspection = _inspect_initializer(replace(cell, traits=model_inspection.traits))
    fingerprints = model_inspection.fingerprints | inspection.fingerprints
    return replace(
        cell, traits=inspection.traits, fingerprints=fingerprints, notes=inspection.notes
    )


def _inspect_model(cell: CellSpec) -> Inspection:
    model_config, split = cell.config.model, cell.splits[0]
    try:
        model = build_model(cell.config, encode_split(cell.dataset, split))
    except Exception as error:
        message = f"model={model_config.name} cannot be built: {format_error(error)}"
        raise InputError(message) from error
    has_embedding = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    uses_raw_inputs = has_embedding and cell.dataset.raw_inputs is not None
    traits = replace(cell.traits, uses_raw_inputs=uses_raw_inputs)
    factory = ModelFactory(replace(cell, traits=traits), split)
    inputs = factory.sample_batch[:INSPECTION_ROWS]

    size = _measure_model(factory, inputs)
    model, other_model = (factory.create_default_model(seed) for seed in SEEDS[:2])
    require_new_layers(cell.config, model, other_model)

    perturbed_models = [_perturb_parameters(factory.create_default_model(s)) for s in SEEDS[:2]]
    supports_vmap = is_stateless(other_model, inputs) and is_vmap_equivalent(
        perturbed_models, inputs
    )
    supports_dense_backend = supports_vmap and bool(convert_sequential(model, inputs))
    has_conv2d = any(isinstance(module, nn.Conv2d) for module in model.modules())
    traits = ModelTraits(
        size,
        uses_raw_inputs,
        supports_vmap,
        supports_dense_backend,
        is_plain_sequential=supports_dense_backend,
        has_dropout=bool(list_dropout_modules(model)),
        supports_channels_last=has_conv2d and _supports_channels_last(factory, inputs),
    )
    if not model_config.is_user_defined:
        return Inspection(traits)

    fingerprint, repeated_fingerprint = (
        _fingerprint_behavior(_perturb_parameters(factory.create_default_model(SEEDS[0])), inputs)
        for _ in range(2)
    )
    require(
        are_fingerprints_close(fingerprint, repeated_fingerprint),
        f"model={model_config.name} is not reproducible from its seed. {GENERATOR_HINT}",
    )
    return Inspection(traits, {"model.code": fingerprint})


def _supports_channels_last(factory: ModelFactory, inputs: Tensor) -> bool:
    """It does not if the model calls `view` on a feature map, or applies dropout to one."""
    tensors_by_format = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model = _perturb_parameters(factory.create_default_model(SEEDS[0]))
        try:
            stack = SingleNetwork(set_memory_format(model, memory_format))
            tensors_by_format.append(record_behavior(stack, inputs))
        except Exception:
            return False
    return all(matches_up_to_rounding(a, b) for a, b in zip(*tensors_by_format, strict=True))


def require_new_layers(config: CellConfig, model: nn.Module, other_model: nn.Module) -> None:
    trainable_pointers = {_locate_parameter(p) for p in model.parameters() if p.requires_grad}
    require(trainable_pointers, f"model={config.model.name} has no trainable parameter")
    require(
        trainable_pointers.isdisjoint(map(_locate_parameter, other_model.parameters())),
        f"model={config.model.name} must create new layers each time that it is called",
    )


def _locate_parameter(parameter: Tensor) -> int:
    return id(parameter) if nn.parameter.is_lazy(parameter) else parameter.data_ptr()


def _measure_model(factory: ModelFactory, inputs: Tensor) -> ModelSize:
    """Run a forward pass, and raise `InputError` unless the output shape matches the data."""
    row_count, output_count = len(inputs), factory.data.output_count
    error_prefix = (
        f"model={factory.config.model.name} does not fit the data: inputs of shape "
        f"{list(inputs.shape)} need outputs of shape {[row_count, output_count]}, but"
    )
    activation_counts = []

    def count_activations(module: nn.Module, _: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and not next(module.children(), None):
            activation_counts.append(output.numel() // row_count)

    try:
        model = factory.create_default_model(SEEDS[0])
        for module in model.modules():
            module.register_forward_hook(count_activations)
        with torch.no_grad():
            outputs = model.eval()(inputs.clone())
    except Exception as error:
        raise InputError(f"{error_prefix} {format_error(error)}") from error

    require(isinstance(outputs, Tensor), f"{error_prefix} it returns {type(outputs).__name__}")
    require(
        outputs.shape[:1] == (row_count,) and outputs[0].numel() == output_count,
        f"{error_prefix} it returns {list(outputs.shape)}",
    )
    row_sums = outputs.reshape(row_count, -1).sum(1)
    is_probability = outputs.min() >= 0 and (row_sums - 1).abs().max() < 1e-4
    require(
        not is_probability or factory.config.loss.name != "cross_entropy",
        f"model={factory.config.model.name} returns probabilities, but loss=cross_entropy applies "
        "softmax itself. Return logits: remove the final softmax.",
    )
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return ModelSize(parameter_count, max(1, sum(activation_counts)), len(activation_counts))


def _inspect_initializer(cell: CellSpec) -> Inspection:
    config = cell.config.init
    factory = ModelFactory(cell, cell.splits[0])
    gain = 1.0 if config.gain == "auto" else config.gain

    def fingerprint_weights(seed: int) -> list[float]:
        return compute_fingerprint(
            factory.create_initialized_model(seed, seed, gain).state_dict().values()
        )

    seed_fingerprints = [fingerprint_weights(seed) for seed in SEEDS]
    require(
        are_fingerprints_close(seed_fingerprints[0], fingerprint_weights(SEEDS[0])),
        f"the initialiser is not reproducible from its seed. {GENERATOR_HINT}",
    )
    is_deterministic = all(
        are_fingerprints_close(seed_fingerprints[0], f) for f in seed_fingerprints
    )
    traits = replace(cell.traits, is_deterministic=is_deterministic)

    fingerprints = {}
    if not is_library_target(config.target) and "init.scale" not in cell.settings:
        fingerprints["init.code"] = [value for values in seed_fingerprints for value in values]
        if factory.initializer.scope != "weight" and not cell.config.model.is_plain_mlp:
            model = factory.create_initialized_model(SEEDS[0], SEEDS[0], gain)
            if not is_stateless(model, factory.sample_batch[:INSPECTION_ROWS]):
                traits = _disable_fast_paths(traits)
        if structure_fingerprint := _detect_structural_change(factory, gain):
            # The networks of a population can differ only in their parameter values.
            traits = _disable_fast_paths(traits)
            fingerprints["init.code"] += structure_fingerprint

    notes = []
    if is_deterministic:
        note = f"{config.name} gives the same weights from every seed"
        if not cell.config.is_paired:
            note += ", so it is one network and counts as one"
        notes.append(f"{note}. If it calls manual_seed, remove that call.")
    if factory.reused_model is None and factory.initializer.function is not default_:
        notes.append(_describe_initialized_parameters(factory, gain))
    return Inspection(traits, fingerprints, tuple(notes))


def _disable_fast_paths(traits: ModelTraits) -> ModelTraits:
    return replace(
        traits, supports_vmap=False, supports_dense_backend=False, supports_channels_last=False
    )


def _detect_structural_change(factory: ModelFactory, gain: float | None) -> list[float] | None:
    """Return the model's fingerprint if the initialiser freezes, replaces or hooks a layer."""
    if factory.initializer.scope == "weight":
        return None
    inputs = factory.sample_batch[:INSPECTION_ROWS]
    initialized_model = _perturb_parameters(
        factory.create_initialized_model(SEEDS[0], SEEDS[0], gain)
    )
    default_model = factory.create_default_model(SEEDS[0])
    with suppress(RuntimeError):  # Raised if the parameter names or shapes have changed.
        default_model.load_state_dict(initialized_model.state_dict())
    fingerprint = _fingerprint_behavior(initialized_model, inputs)
    if are_fingerprints_close(fingerprint, _fingerprint_behavior(default_model, inputs)):
        return None
    require(
        not factory.config.model.is_plain_mlp,
        f"the initialiser changes model={factory.config.model.name} in more than its parameters' "
        "values. For that, pass the network as your own model.",
    )
    return fingerprint


def _describe_initialized_parameters(factory: ModelFactory, gain: float | None) -> str:
    model = factory.create_default_model(SEEDS[0])
    seed_generators(SEEDS[0], RandomStream.INITIALIZATION)
    initializer = factory.initializer
    set_names = initializer.initialize_model(model, factory.sample_batch, gain, factory.find_graph)
    return describe_coverage(factory.config, model, set_names)


def describe_coverage(config: CellConfig, model: nn.Module, set_names: set[str]) -> str:
    require(
        set_names,
        f"the initialiser set no parameter of model={config.model.name}. Change them in place.",
    )
    sizes = {}
    for name, weight in find_weights(model).items():
        if weight.is_trainable:
            sizes[name] = sum(parameter.numel() for parameter in weight.parameters)
    other_names = sorted(sizes.keys() - set_names, key=lambda name: (-sizes[name], name))
    set_size = sum(size for name, size in sizes.items() if name in set_names)
    percentage = 1000 * set_size // max(1, sum(sizes.values())) / 10  # Never rounded up to 100.
    note = f"the initialiser sets {percentage:g}% of the trainable parameters"
    return f"{note}; not {format_truncated_list(other_names, 8)}" if other_names else note


def _perturb_parameters(model: nn.Module) -> nn.Module:
    """Add noise in place, so that zero-initialised branches affect the output."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.detach().add_(torch.randn_like(parameter), alpha=PERTURBATION_STD)
    return model


def _fingerprint_behavior(model: nn.Module, inputs: Tensor) -> list[float]:
    seed_generators(SEEDS[0], RandomStream.TRAINING)
    return compute_fingerprint(
        [*model.parameters(), *record_behavior(SingleNetwork(model), inputs)]
    )


def compute_fingerprint(tensors: Iterable[object]) -> list[float]:
    """Return each tensor's norm and its dot product with the vector cos(1²), cos(2²), ..."""
    fingerprint = []
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            values = values.detach().flatten().cpu().double().nan_to_num(0, 1e38, -1e38)
            projection = torch.arange(1, len(values) + 1, dtype=torch.float64).square().cos()
            fingerprint += [float(values.norm()), float(values @ projection)]
    return fingerprint
