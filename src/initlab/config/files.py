"""The location and contents of the built-in config directory."""

from functools import cache
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel contains conf/ inside the package. A checkout has it at the repository root.
CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "conf"
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parents[1] / "conf"


@cache
def list_options(group: str) -> list[str]:
    """Return the built-in options of a config group, such as "he" and "nox" for "init"."""
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))
