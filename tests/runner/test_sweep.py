import errno
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
from subprocesses import start_script, wait_for_exit
from support import (
    SHORT_TRAINING,
    SMALL_MNIST,
    read_csv,
    read_study,
)

from initlab.runner.trials import TrialRunner

LONG_SWEEP = ("-m", "init=he,nox", "activation=relu,swish,tanh", "networks=12")


def test_rerun_trains_only_missing_networks(train):
    train(*SMALL_MNIST, "study=s", "activation=swish", "networks=20")
    out = train("-m", *SMALL_MNIST, "study=s", "activation=swish", "init=he,nox", "networks=50").out
    assert "training 80 networks" in out and "skipping 20" in out
    files = {path: path.stat().st_mtime_ns for path in Path("results/s/cells").iterdir()}
    assert (
        "(skipped: stored)" in train(*SMALL_MNIST, "study=s", "activation=swish", "networks=30").out
    )
    assert files == {path: path.stat().st_mtime_ns for path in Path("results/s/cells").iterdir()}

    train(*SMALL_MNIST, "study=fresh", "activation=swish", "networks=50")
    extended, fresh = (read_study(study)["mnist swish he"] for study in ("s", "fresh"))
    assert extended.scores["amse"] == pytest.approx(fresh.scores["amse"], rel=1e-5)
    actual, expected = extended.training, fresh.training
    np.testing.assert_allclose(
        actual.train_curve.quartiles, expected.train_curve.quartiles, rtol=1e-3
    )
    for name in ("spread", "gradient"):
        np.testing.assert_allclose(
            actual.layer_statistics[name], expected.layer_statistics[name], rtol=1e-3
        )


def test_rewritten_data_file_is_retrained(train, analyze, flowers):
    """The process, file size and modification time are equal. Only the contents differ."""
    labels = np.random.default_rng(0).permutation([line.rpartition(",")[2] for line in flowers[1:]])
    noise = [
        flowers[0],
        *(f"{a.rpartition(',')[0]},{b}" for a, b in zip(flowers[1:], labels, strict=True)),
    ]
    for lines in (flowers, noise):
        Path("t.csv").write_text("\n".join(lines))
        os.utime("t.csv", (0, 0))
        table_overrides = "dataset=table", "dataset.path=t.csv", "dataset.target=kind"
        assert "skip" not in train(*table_overrides, *SHORT_TRAINING, "study=s", "networks=2").out
    analyze("report=false")
    rows = read_csv("results/s/report/summary.csv")
    low, high = sorted(float(row["accuracy"]) for row in rows)
    assert len({row["dataset.file"] for row in rows}) == 2 and low < 0.6 and high > 0.9


def write_failing_init():
    Path("conf/init").mkdir(parents=True)
    Path("conf/init/bad.yaml").write_text("_target_: bad.fill\n")
    Path("bad.py").write_text("def fill(tensor): raise RuntimeError('test failure')\n")


def test_failing_cells_do_not_stop_other_cells(train, analyze):
    write_failing_init()
    out, err = train(
        "-m",
        "init=he,bad,nox",
        "activation=relu,tanh",
        *SMALL_MNIST,
        "study=s",
        "-cd",
        "conf",
        fails=True,
    )
    assert out.count("FAILED") == 2 and out.index("test failure") < out.index("tanh he")
    assert "2 of 6 cells failed" in err and "mnist relu bad; mnist tanh bad: RuntimeError" in err
    assert len(read_study("s")) == 4
    assert "missing from mnist relu bad (0 of 20)" in analyze("report=false").out


def test_unavailable_dataset_fails_only_its_cells(train, monkeypatch):
    monkeypatch.setattr("initlab.data.census.URL", "http://127.0.0.1:9/census.zip")
    assert (
        "dataset.path=FILE"
        in train("-m", "dataset=census,mnist", *SMALL_MNIST, "study=s", fails=True).err
    )
    assert list(read_study("s")) == ["mnist relu he"]


def test_full_disk_keeps_finished_cells(train, monkeypatch):
    sweep, calls, fsync = (
        ("-m", "init=he,nox,xavier", *SMALL_MNIST, "study=s"),
        iter(range(9)),
        os.fsync,
    )

    def fail_after_two_calls(file):
        if next(calls) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_after_two_calls)
        assert "No space left" in train(*sweep, fails=True).err
    assert len(read_study("s")) == len(list(Path("results/s/cells").iterdir())) == 1
    assert "skipping 20" in train(*sweep).out
    assert len(read_study("s")) == 3


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_sweep_keeps_cells_and_resumes(train, signal_number):
    process = start_script(*LONG_SWEEP)
    study = process.stdout.readline().split()[1].rstrip(":")
    assert any("median AMSE" in line for line in process.stdout)
    process.send_signal(signal_number)
    err = wait_for_exit(
        process, status=130 if signal_number == signal.SIGINT else -signal_number
    ).err
    assert 1 <= len(read_study(study)) < 6
    resume = shlex.split(err.splitlines()[-1])[2:] if err else [*LONG_SWEEP, f"study={study}"]
    assert bool(err) == (signal_number == signal.SIGINT) and "skipping" in train(*resume).out
    assert [len(cell.scores["amse"]) for cell in read_study(study).values()] == [12] * 6


def test_concurrent_sweeps_share_a_study():
    sweeps = [
        start_script("-m", "init=he,nox", *SMALL_MNIST, "study=s", f"networks={n}") for n in (5, 8)
    ]
    for sweep in sweeps:
        wait_for_exit(sweep)
    assert [cell.network_indices.tolist() for cell in read_study("s").values()] == [
        list(range(8))
    ] * 2


def test_initializer_exception_during_training_fails_only_its_cell(train):
    Path("rarely.py").write_text(
        "import torch\ndef f(t):\n    assert torch.initial_seed() < 9, 'test failure'\n    "
        "t.normal_()"
    )
    Path("mine/init").mkdir(parents=True)
    Path("mine/init/rarely.yaml").write_text("_target_: rarely.f")
    err = train("-m", "init=he,rarely,nox", *SMALL_MNIST, "study=s", "-cd", "mine", fails=True).err
    assert "test failure" in err and sorted(read_study("s")) == ["mnist relu he", "mnist relu nox"]


@pytest.mark.parametrize("max_kill_count", [1, 99])
def test_killed_worker_loses_no_network_of_another_cell(train, monkeypatch, max_kill_count):
    sweep = "-m", "init=he,nox", "activation=relu,tanh", "networks=4", *SMALL_MNIST
    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 2)
    monkeypatch.setattr("initlab.core.processes.can_fork", lambda: True)
    train(*sweep, "study=expected")
    run_trials = TrialRunner.run_trials

    def kill_worker(runner, trial_ids):
        cells = [runner.cells_by_key[trial_id.cell_key].settings for trial_id in trial_ids]
        is_target = any((cell["init"], cell["activation"]) == ("he", "tanh") for cell in cells)
        if is_target and len(list(Path().glob("kill_*"))) < max_kill_count:
            Path(f"kill_{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return run_trials(runner, trial_ids)

    monkeypatch.setattr(TrialRunner, "run_trials", kill_worker)
    train(*sweep, "study=s", fails=max_kill_count > 1)
    expected, actual = read_study("expected"), read_study("s")
    assert expected.keys() - actual.keys() == ({"mnist tanh he"} if max_kill_count > 1 else set())
    for label, cell in actual.items():
        assert cell.scores["amse"] == pytest.approx(expected[label].scores["amse"], rel=1e-5)


def test_checkpoint_under_slurm_and_macos_metadata_are_ignored(train, analyze, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    Path("hpc_ckpt_1.ckpt").write_text("of another program")
    train(*SMALL_MNIST, "networks=2", "study=s")
    for path in Path("results/s").glob("*/[!.]*.json"):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\xff")
    assert ": 2 networks." in analyze("report=false").out


def test_killed_worker_is_reported(train, monkeypatch):
    monkeypatch.setattr("initlab.core.resources.get_worker_count", lambda: 2)
    monkeypatch.setattr("initlab.core.processes.can_fork", lambda: True)
    monkeypatch.setattr(
        "initlab.backends.builtin.train_populations", lambda *_: os.kill(os.getpid(), 9)
    )
    sweep = "-m", "activation=relu,tanh", "optimizer.lr=auto", *SMALL_MNIST
    assert "its worker was killed repeatedly" in train(*sweep, fails=True).err
