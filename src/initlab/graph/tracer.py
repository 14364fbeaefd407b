"""Record the ATen operations of one forward pass, and which of them multiply a weight."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from initlab.graph.execution import Batch, call_model, copy_batch
from initlab.graph.operations import Operand, Operation
from initlab.graph.operators import (
    COPY_OPERATORS,
    INDEX_OPERATORS,
    LOOKUP_OPERATORS,
    ProductOperand,
    get_operator_name,
    is_elementwise,
    is_normalization,
    list_product_operands,
    reads_only_shapes,
)
from initlab.graph.provenance import Source
from initlab.graph.standard import RECURRENT_CLASSES, find_standard_layers
from initlab.graph.weights import Weight


@dataclass(frozen=True)
class Contents:
    """What a storage holds. A constant has no `operation`."""

    operation: Operation | None = None
    sources: tuple[Source, ...] = ()


class Tracer(TorchDispatchMode):
    """Tensors are identified by their storage, so a view needs no record."""

    def __init__(self, weights: Mapping[str, Weight], keeps_outputs: bool = False) -> None:
        super().__init__()
        self.weights = weights
        self.keeps_outputs = keeps_outputs
        self.standard_layers = find_standard_layers(weights)
        self.operations: list[Operation] = []
        self.lookup_names: set[str] = set()  # Weights that are indexed like an embedding.
        self.elementwise_names: set[str] = set()  # Weights that are added, or scale elementwise.
        self.ambiguous_names: set[str] = set()  # Weights in an operation of unknown meaning.
        self.is_paused = False
        self.contents = WeakIdKeyDictionary()
        self.weight_tensors = WeakIdKeyDictionary()  # Several weights can share one storage.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds.

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        batch = copy_batch(batch)
        for tensor in _list_tensors(batch):
            self._add_operation(Operation(len(self.operations), "input"), [], [tensor])
        with self._attach_hooks(model), _disable_fused_attention(), self:
            return call_model(model, batch)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self.is_paused or reads_only_shapes(function):
            return result
        inputs, outputs = _list_tensors([*args, *kwargs.values()]), _list_tensors(result)
        if not function._schema.is_mutable:
            input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
            outputs = [t for t in outputs if id(t.untyped_storage()) not in input_storages]
        if not inputs or not outputs:
            return result

        operation = Operation(len(self.operations), get_operator_name(function), function)
        is_constant = not any(self._get_contents(tensor).operation for tensor in inputs)
        if operands := list_product_operands(operation.name, args, is_constant):
            sources = self._record_product(operation, operands, outputs[0], is_constant)
            if operation.layouts:
                result = self.revise_product(operation, operands, args, kwargs, result)
                outputs, is_constant = [result], False
        else:
            sources = self._record_other(operation.name, function, inputs, outputs[0], is_constant)

        if is_constant:
            if function._schema.is_mutable:
                sources += self._get_contents(outputs[0]).sources
            self.contents[outputs[0].untyped_storage()] = Contents(None, tuple(set(sources)))
            return result
        if is_elementwise(function):
            operation.arguments = self._record_arguments(args, kwargs)
        self._add_operation(operation, inputs, outputs, tuple(set(sources)))
        return result

    def revise_product(
        self,
        operation: Operation,
        operands: list[ProductOperand],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        output: Tensor,
    ) -> Tensor:
        """Called for each product of a weight and an input. A subclass may replace `output`."""
        return output

    def get_operation(self, tensor: Tensor) -> Operation | None:
        """Return the operation that last wrote `tensor`, or None if it is a constant."""
        return self._get_contents(tensor).operation

    def get_sources(self, tensor: Tensor) -> tuple[Source, ...]:
        return self._get_contents(tensor).sources

    def _get_contents(self, tensor: Tensor) -> Contents:
        if tensor.layout != torch.strided:
            return Contents()
        storage = tensor.untyped_storage()
        for offsets, source in self.weight_tensors.get(storage, []):
            if tensor.storage_offset() in offsets:
                return Contents(None, (source,))
        return self.contents.get(storage, Contents())

    def _add_operation(
        self,
        operation: Operation,
        inputs: list[Tensor],
        outputs: list[Tensor],
        sources: tuple[Source, ...] = (),
    ) -> None:
        for tensor in inputs:
            if operand := self._create_operand(tensor):
                operation.operands.append(operand)
                operand.operation.consumers.append(operation)
            else:
                operation.parameter_names += [s.weight.name for s in self.get_sources(tensor)]
        operation.shape = tuple(outputs[0].shape)
        if self.keeps_outputs:
            operation.output = outputs[0].detach().clone()
        self.operations.append(operation)
        for tensor in outputs:
            self.contents[tensor.untyped_storage()] = Contents(operation, sources)

    def _create_operand(self, tensor: Tensor) -> Operand | None:
        operation = self._get_contents(tensor).operation
        if operation is None:
            return None
        is_differentiable = tensor.is_floating_point() or tensor.is_complex()
        return Operand(operation, int(tensor.storage_offset()), tensor.numel(), is_differentiable)

    def _record_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]] | None:
        arguments = []
        for value in args:
            if isinstance(value, Tensor) and (operand := self._create_operand(value)):
                value = operand
            elif isinstance(value, Tensor):
                if value.numel() != 1:
                    return None
                value = value.detach().to("cpu", copy=True).reshape(())
            arguments.append(value)
        return None if _list_tensors(kwargs) else (arguments, kwargs)

    def _record_product(
        self,
        operation: Operation,
        operands: list[ProductOperand],
        output: Tensor,
        is_constant: bool,
    ) -> list[Source]:
        """Fill `operation.layouts`, and return the sources of `output`."""
        uses = [(o, source) for o in operands for source in self.get_sources(o.tensor)]
        names = [source.weight.name for _, source in uses]
        if is_constant and (standard_names := [n for n in names if n in self.standard_layers]):
            operation.layouts = dict.fromkeys(standard_names)  # As for a layer on learned queries.
            self.elementwise_names.update(names)
            return []
        if is_constant and len({operand.index for operand, _ in uses}) > 1:  # Two factors.
            return [
                replace(
                    source.propagate_to_output(output, operand.tensor, operand.free_dimensions),
                    inner_axes=source.find_axes(operand.tensor, operand.contracted_dimensions),
                )
                for operand, source in uses
            ]

        # An input that was scaled by a matrix has sources too, so a constant operand has priority.
        constant_uses = [use for use in uses if not self._get_contents(use[0].tensor).operation]
        for operand, source in constant_uses or uses:
            if layout := operand.infer_layout(source):
                operation.layouts.setdefault(source.weight.name, layout)
            elif source.weight.name in self.standard_layers and source.spans:
                operation.layouts.setdefault(source.weight.name, None)
            elif operation.name != "sum" and (source.spans or source.weight.is_matrix):
                self.ambiguous_names.add(source.weight.name)
        return []

    def _record_other(
        self, name: str, function: Any, inputs: list[Tensor], output: Tensor, is_constant: bool
    ) -> list[Source]:
        """Classify the weights among `inputs`, and return the sources of `output`."""
        sources = []
        for tensor in inputs:
            for source in self.get_sources(tensor):
                weight = source.weight
                is_expert_selection = name in INDEX_OPERATORS and tensor.ndim > 2
                if name in LOOKUP_OPERATORS and not is_expert_selection:
                    self.lookup_names.add(weight.name)
                    continue
                if not is_constant:
                    is_known = is_elementwise(function) or is_normalization(name)
                    if is_known or is_expert_selection or name in (*COPY_OPERATORS, "cat", "stack"):
                        self.elementwise_names.add(weight.name)
                    elif not self._get_contents(tensor).operation and weight.is_matrix:
                        self.ambiguous_names.add(weight.name)
                # A sum or a product may follow that contracts the scaled matrix.
                is_scaled_matrix = weight.is_matrix and name in ("mul", "div", *COPY_OPERATORS)
                if is_constant or is_expert_selection or is_scaled_matrix:
                    sources.append(
                        source.propagate_to_output(output, tensor, range(-tensor.ndim, 0))
                    )
        return sources

    @contextmanager
    def _attach_hooks(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for weight in self.weights.values():
                module: Any = weight.module
                if not weight.transforms:
                    self._register_weight(weight, weight.parameters[-1])
                elif isinstance(weight.transforms[0], nn.Module):
                    hook = partial(self._register_parametrized_weight, weight)
                    parametrization = module.parametrizations[weight.attribute]
                    stack.enter_context(parametrization.register_forward_hook(hook))
                else:
                    self._register_cached_weight(weight)
                    hook = partial(self._register_cached_weight, weight)
                    stack.enter_context(module.register_forward_pre_hook(hook))
            # A recurrent module is one fused operation on some devices, so its class is used.
            for module in model.modules():
                if isinstance(module, RECURRENT_CLASSES):
                    stack.enter_context(module.register_forward_pre_hook(self._pause_tracing))
                    stack.enter_context(module.register_forward_hook(self._record_recurrent))
            yield

    def _register_weight(self, weight: Weight, tensor: Tensor) -> None:
        if tensor.layout != torch.strided:
            return
        start = int(tensor.storage_offset())
        extent = sum((size - 1) * tensor.stride(axis) for axis, size in enumerate(tensor.shape))
        entry = range(start, start + extent + 1), Source.from_tensor(weight, tensor)
        self.weight_tensors.setdefault(tensor.untyped_storage(), []).append(entry)

    def _register_parametrized_weight(self, weight: Weight, *hook_arguments: Any) -> None:
        self._register_weight(weight, hook_arguments[-1])

    def _register_cached_weight(self, weight: Weight, *hook_arguments: Any) -> None:
        self._register_weight(weight, getattr(weight.module, weight.attribute))

    def _pause_tracing(self, *hook_arguments: Any) -> None:
        self.is_paused = True

    def _record_recurrent(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        names = [name for name in self.standard_layers if self.weights[name].module is module]
        operation = Operation(len(self.operations), "recurrent", layouts=dict.fromkeys(names))
        self._add_operation(operation, _list_tensors(inputs), _list_tensors(outputs))
        self.is_paused = False


def _list_tensors(values: Any) -> list[Tensor]:
    leaves = tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


@contextmanager
def _disable_fused_attention() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
