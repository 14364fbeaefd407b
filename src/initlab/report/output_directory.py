"""Replace the files of a previous analysis, and never a file that initlab did not write."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from initlab.core.errors import require

MANIFEST_NAME = ".initlab.json"  # Holds the source's ID and the hash of each written file.


def read_source_id(directory: Path) -> str | None:
    return _read_manifest(directory).get("source")


@contextmanager
def replace_report_files(directory: Path, source_id: str) -> Iterator[Path]:
    """Yield a staging directory, whose files then replace the previous report in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
        yield Path(staging_directory)
        new_paths = sorted(Path(staging_directory).iterdir())
        old_names = _list_unmodified_files(directory)
        for path in new_paths:
            require(
                path.name in old_names or not (directory / path.name).exists(),
                f"{directory / path.name} is not as initlab wrote it, and would be overwritten. "
                "Move it, or choose another out=DIR.",
            )
        hashes = {path.name: _hash_file(path) for path in new_paths}
        for name in old_names:
            (directory / name).unlink()
        manifest = json.dumps({"source": source_id, "files": hashes})
        (directory / MANIFEST_NAME).write_text(manifest, encoding="utf-8")
        for path in new_paths:
            path.replace(directory / path.name)


def _list_unmodified_files(directory: Path) -> list[str]:
    """Return the files that the manifest lists with their current hash."""
    hashes = _read_manifest(directory).get("files", {})
    paths = [path for path in directory.iterdir() if path.name in hashes and path.is_file()]
    return [path.name for path in paths if hashes[path.name] == _hash_file(path)]


def _read_manifest(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / MANIFEST_NAME).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
