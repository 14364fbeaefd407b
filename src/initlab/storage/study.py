"""The study directory. Files are immutable and written atomically, so sweeps can share it."""

import json
import os
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self, TypeVar

from initlab.core.errors import InputError, require
from initlab.core.settings import AXES, Settings, compute_digest
from initlab.storage.cell_results import CellResults, merge_records
from initlab.storage.record import Record
from initlab.storage.schema import (
    FORMAT_VERSION,
    NewerFormatError,
    check_format_version,
    deserialize_record,
    serialize_record,
)

Content = TypeVar("Content")


class CorruptFileError(InputError):
    """A record or a plan cannot be parsed, or fails its checksum."""


@dataclass(frozen=True)
class PlannedCell:
    settings: Settings
    network_count: int


@dataclass(frozen=True)
class SweepPlan:
    """What a sweep intends to train. The analysis uses it to report missing networks."""

    command: str
    cells: list[PlannedCell]
    fingerprints: dict[str, list[float]]  # By the value of `init.code` or `model.code`.


class Study:
    def __init__(self, results_dir: str | Path, name: str | None) -> None:
        self.name = name or f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
        self.directory = Path(results_dir).expanduser() / self.name

    @classmethod
    def find_existing(cls, results_dir: str, name: str | None) -> Self:
        """Return the study `name`, or by default the study of the most recent sweep."""
        root = Path(results_dir).expanduser()
        plan_paths = sorted(
            root.glob("*/sweeps/[!.]*.json"), key=lambda path: path.name, reverse=True
        )
        names = list(dict.fromkeys(path.parents[1].name for path in plan_paths))
        require(name or names, f"there is no study in {root}; train one first, or set results_dir")
        study = cls(root, name or names[0])
        hint = f"; the newest are {', '.join(names[:8])}" if names else ""
        require(study.directory.is_dir(), f"there is no study {name!r} in {root}{hint}")
        return study

    def save_plan(self, plan: SweepPlan) -> None:
        path = self.directory / "sweeps" / f"{time.time_ns()}-{os.getpid()}.json"
        _write_atomically(path, _serialize_plan(plan))

    def read_plans(self) -> list[SweepPlan]:
        paths = sorted(self.directory.glob("sweeps/[!.]*.json"))
        return [_parse_file(path, _deserialize_plan) for path in paths]

    def save_record(self, record: Record) -> Path:
        path = self.directory / "cells" / _get_record_file_name(record)
        if not path.exists():
            _write_atomically(path, serialize_record(record))
        return path

    def list_record_paths(self) -> dict[str, list[Path]]:
        """Return the record files of each cell, by the digest of its settings."""
        paths_by_key = defaultdict(list)
        for path in sorted(self.directory.glob("cells/[!.]*.json")):
            match = re.search(r"\.([0-9a-f]{16})\.", path.name)
            # The user may have renamed the file.
            key = match[1] if match else compute_digest(read_record(path).settings)
            paths_by_key[key].append(path)
        return dict(paths_by_key)

    def read_cells(self) -> list[CellResults]:
        cells = []
        for paths in self.list_record_paths().values():
            cells.append(merge_records([read_record(path) for path in paths]))
        return cells


def read_record(path: Path) -> Record:
    return _parse_file(path, deserialize_record)


def _get_record_file_name(record: Record) -> str:
    axis_values = [re.sub(r"\W", "_", record.settings[axis], flags=re.ASCII)[:30] for axis in AXES]
    indices = record.network_indices.tolist()
    parts = [
        "-".join(axis_values),
        compute_digest(record.settings),
        f"{indices[0]}-{indices[-1]}",
        compute_digest(indices)[:4],
    ]
    return ".".join(parts) + ".json"


def _serialize_plan(plan: SweepPlan) -> str:
    cells = [{"settings": cell.settings, "networks": cell.network_count} for cell in plan.cells]
    return json.dumps(
        {
            "format": FORMAT_VERSION,
            "command": plan.command,
            "cells": cells,
            "codes": plan.fingerprints,
        }
    )


def _deserialize_plan(text: str) -> SweepPlan:
    content = json.loads(text)
    check_format_version(content["format"])
    cells = [PlannedCell(cell["settings"], cell["networks"]) for cell in content["cells"]]
    return SweepPlan(content["command"], cells, content.get("codes", {}))


def _parse_file(path: Path, parse_text: Callable[[str], Content]) -> Content:
    try:
        return parse_text(path.read_text(encoding="utf-8"))
    except NewerFormatError as error:
        raise InputError(f"{path} {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptFileError(
            f"{path} is damaged ({error}). Remove it and rerun the sweep, "
            "which trains the missing networks."
        ) from error


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
