import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from support import create_command_runner
from threadpoolctl import threadpool_limits

from initlab.cli import main as cli

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# pytest-xdist already uses every core, so library threads would only contend for them.
torch.set_num_threads(1)
threadpool_limits(1)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, tmp_path_factory, monkeypatch):
    """Use temporary working and home directories, no W&B account, and only loopback hosts."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("INITLAB_CACHE", str(home / "cache"))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp() / "matplotlib"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reference():
    if not os.environ.get("INITLAB_REFERENCE_DIR"):
        pytest.skip("INITLAB_REFERENCE_DIR is not set")
    return Path(os.environ["INITLAB_REFERENCE_DIR"])


@pytest.fixture
def train(monkeypatch, capfd):
    return create_command_runner(cli.run_training, "initlab-train", monkeypatch, capfd)


@pytest.fixture
def analyze(monkeypatch, capfd):
    return create_command_runner(cli.run_analysis, "initlab-analyze", monkeypatch, capfd)


@pytest.fixture
def flowers():
    """The lines of a 150-row table with an ID column, sorted by three separable classes."""
    rng = np.random.default_rng(0)
    lines = ["id,length,width,soil,kind"]
    for row in range(150):
        kind = row // 50
        length, width = rng.normal([5 + 2 * kind, 30 - 9 * (kind == 1)], [0.4, 2])
        soil = rng.choice(["clay", "sand", "peat"])
        lines.append(f"{row + 1},{length:.2f},{width:.1f},{soil},{('red', 'blue', 'pink')[kind]}")
    return lines
