import gzip
import hashlib
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from support import (
    SMALL_MNIST,
    make_cell,
    make_config,
    read_study,
    serve_http,
)

from initlab.core.dataset import Split
from initlab.core.errors import InputError
from initlab.data import census, images

ROWS = ("dataset=census", "dataset.train_rows=[0,120]", "dataset.test_rows=[120,199]")
SPLIT = Split(0, "first rows", np.arange(120), np.arange(0), np.arange(120, 199))
MNIST = Path(images.__file__).parent / "mnist"


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        body = self.server.files.get(self.path[1:], b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.max_bytes])

    def log_message(self, *_):
        pass


def create_archive(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(census.ARCHIVE_MEMBER, text)
    return buffer.getvalue()


@pytest.fixture
def host(monkeypatch):
    """Serves a zip in the Census's layout. Its rows after the 199th could not be parsed."""
    lines = [",".join(["caseid", "iSex", *(f"c{i}" for i in range(67))])]
    lines += [",".join(map(str, [row, row % 2, *[row] * 67])) for row in range(199)]
    archive = create_archive("\r\n".join([*lines, '"broken']))
    with serve_http(FileHandler) as server:
        server.files, server.requests, server.max_bytes = {"census.zip": archive}, 0, None
        monkeypatch.setattr(census, "URL", f"{server.url}/census.zip")
        monkeypatch.setattr(census, "SHA256", hashlib.sha256(archive).hexdigest())
        yield server


def list_cache_files():
    return list(Path(os.environ["INITLAB_CACHE"]).iterdir())


def test_census_downloads_once_and_scales_by_training_rows(host):
    for _ in range(2):
        dataset = census.load_dataset(make_config(*ROWS).dataset)
    assert host.requests == 1
    assert (dataset.encode_inputs(SPLIT).divisor == 119).all() and dataset.targets[:3].tolist() == [
        0,
        1,
        0,
    ]


def test_concurrent_downloads_share_empty_cache(host):
    config = make_config(*ROWS).dataset
    with ThreadPoolExecutor(6) as pool:
        assert {len(d.targets) for d in pool.map(census.load_dataset, [config] * 6)} == {199}
    assert [path.read_bytes() for path in list_cache_files()] == [host.files["census.zip"]]


@pytest.mark.parametrize(
    "fault", [{"files": {}}, {"files": {"census.zip": b"junk"}}, {"max_bytes": 99}]
)
def test_failed_download_leaves_no_cache_file(host, fault):
    vars(host).update(fault)
    with pytest.raises(InputError, match=f"{host.url}/census.zip.*dataset.path=FILE"):
        census.load_dataset(make_config(*ROWS).dataset)
    assert list_cache_files() == []


@pytest.mark.reference
@pytest.mark.parametrize("name", ["census.txt", "census.zip"])
def test_real_census_rows_match_numpy(reference, name):
    source = reference / "tables/census_first_199_rows.csv"
    Path(name).write_bytes(
        create_archive(source.read_text()) if "zip" in name else source.read_bytes()
    )
    dataset = census.load_dataset(make_config(*ROWS, f"dataset.path={name}").dataset)
    frame = np.genfromtxt(source, delimiter=",", names=True)
    expected = np.column_stack([frame[n] for n in frame.dtype.names if n not in ("caseid", "iSex")])
    inputs = dataset.encode_inputs(SPLIT)
    np.testing.assert_array_equal(inputs.numbers, expected)
    np.testing.assert_array_equal(dataset.targets, frame["iSex"])
    assert (inputs.numbers / inputs.divisor)[:120].max() == 1
    with pytest.raises(InputError, match="199 rows"):
        make_cell("dataset=census", f"dataset.path={name}")


def test_embedded_mnist_has_expected_checksums():
    hashes = [
        hashlib.sha256(gzip.decompress((MNIST / n).read_bytes())).hexdigest()
        for n in images.FILE_NAMES
    ]
    assert [value[:16] for value in hashes] == ["ba891046e6505d7a", "65a50cbbf4e906d7"]


def test_fashion_mnist_downloads_or_reads_directory(host, monkeypatch):
    """MNIST's files, which have the same names and format, stand in for it."""
    host.files = {name: (MNIST / name).read_bytes() for name in images.FILE_NAMES}
    monkeypatch.setattr(images, "FASHION_URL", f"{host.url}/")
    monkeypatch.setattr(
        images, "FASHION_SHA256", [hashlib.sha256(b).hexdigest() for b in host.files.values()]
    )
    for name, body in host.files.items():
        Path(name.removesuffix(".gz")).write_bytes(gzip.decompress(body))
    for path_override in ([], ["dataset.path=."]):
        dataset = images.load_dataset(
            make_config("dataset=fashion_mnist", *SMALL_MNIST, *path_override).dataset
        )
        assert dataset.encode_inputs(None).shape == (1, 28, 28) and dataset.targets[
            :4
        ].tolist() == [
            5,
            0,
            4,
            1,
        ]
    assert host.requests == 2
    Path("train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\1\0short")
    with pytest.raises(InputError, match="not a valid IDX file"):
        images.load_dataset(make_config("dataset=fashion_mnist", "dataset.path=.").dataset)


def test_each_dataset_uses_separate_path_and_title(train):
    Path("other").mkdir()
    for name, header in zip(images.FILE_NAMES, (16, 8), strict=True):
        raw = gzip.decompress((MNIST / name).read_bytes())
        body = raw[header:] if header == 16 else raw[: header - 1 : -1]
        Path("other", name.removesuffix(".gz")).write_bytes(raw[:header] + body)
    train(*SMALL_MNIST, "networks=2", "study=alone")
    for study, key in (("a", "dataset.path"), ("b", "paths.fashion_mnist")):
        train(
            "-m",
            "dataset=mnist,fashion_mnist",
            f"{key}=other",
            *SMALL_MNIST,
            "networks=2",
            f"study={study}",
        )
        cells = read_study(study)
        assert sorted(cells) == ["images in other relu he", "mnist relu he"]
        expected = read_study("alone")["mnist relu he"].scores["amse"]
        assert cells["mnist relu he"].scores["amse"] == pytest.approx(expected)
