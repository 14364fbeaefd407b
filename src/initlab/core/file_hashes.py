"""Hash a file's contents once for each version of it."""

import hashlib
from functools import lru_cache
from pathlib import Path


def hash_file(path: str) -> str:
    status = Path(path).stat()
    return _hash_version(Path(path).absolute(), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _hash_version(path: Path, size: int, change_time: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
