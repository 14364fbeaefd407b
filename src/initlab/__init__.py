"""Weight initialisers that work like `torch.nn.init`, and tools to compare them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from initlab.core.errors import InputError
from initlab.initializers import (
    Formula,
    glorot_normal_,
    he_,
    he_uniform_,
    kumar_,
    lecun_,
    nox_,
    plutonian_,
    self_root_,
    trunc_normal_,
    xavier_,
)

if TYPE_CHECKING:
    from initlab.api import analyze, compare, extend_study, initialize, standardize
    from initlab.diagnostics.diagnosis import Diagnosis, diagnose_model

__all__ = [
    "Diagnosis",
    "Formula",
    "InputError",
    "analyze",
    "compare",
    "diagnose_model",
    "extend_study",
    "glorot_normal_",
    "he_",
    "he_uniform_",
    "initialize",
    "kumar_",
    "lecun_",
    "nox_",
    "plutonian_",
    "self_root_",
    "standardize",
    "trunc_normal_",
    "xavier_",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, because it loads Hydra and NumPy."""
    if name in ("Diagnosis", "diagnose_model"):  # These need neither Hydra nor Lightning.
        return getattr(import_module("initlab.diagnostics.diagnosis"), name)
    if name in __all__:
        return getattr(import_module("initlab.api"), name)
    raise AttributeError(f"module 'initlab' has no attribute {name!r}")
