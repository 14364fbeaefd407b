"""Checksummed downloads into a cache that several workers can share."""

import os
import sys
from pathlib import Path

from initlab.core.errors import InputError


def download_file(url: str, sha256: str, failure_hint: str) -> Path:
    """Return the cached file. Pooch verifies `sha256` before it adds a download to the cache."""
    import pooch

    pooch.get_logger().disabled = True
    cache_directory = os.environ.get("INITLAB_CACHE") or pooch.os_cache("initlab")
    try:
        Path(cache_directory).mkdir(parents=True, exist_ok=True)
        return Path(
            pooch.retrieve(url, sha256, path=cache_directory, progressbar=sys.stderr.isatty())
        )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise InputError(f"could not download {url} ({cause}). {failure_hint}") from error
