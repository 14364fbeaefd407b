"""US Census Data (1990), by Meek, Thiesson and Heckerman: predict iSex from the other columns."""

import zipfile
import zlib
from itertools import islice
from pathlib import Path

import numpy as np

from initlab.core.config import DatasetConfig
from initlab.core.dataset import Inputs, LoadedDataset, Split
from initlab.core.errors import InputError, require
from initlab.core.tasks import CLASSIFICATION
from initlab.data.columns import parse_columns
from initlab.data.contents import compute_content_settings
from initlab.data.download import download_file
from initlab.data.files import parse_delimited_text
from initlab.data.targets import list_numbered_classes

URL = "https://archive.ics.uci.edu/static/public/116/us+census+data+1990.zip"
SHA256 = "a9a1b84168456ab65b0f2fba7df2c1025aac15b61cd9667c6459f83dcf30b61a"
ARCHIVE_MEMBER = "USCensus1990.data.txt"


def load_dataset(config: DatasetConfig) -> LoadedDataset:
    assert config.train_rows and config.test_rows
    hint = (
        f"Download that file manually and pass it, or its {ARCHIVE_MEMBER}, as dataset.path=FILE."
    )
    path = Path(config.path) if config.path else download_file(URL, SHA256, hint)
    require(path.is_file(), f"there is no file {path}")
    numbers, targets = _parse_rows(
        path, _read_first_lines(path, max(config.train_rows[1], config.test_rows[1]))
    )

    def encode_inputs(split: Split) -> Inputs:
        # UCI's file is not normalised. The paper's author scaled each column to [0, 1].
        return Inputs(numbers, np.maximum(numbers[split.train].max(0), 1))

    settings = {}
    if config.path:
        with path.open("rb") as file:
            settings = compute_content_settings(path.name, file)
    return LoadedDataset(
        CLASSIFICATION,
        encode_inputs,
        targets,
        list_numbered_classes(2),
        validates_on_unused_rows=True,
        settings=settings,
    )


def _read_first_lines(path: Path, row_count: int) -> bytes:
    if path.suffix.lower() != ".zip":
        with path.open("rb") as file:
            return b"".join(islice(file, row_count + 1))
    try:
        with zipfile.ZipFile(path) as archive, archive.open(ARCHIVE_MEMBER) as member:
            return b"".join(islice(member, row_count + 1))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise InputError(f"cannot read {ARCHIVE_MEMBER} from {path}: {error}") from error


def _parse_rows(path: Path, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    table = parse_delimited_text(content, str(path), "iSex")
    target_name, id_name = (
        table.get_column("iSex", "The Census target"),
        table.get_column("caseid", "The Census ID"),
    )
    names = [*(name for name in table.columns if name not in (target_name, id_name)), target_name]
    require(len(names) == 68, f"{path} has {len(names) + 1} columns; the Census has 69")
    columns = parse_columns(table, names)
    values = np.column_stack([column.values for column in columns])
    is_valid = ((values >= 0) & (values < 256) & (values == values.round())).all()
    require(
        is_valid and values[:, -1].max() <= 1 and all(column.is_numeric for column in columns),
        f"{path} holds something other than Census codes",
    )
    return values[:, :-1].astype(np.uint8), values[:, -1]
