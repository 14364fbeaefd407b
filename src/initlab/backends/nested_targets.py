"""Build the objects that nested `_target_` configs describe, such as submodules or callbacks."""

from typing import Any

from hydra.utils import instantiate


def instantiate_nested_targets(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` itself if it has no `_target_`, because `instantiate` copies values."""
    if "_target_" not in repr(arguments):
        return arguments
    return instantiate({"arguments": arguments}, _convert_="all")["arguments"]
