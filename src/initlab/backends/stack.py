"""The protocol through which the built-in training loop runs a batch of networks."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from initlab.backends.batches import Batch
from initlab.core.losses import Loss


class NetworkStack(Protocol):
    """No operation combines two networks, so a NaN in one network cannot affect another."""

    parameters: list[Tensor]  # The trainable parameters.

    @property
    def buffers(self) -> list[Tensor]: ...

    def forward(self, batch: Batch, is_training: bool) -> Tensor:
        """Return the outputs as [networks, outputs, rows]."""

    def backward(self, output_gradient: Tensor) -> None:
        """Set each parameter's `.grad`, given the loss gradient for the last forward outputs."""

    def align_to(self, values: Tensor, tensor: Tensor) -> Tensor:
        """Reshape one value for each network to broadcast over a parameter or buffer `tensor`."""

    def measure_layers(self, batch: Batch, loss: Loss, is_traced: Sequence[bool]) -> Tensor:
        """Return the layer statistics as [networks, layers, 3], without changing the networks.

        A stack that must trace each network returns NaN where `is_traced` is false.
        """

    def export_network(self, model: nn.Module) -> nn.Module:
        """Return the first network as a module. `model` has its architecture, and may be reused."""

    def hash_host_state(self) -> str:
        """Hash the Python values and host generators that a forward pass could change."""
