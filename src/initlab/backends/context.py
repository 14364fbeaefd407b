"""The state that the backends of one process share between populations."""

from collections.abc import Callable

import torch

from initlab.backends.batches import DataModuleCache
from initlab.backends.stacked_weights import WeightPrefetcher
from initlab.backends.streams import CudaStream, Stream
from initlab.core.specs import CellSpec


class DeviceContext:
    def __init__(
        self, device: torch.device, log_warning: Callable[[str], None] = lambda _: None
    ) -> None:
        self.device = device
        self.is_gpu = device.type != "cpu"
        self.log_warning = log_warning
        self.data_modules = DataModuleCache()
        self.weight_prefetcher = WeightPrefetcher()
        self.eager_keys: set[str] = set()  # The cells whose step cannot be replayed.
        self.nondeterministic_keys: set[str] = set()  # The cells that lack a deterministic kernel.
        self.logged_messages: set[str] = set()

    def create_stream(self) -> Stream:
        return CudaStream(self.device) if self.is_gpu else Stream()

    def uses_graphs(self, cell: CellSpec) -> bool:
        return self.is_gpu and cell.config.trainer.cuda_graphs and cell.key not in self.eager_keys

    def log_once(self, message: str) -> None:
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            self.log_warning(message)
