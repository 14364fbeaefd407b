"""Record the data files that the user's training code opens through Python."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from initlab.config.source_hash import is_library_path
from initlab.core.file_hashes import hash_file

MAX_FILES = 100
CODE_SUFFIXES = (".py", ".pyc", ".so", ".lock")
SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr")

_opened_paths: list[dict[str, None]] = []  # Empty unless a fit is running.


@contextmanager
def record_opened_files() -> Iterator[dict[str, str]]:
    """Yield a dict that is filled afterwards with each file's hash, by its path as opened."""
    _install_audit_hook()
    start_time, hashes = time.time(), dict[str, str]()
    _opened_paths.append({})
    try:
        yield hashes
    finally:
        paths = _opened_paths.pop()
    for path in paths:
        with suppress(OSError):
            # A file that changed during the fit is an output, such as a checkpoint.
            if Path(path).is_file() and Path(path).stat().st_mtime < start_time - 0.05:
                hashes[path] = hash_file(path)


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so it is installed once."""

    def record_path(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _opened_paths and len(_opened_paths[-1]) < MAX_FILES:
            path, _, flags = arguments
            if isinstance(path, str | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
                path = os.fsdecode(path)
                is_code = path.endswith(CODE_SUFFIXES) or is_library_path(path)
                if not is_code and not path.startswith(SYSTEM_DIRECTORIES):
                    _opened_paths[-1][path] = None

    sys.addaudithook(record_path)
