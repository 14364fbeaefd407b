"""The global settings of torch that affect a result, for a worker that does not inherit them."""

import torch

TorchState = tuple[torch.dtype, bool, bool, str]


def capture_torch_state() -> TorchState:
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_float32_matmul_precision(),
    )


def restore_torch_state(state: TorchState) -> None:
    if state == capture_torch_state():  # Setting determinism imports the compiler, which is slow.
        return
    dtype, is_deterministic, warns_only, matmul_precision = state
    torch.set_default_dtype(dtype)
    torch.use_deterministic_algorithms(is_deterministic, warn_only=warns_only)
    torch.set_float32_matmul_precision(matmul_precision)
