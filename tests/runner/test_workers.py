"""Worker processes: how they start, what they receive, and their limits."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from subprocesses import start_script, wait_for_exit

import initlab
from initlab.core import processes, resources

THREADED_SCRIPT = """
import os, sys
from sklearn.cluster import KMeans  # Before torch, so that it loads its own OpenMP.
import jax, numpy as np, torch, initlab

points = np.random.default_rng(0).normal(size=(2_000, 3))

def compute_scale():
    centers = KMeans(4, n_init=1, random_state=0).fit(points).cluster_centers_
    return float(jax.jit(lambda x: jax.numpy.abs(x).mean())(centers))

class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

def fill(weight):
    torch.save(Network(), f"worker_{os.getpid()}")
    weight.normal_(0, compute_scale())

compute_scale()
initlab.compare(
    fill, (points, points[:, 0] > 0), model=Network,
    settings={"networks": 4, "trainer.max_steps": 5, "optimizer.lr": 0.1},
)
"""


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(resources, "get_worker_count", lambda: 2)


def compare_function(train_fn):
    return initlab.compare(
        "he",
        model=lambda: torch.nn.Linear(4, 4),
        train_fn=train_fn,
        batch=torch.ones(1, 4),
        settings={"networks": 2},
    ).networks


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_initializer_can_use_openmp_and_jax_after_the_caller_did(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    Path("script.py").write_text(THREADED_SCRIPT)
    wait_for_exit(start_script(script=Path("script.py").absolute(), new_interpreter=True))
    assert len(list(Path().glob("worker_*"))) == 3


def test_spawned_workers_run_a_closure(monkeypatch):
    monkeypatch.setattr(processes, "CLEAN_START_METHOD", "spawn")
    offset = torch.ones(2)
    networks = compare_function(lambda model: {"val_loss": offset.sum(), "pid": os.getpid()})
    assert networks.val_loss.tolist() == [2, 2] and len({*networks.pid, os.getpid()}) == 3


def test_code_that_cannot_be_pickled_trains_in_this_process(capsys):
    lock = threading.Lock()
    networks = compare_function(lambda model: {"val_loss": lock.locked(), "pid": os.getpid()})
    assert set(networks.pid) == {os.getpid()} and "cannot pickle" in capsys.readouterr().err


def test_changed_module_global_is_never_replaced_by_its_imported_value(monkeypatch, capsys):
    Path("own_training.py").write_text("LOSS = 1.0\ndef train_model(model):\n    return LOSS\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "own_training", raising=False)
    import own_training

    assert compare_function(own_training.train_model).val_loss.tolist() == [1, 1]
    assert "one process" not in capsys.readouterr().err
    own_training.LOSS = 2.0
    assert compare_function(own_training.train_model).val_loss.tolist() == [2, 2]
    assert "one process" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [
        ("0::/job/step", "job/memory.max"),
        ("0::/", "memory.max"),
        ("3:cpu:/\n4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_memory_limit_is_that_of_the_control_group(monkeypatch, membership, limit_path):
    Path("membership").write_text(membership)
    for path, text in (("job/step/memory.max", "max\n"), (limit_path, "123456789\n")):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", Path.cwd())
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_PATH", Path("membership"))
    assert resources.get_memory_limit() == 123456789
    assert set(compare_function(lambda model: {"val_loss": 1, "pid": os.getpid()}).pid) == {
        os.getpid()
    }
