"""MNIST, which ships with the package, and Fashion-MNIST. Both are IDX files."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

from initlab.core.config import DatasetConfig
from initlab.core.dataset import Inputs, LoadedDataset
from initlab.core.errors import InputError, require
from initlab.core.tasks import CLASSIFICATION
from initlab.data.contents import compute_content_settings
from initlab.data.download import download_file
from initlab.data.targets import list_numbered_classes

FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
FILE_NAMES = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
FASHION_SHA256 = (
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
)
FASHION_FIRST_LABELS = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]


def load_dataset(config: DatasetConfig) -> LoadedDataset:
    if config.path or config.name == "mnist":
        paths = _find_idx_files(Path(config.path or Path(__file__).parent / "mnist"))
    else:
        hint = f"Put {' and '.join(FILE_NAMES)} in a directory and pass dataset.path=DIR."
        paths = [
            download_file(FASHION_URL + name, sha256, hint)
            for name, sha256 in zip(FILE_NAMES, FASHION_SHA256, strict=True)
        ]
    contents = [path.read_bytes() for path in paths]
    images = _parse_idx(paths[0], contents[0], dimension_count=3)
    labels = _parse_idx(paths[1], contents[1], dimension_count=1)
    require(len(images) == len(labels), f"{paths[0]} and {paths[1]} differ in their row counts")

    settings = {}
    notes: tuple[str, ...] = ()
    if config.path:
        directory_name = Path(config.path).name
        settings = compute_content_settings(directory_name, *contents)
        if labels[:10].tolist() != FASHION_FIRST_LABELS:
            settings["dataset.title"] = f"images in {directory_name}"
            notes = ("the labels are not Fashion-MNIST's, so the dataset has its directory's name",)
    inputs = Inputs(images[:, None], 255.0)
    return LoadedDataset(
        CLASSIFICATION,
        lambda _: inputs,
        labels.astype(float),
        list_numbered_classes(int(labels.max()) + 1),
        validates_on_unused_rows=True,
        settings=settings,
        notes=notes,
    )


def _find_idx_files(directory: Path) -> list[Path]:
    """Return the paths of the image file and the label file, gzipped or not."""
    paths = [directory / name for name in FILE_NAMES]
    paths = [path if path.is_file() else path.with_suffix("") for path in paths]
    require(
        all(path.is_file() for path in paths),
        f"dataset.path={directory} must be a directory that contains {' and '.join(FILE_NAMES)}. "
        "For a CSV or Parquet file, add dataset=table.",
    )
    return paths


def _parse_idx(path: Path, content: bytes, dimension_count: int) -> np.ndarray:
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        magic, *shape = struct.unpack_from(f">{1 + dimension_count}I", content)
        require(magic == 0x800 + dimension_count, "its header is wrong")
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimension_count)
        return values.reshape(shape).copy()
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a valid IDX file: {error}") from error
