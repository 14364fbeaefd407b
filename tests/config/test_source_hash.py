"""The source hash changes with anything that the code can reach, and with nothing else."""

import sys
from pathlib import Path

import pytest

from initlab.config.source_hash import compute_source_hash, is_library_path

SOURCE = """
import functools, threading, torch
RATE = 0.5
TABLE = {"names": {"a", "b"}, "weights": torch.ones(3), "lock": threading.Lock()}

@functools.cache
def get_width():
    return 16

class Block(torch.nn.Module):
    depth = 2

    @staticmethod
    def scale(x):
        return x * RATE

    @property
    def size(self):
        return [get_width() for _ in range(3)]

@torch.no_grad()
def evaluate(threshold=0.25):
    return torch.nn.ReLU()

def train(model):
    import local_helpers
    return Block(), TABLE, evaluate(), train
"""


def hash_source(source, helper_source="STEPS = 1"):
    Path("local_helpers.py").write_text(helper_source)
    sys.modules.pop("local_helpers", None)
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return compute_source_hash(namespace["train"])


@pytest.fixture(autouse=True)
def import_from_working_directory(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.5", "0.6"),
        ('"b"', '"c"'),
        ("ones(3)", "zeros(3)"),
        ("16", "17"),
        ("depth = 2", "depth = 3"),
        ("x * RATE", "x / RATE"),
        ("range(3)", "range(4)"),
        ("0.25", "0.35"),
        ("ReLU", "ReLU6"),
    ],
)
def test_edit_changes_hash(old, new):
    assert hash_source(SOURCE.replace(old, new)) != hash_source(SOURCE)


def test_comment_keeps_hash_and_imported_module_changes_it():
    expected = hash_source(SOURCE)
    assert hash_source("# A comment.\nUNUSED = 1\n" + SOURCE) == expected
    assert hash_source(SOURCE, "STEPS = 2") != expected


def test_path_stands_for_file_contents():
    hashes = set()
    for text in ("first", "second"):
        Path("data.txt").write_text(text)
        hashes.add(compute_source_hash({"path": "data.txt"}, reads_files=True))
    assert len(hashes) == 2


def test_set_whose_element_refers_to_it_is_hashed():
    def create_registry(scale):
        registry = set()
        registry.add(lambda: scale * len(registry))
        return registry

    first, same, other = (compute_source_hash(create_registry(scale)) for scale in (1, 1, 2))
    assert first == same != other


def test_package_of_another_environment_is_a_library():
    assert is_library_path("/opt/modules/torch/lib/python3.11/site-packages/torch/__init__.py")
    assert not is_library_path("/opt/project/model.py")
