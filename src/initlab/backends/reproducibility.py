"""Select GPU kernels that give the same float32 result in every run."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

NONDETERMINISM_MESSAGE = "does not have a deterministic implementation"
LIBRARY_WARNINGS = r".*(no current CUDA context|deterministic|[Ss]ynchronization debug mode)"


@contextmanager
def configure_gpu(device: torch.device, is_reproducible: bool, is_strict: bool) -> Iterator[None]:
    """With `is_strict`, an operation without a deterministic kernel raises `RuntimeError`."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", LIBRARY_WARNINGS)
            if is_reproducible:
                stack.enter_context(use_reproducible_kernels(is_strict))
        yield


@contextmanager
def use_reproducible_kernels(is_strict: bool) -> Iterator[None]:
    """Disable TF32, and select deterministic algorithms. Restore the user's settings afterwards."""
    backends: Any = torch.backends
    with ExitStack() as stack:

        def restore_later(owner: Any, name: str) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))

        # torch has two interfaces to TF32. The older one sets both, but it cannot be read after
        # the newer one was used. The callbacks run in reverse order, so the newer one is last.
        for owner in (backends.cuda.matmul, backends.mkldnn.matmul):
            restore_later(owner, "fp32_precision")
        for owner in (backends.cudnn.conv, backends.cudnn.rnn):
            restore_later(owner, "fp32_precision")
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            restore_later(backends.cudnn, "allow_tf32")
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"

        for owner, name, value in (
            (backends.cudnn, "benchmark", False),
            (backends.cudnn, "deterministic", True),
            (torch.utils.deterministic, "fill_uninitialized_memory", False),
        ):
            restore_later(owner, name)
            setattr(owner, name, value)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("error" if is_strict else "warn")
        yield
