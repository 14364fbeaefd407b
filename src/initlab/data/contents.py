"""Hash the contents of a user's data, and limit its size."""

import hashlib
from typing import Any

from initlab.core.errors import require
from initlab.core.settings import Settings, compute_digest

# Stored as `dataset.preparation`. Increment it when the user's data is read or split differently.
ENCODING_VERSION = 3
GROUP_SPLIT_VERSION = 4  # Replaces it with `dataset.group_column`.
MAX_BYTES = 4 * 10**9


def compute_content_settings(name: str, *contents: Any) -> Settings:
    """Return the `dataset.file` setting. Each of `contents` is bytes, an array or an open file."""
    hashes = []
    for content in contents:
        if hasattr(content, "readinto"):
            hashes.append(hashlib.file_digest(content, "sha256").hexdigest())
        else:
            hashes.append(hashlib.sha256(content).hexdigest())
    return {"dataset.file": f"{name} {compute_digest(hashes)[:12]}"}


def check_byte_count(name: object, byte_count: int) -> None:
    require(byte_count <= MAX_BYTES, f"{name} is over the limit of 4 GB")
