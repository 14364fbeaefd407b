"""CUDA graph semantics on a CPU, for tests.

Capture records ATen operations and leaves tensor values unchanged. Replay runs those operations
on the same tensors and executes none of the captured Python code. It does not model
concurrency, the memory pool or kernels that cannot be captured. Every tensor that is
read from outside the capture counts as a device tensor.
"""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from initlab.backends.context import DeviceContext
from initlab.backends.streams import Stream

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_synchronizing(operation: Any, inputs: list[Tensor]) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # only a boolean index has a dynamic shape
        return any(tensor.dtype == torch.bool for tensor in inputs[1:])
    return bool(SYNCHRONIZING_TAGS & set(operation.tags))


class FakeGraph(TorchDispatchMode):
    def __init__(self, step: Callable[[], None]) -> None:
        super().__init__()
        self.operations: list[tuple[Any, Any, Any, list[Tensor]]] = []
        self.snapshots: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        try:
            with torch.random.fork_rng([]), self:
                step()
        finally:
            for storage, snapshot in self.snapshots.values():
                storage.copy_(snapshot)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = get_tensors((args, kwargs))
        if is_synchronizing(operation, inputs):
            raise RuntimeError(f"{operation} synchronizes with the host during capture")
        for storage in (tensor.untyped_storage() for tensor in inputs):
            if storage.data_ptr() not in self.snapshots:
                self.snapshots[storage.data_ptr()] = storage, storage.clone()
        result = operation(*args, **kwargs)
        changes_metadata = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace == "aten" and not changes_metadata:
            self.operations.append((operation, args, kwargs, get_tensors(result)))
        return result

    @torch.no_grad()
    def replay(self) -> None:
        for operation, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, get_tensors(operation(*args, **kwargs)), strict=True):
                if output is not value:
                    output.copy_(value)


class FakeStream(Stream):
    """A `CudaStream` whose generator is a state of the CPU's default generator."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    forbid_synchronization = staticmethod(nullcontext)

    def __init__(self, graphs):
        self.graphs = graphs
        self.rng_state = torch.get_rng_state()

    @contextmanager
    def activate(self):
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.rng_state)
            yield
            self.rng_state = torch.get_rng_state()

    def capture_graph(self, run_step):
        self.graphs.append(FakeGraph(run_step))
        return self.graphs[-1].replay


class FakeGpuContext(DeviceContext):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.is_gpu = True
        self.graphs = []

    def create_stream(self):
        return FakeStream(self.graphs)
