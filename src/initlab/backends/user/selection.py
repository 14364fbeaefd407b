"""The backends for the user's code, by `CellConfig.backend`."""

from initlab.backends.user.function import FunctionBackend
from initlab.backends.user.lightning_module import LightningBackend

USER_CODE_BACKENDS: dict[str, type[FunctionBackend | LightningBackend]] = {
    "function": FunctionBackend,
    "lightning": LightningBackend,
}
