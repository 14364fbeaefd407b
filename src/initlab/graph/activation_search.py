"""Find the activation function that follows an operation.

An activation can consist of several operators, as in x * sigmoid(x). So all elementwise operations
that depend on only one tensor are replayed on test values, and identified by their results.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from initlab.graph.activations import ACTIVATIONS
from initlab.graph.operations import Operand, Operation
from initlab.graph.operators import COPY_OPERATORS, is_elementwise, is_normalization

ARITHMETIC_OPERATORS = ("add", "sub", "mul", "div", "neg", "rsub", *COPY_OPERATORS)
REDUCTIONS = ("mean", "sum")
# Nonlinearities that cannot be replayed on a single tensor, by operator.
OPAQUE_ACTIVATIONS = {"_prelu_kernel": "prelu", "glu": "glu", "rrelu_with_noise": "rrelu"}
OPERATOR_ALIASES = {"silu": "swish", "log_sigmoid_forward": "logsigmoid", **OPAQUE_ACTIVATIONS}
REARRANGEMENT_WORDS = ("pool", "pad", "upsample", "dropout", "shuffle", "cat", "stack", "copy")
MATCH_TOLERANCE = 2e-3  # GELU's tanh approximation is within 5e-4 of GELU.
UNKNOWN_ACTIVATION = "unknown"
MAX_CACHED_FUNCTIONS = 10_000

_names_by_signature: dict[str, str | None] = {}


@dataclass(frozen=True)
class ElementwiseFunction:
    """Replays `operations`, which read only `root`, each other and scalars."""

    root: Operation
    operations: tuple[Operation, ...]

    @property
    def signature(self) -> str:
        """Equal for the same computation in another layer or model."""
        numbers = {operation: n for n, operation in enumerate([self.root, *self.operations])}
        steps = []
        for operation in self.operations:
            assert operation.arguments
            args, kwargs = operation.arguments
            args = [[numbers[a.operation]] if isinstance(a, Operand) else a for a in args]
            steps.append((operation.function, args, kwargs))
        return repr(steps)

    def __call__(self, inputs: Tensor) -> Tensor:
        values = {self.root: inputs}
        for operation in self.operations:
            assert operation.arguments
            args, kwargs = operation.arguments
            args = [values[a.operation].clone() if isinstance(a, Operand) else a for a in args]
            if operation.name == "_to_copy":  # Keep the device, and the floating-point precision.
                dtype = kwargs.get("dtype") or inputs.dtype
                output = args[0].to(inputs.dtype if dtype.is_floating_point else dtype)
            else:
                output = operation.function(*args, **kwargs)
            values[operation] = output[0] if isinstance(output, tuple) else output
        return values[self.operations[-1]]


@dataclass(frozen=True)
class FoundActivation:
    name: str
    input_operation: Operation
    output_operation: Operation
    function: ElementwiseFunction | None


class ActivationSearch:
    """Looks past biases, normalisation, pooling and sums, but not past another product."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.results: dict[Operation, FoundActivation | None] = {}
        for operation in reversed(operations):
            self.results[operation] = self.find_activation(operation)

    def find_activation(self, root: Operation, offset: int | None = None) -> FoundActivation | None:
        """With `offset`, consider only the slice of the output that starts there."""
        if offset is None and root in self.results:
            return self.results[root]
        consumers = [c for c in root.consumers if root in c.parents]
        if offset is not None:
            consumers = [c for c in consumers if offset in _list_offsets(c, root)]
        if activation := _identify_activation(root, _collect_region(root, consumers)):
            return activation
        candidates = []
        for consumer in consumers:
            if consumer.name in OPAQUE_ACTIVATIONS:
                return FoundActivation(OPAQUE_ACTIVATIONS[consumer.name], root, consumer, None)
            if _is_transparent(consumer):
                candidates.append(self.results[consumer])
        return min(filter(None, candidates), key=lambda a: a.output_operation.index, default=None)


def _list_offsets(consumer: Operation, root: Operation) -> list[int]:
    return [operand.offset for operand in consumer.operands if operand.operation is root]


def _is_transparent(operation: Operation) -> bool:
    if operation.layouts or operation.function is None:
        return False
    is_rearrangement = any(word in operation.name for word in REARRANGEMENT_WORDS)
    return (
        is_rearrangement or is_normalization(operation.name) or is_elementwise(operation.function)
    )


def _collect_region(root: Operation, consumers: list[Operation]) -> list[Operation]:
    """Return the elementwise operations that depend on only one view of `root`, in order."""
    region: dict[Operation, None] = {}
    offsets: dict[Operation, int] = {}
    pending = sorted({(consumer.index, consumer) for consumer in consumers})
    while pending:
        _, operation = heapq.heappop(pending)
        inputs = operation.operands
        if operation in region or not operation.arguments:
            continue
        if not all(operand.operation is root or operand.operation in region for operand in inputs):
            continue
        if all(offsets.setdefault(o.operation, o.offset) == o.offset for o in inputs):
            region[operation] = None
            for consumer in operation.consumers:
                heapq.heappush(pending, (consumer.index, consumer))
    return list(region)


def _identify_activation(root: Operation, region: list[Operation]) -> FoundActivation | None:
    """Return the first nonlinear function whose result leaves `region`."""
    for end, operation in enumerate(region, 1):
        consumers = operation.consumers
        is_internal = consumers and all(consumer in region for consumer in consumers)
        is_reduced = consumers and all(consumer.name in REDUCTIONS for consumer in consumers)
        is_variance = is_reduced and operation.name in ("pow", "mul", "abs")
        if is_internal or (is_variance and not _has_activation_operator(region[:end])):
            continue
        function = ElementwiseFunction(root, tuple(region[:end]))
        signature = function.signature
        if signature not in _names_by_signature:
            if len(_names_by_signature) > MAX_CACHED_FUNCTIONS:
                _names_by_signature.clear()
            _names_by_signature[signature] = _classify_function(function)
        if name := _names_by_signature[signature]:
            return FoundActivation(
                name, root, operation, None if name == UNKNOWN_ACTIVATION else function
            )
    return None


def _classify_function(function: ElementwiseFunction) -> str | None:
    """Return the name of `function`, or None if it is affine."""
    try:
        values = function(_get_test_inputs())
    except RuntimeError:  # An operator is not defined for real float64 values on the CPU.
        return UNKNOWN_ACTIVATION
    if not values.is_floating_point() or values.diff(2).abs().max() <= 1e-9 * values.abs().max():
        return None
    return _name_function(function, values)


def _has_activation_operator(operations: Sequence[Operation]) -> bool:
    return any(o.name not in (*ARITHMETIC_OPERATORS, "pow", "abs") for o in operations)


def _name_function(function: ElementwiseFunction, values: Tensor) -> str:
    for name, expected_values in _get_builtin_outputs().items():
        if (values - expected_values).abs().max() < MATCH_TOLERANCE:
            return name
    names = [o.name for o in function.operations if o.name not in ARITHMETIC_OPERATORS]
    name = names[0] if len(names) == 1 else "custom"
    return OPERATOR_ALIASES.get(name, name)


def _get_test_inputs() -> Tensor:
    return torch.linspace(-8, 8, 33, dtype=torch.float64, device="cpu")


@cache
def _get_builtin_outputs() -> dict[str, Tensor]:
    return {name: a.module_class()(_get_test_inputs()) for name, a in ACTIVATIONS.items()}
