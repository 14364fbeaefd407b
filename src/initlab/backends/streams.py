"""A CUDA stream with its own random number generator. Each GPU population runs on one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from initlab.core.garbage_collection import pause_garbage_collection


class Stream:
    """The CPU's stream, on which operations run immediately."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        yield

    def wait_for_default_stream(self) -> None:
        pass

    def block_default_stream(self) -> None:
        pass


class CudaStream(Stream):
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.generator = torch.Generator(device)
        self.default_generator = torch.cuda.default_generators[device.index]
        self.memory_pool = torch.cuda.graph_pool_handle()  # Its graphs never run concurrently.

    @contextmanager
    def activate(self) -> Iterator[None]:
        """A graph that is captured here keeps this stream's generator for every replay."""
        previous_state = self.default_generator.graphsafe_get_state()
        self.default_generator.graphsafe_set_state(self.generator)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.default_generator.graphsafe_set_state(previous_state)

    def wait_for_default_stream(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())

    def block_default_stream(self) -> None:
        torch.cuda.current_stream().wait_stream(self.stream)

    def get_rng_state(self) -> Tensor:
        return self.generator.get_state()

    def set_rng_state(self, state: Tensor) -> None:
        self.generator.set_state(state)

    @contextmanager
    def forbid_synchronization(self) -> Iterator[None]:
        """Raise where the host waits for the GPU. During a capture, that is not recoverable."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)

    def capture_graph(self, run_step: Callable[[], None]) -> Callable[[], None]:
        """Record `run_step` without running it, and return a function that enqueues it."""
        graph = torch.cuda.CUDAGraph()
        # Destroying an older graph would invalidate the capture.
        with pause_garbage_collection(freeze=False):
            # `torch.cuda.graph` would also synchronise the device and empty the cache.
            graph.capture_begin(self.memory_pool, capture_error_mode="thread_local")
            try:
                run_step()
            finally:
                graph.capture_end()
        return graph.replay


@contextmanager
def run_concurrently(streams: Sequence[Stream]) -> Iterator[None]:
    """Order the work on `streams` after, and then before, the work on the default stream."""
    for stream in streams:
        stream.wait_for_default_stream()
    try:
        yield
    finally:
        for stream in streams:
            stream.block_default_stream()
