"""`launcher=slurm` against `fake_slurm`."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from subprocesses import start_script, wait_for_exit, wait_until
from support import RINGS, SMALL_MNIST, read_study

from initlab.runner import slurm
from initlab.storage.study import read_record

SWEEP = (*SMALL_MNIST, "networks=2", "launcher=slurm", "study=s")
SLOW_INITIALIZER = """
import os, time, torch
def fill(model):
    if "SLURM_JOB_ID" in os.environ and torch.initial_seed() > 9:
        time.sleep(0 if os.path.exists("fast") else 2)
    torch.nn.init.normal_(model[1].weight)
"""


@pytest.fixture(autouse=True)
def fake_cluster(monkeypatch):
    Path("slurm/bin").mkdir(parents=True)
    for name in ("sbatch", "srun", "sacct", "scontrol", "squeue", "scancel"):
        script = Path(__file__).with_name("fake_slurm.py")
        path = Path("slurm/bin", name)
        path.write_text(f'#!/bin/sh\nexec {sys.executable} {script} {name} "$@"\n')
        path.chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path('slurm/bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(slurm, "MAX_ACCOUNTING_INTERVAL_SECONDS", 0.3)
    monkeypatch.setattr(slurm, "RESULT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(slurm, "LOST_TIMEOUT_SECONDS", 1)


def wait_for_file(pattern):
    wait_until(lambda: [p for p in Path().glob(pattern) if p.read_text()], timeout_seconds=120)
    return next(Path().glob(pattern))


def write_initializer(source):
    Path("conf/init").mkdir(parents=True)
    Path("conf/init/own.yaml").write_text("_target_: own_init.fill\n")
    Path("conf/own_init.py").write_text(source)
    sys.modules.pop("own_init", None)


def test_sweep_needs_no_multirun_flag_and_limits_array_size(train, monkeypatch):
    monkeypatch.setattr(slurm, "MAX_ARRAY_SIZE", 2)
    sweep = *SWEEP, "hydra.launcher.partition=short", "hydra.launcher.mem_per_cpu=2G"
    assert "Device" not in train(*sweep).out
    train("-m", "init=he,nox,xavier,lecun", *sweep)
    assert Path("slurm/submissions").read_text() == "1 short\n2 short\n1 short\n"
    assert len(read_study("s")) == 4


def test_task_that_times_out_is_requeued_and_resumes(train):
    def send_timeout_signals():
        wait_for_file("results/s/cells/*.json")
        Path("fast").touch()
        process_id = int(wait_for_file("slurm/*.pid").read_text())
        for signal_number in (signal.SIGTERM, signal.SIGUSR2):
            os.kill(process_id, signal_number)

    write_initializer(SLOW_INITIALIZER)
    sweep = *RINGS, "init=own", "model.dropout=0.1", "trainer.max_steps=5", "optimizer.lr=0.1"
    sweep += "networks=8", "-cd", "conf"
    with ThreadPoolExecutor() as threads:
        future = threads.submit(send_timeout_signals)
        # submitit treats a signal within ten minutes of the limit as a timeout.
        out = train(*sweep, "study=s", "launcher=slurm", "hydra.launcher.timeout_min=5").out
        future.result()
    assert "timed-out" in wait_for_file("results/s/jobs/*/*.err").read_text()
    assert "/8" in out
    train(*sweep, "study=local")
    (expected,), (actual,) = read_study("local").values(), read_study("s").values()
    assert actual.scores["amse"] == pytest.approx(expected.scores["amse"], rel=1e-5)
    assert actual.looks == expected.looks
    index_lists = [
        read_record(p).network_indices.tolist() for p in Path().glob("results/s/cells/*")
    ]
    assert len(index_lists) > 1 and sum(map(len, index_lists)) == 8


def test_suspended_task_finishes(train):
    def suspend_task():
        process_id = int(wait_for_file("slurm/*.pid").read_text())
        os.kill(process_id, signal.SIGSTOP)
        wait_for_file("slurm/*.state").write_text("SUSPENDED")
        time.sleep(3)
        os.kill(process_id, signal.SIGCONT)

    with ThreadPoolExecutor() as threads:
        future = threads.submit(suspend_task)
        train(*SWEEP)
        future.result()
    assert len(read_study("s")) == 1


@pytest.mark.parametrize("state", ["PREEMPTED", "UNKNOWN", "OUT_OF_MEMORY"])
def test_task_that_is_gone_does_not_hang_the_sweep(train, state):
    Path("slurm/hold").touch()
    with ThreadPoolExecutor() as threads:
        threads.submit(lambda: wait_for_file("slurm/*.state").write_text(state))
        assert f"without a result, in the state {state}" in train(*SWEEP, fails=True).err


def test_failed_task_shows_its_cause_and_its_log(train):
    write_initializer(
        "import os, sys\ndef fill(t):\n    t.normal_()\n    if 'SLURM_JOB_ID' in os.environ:\n"
        "        print('noise\\n' * 500 + 'libcudnn.so is missing', file=sys.stderr)\n"
        "        os._exit(3)\n"
    )
    err = train(*SWEEP, "init=own", "-cd", "conf", fails=True).err
    assert "libcudnn.so is missing" in err
    assert Path(err.partition("Its log is ")[2].splitlines()[0]).is_file()


def test_interrupt_cancels_queued_tasks():
    Path("slurm/hold").touch()
    process = start_script("-m", "init=he,nox", *SWEEP)
    wait_until(lambda: len(list(Path().glob("results/s/jobs/*_*/*_submitted.pkl"))) == 2)
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    wait_for_exit(process, status=130)
    assert [path.read_text() for path in Path().glob("slurm/*.state")] == ["CANCELLED by 0"] * 2
