"""Replay a training step as a CUDA graph, after checking that the replay equals the step.

A replay runs none of the step's Python code, so it can succeed and still be wrong.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from initlab.backends.batches import DeviceBatch
from initlab.backends.streams import CudaStream
from initlab.core.errors import format_error

CHECKED_STEPS = 2


class ReplayError(Exception):
    """The step cannot be replayed. The networks are then invalid, and must be built again."""


class Replayable(Protocol):
    def run_step(self, batch: DeviceBatch) -> None: ...

    def list_step_tensors(self) -> list[Tensor]:
        """Return every tensor that a step changes."""

    def hash_host_state(self) -> str:
        """Hash every Python value that a step could change."""


class StepReplayer:
    """Has one graph for each batch size. Its first step runs eagerly, which allocates state."""

    def __init__(self, stream: CudaStream) -> None:
        self.stream = stream
        self.replays: dict[DeviceBatch, Callable[[], None] | None] = {}

    def run_step(self, target: Replayable, batch: DeviceBatch) -> None:
        """The stream must be active."""
        if batch not in self.replays:
            self.replays[batch] = None
            target.run_step(batch)
            return
        replay = self.replays[batch]
        if replay is None:
            try:
                replay = self.replays[batch] = self._capture_checked_graph(target, batch)
            except (ReplayError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise ReplayError(format_error(error).splitlines()[0]) from error
        replay()

    def _capture_checked_graph(self, target: Replayable, batch: DeviceBatch) -> Callable[[], None]:
        tensors = [tensor.detach() for tensor in target.list_step_tensors()]
        initial_values = [tensor.clone() for tensor in tensors]
        rng_state = self.stream.get_rng_state()

        def run_checked_steps(run_step: Callable[[], None]) -> Tensor:
            """Return the resulting values, and restore the initial ones."""
            for _ in range(CHECKED_STEPS):
                run_step()
            values = torch.cat([tensor.reshape(-1) for tensor in tensors])
            torch._foreach_copy_(tensors, initial_values)
            self.stream.set_rng_state(rng_state)
            return values

        host_state = target.hash_host_state()
        with self.stream.forbid_synchronization():
            expected_values = run_checked_steps(lambda: target.run_step(batch))
        if target.hash_host_state() != host_state:
            raise ReplayError("the model changes a Python value, or samples on the CPU, in a step")

        replay = self.stream.capture_graph(lambda: target.run_step(batch))
        actual_values = run_checked_steps(replay)
        if not torch.allclose(actual_values, expected_values, 1e-5, 1e-7, equal_nan=True):
            raise ReplayError("replayed steps differ from eager steps")
        return replay
