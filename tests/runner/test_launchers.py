import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
from subprocesses import start_script, wait_for_exit
from support import (
    RINGS,
    SHORT_TRAINING,
    SMALL_MNIST,
    TRAIN_COMPOSER,
    make_cell,
    read_study,
)

from initlab.config.request import LauncherConfig, parse_request
from initlab.runner import launchers
from initlab.runner.jobs import Job
from initlab.runner.remote import RemoteJob
from initlab.storage.study import Study


def write_init(name, body):
    Path("conf/init").mkdir(parents=True, exist_ok=True)
    Path(f"conf/init/{name}.yaml").write_text(f"_target_: {name}.fill\n")
    Path(f"conf/{name}.py").write_text(
        f"import os, torch\ndef fill(t):\n    {body}\n    t.normal_()\n"
    )


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local", "ray"])
def test_launcher_reproduces_local_results_and_survives_killed_task(train, launcher, monkeypatch):
    if launcher == "ray":
        if not os.environ.get("INITLAB_TEST_RAY"):  # Ray looks for cloud metadata hosts
            pytest.skip("set INITLAB_TEST_RAY=1, with the ray extra and no network")
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
    write_init("killed", "if torch.initial_seed() > 9: os.kill(os.getpid(), 9)")
    sweep = (*RINGS, "trainer.max_steps=20", "dataset.folds=2", "model.dropout=0.1", "networks=3")
    launcher_overrides = (f"launcher={launcher}", "study=remote", "-cd", "conf")
    out, err = wait_for_exit(
        start_script("-m", "init=killed,he,lsuv", *sweep, *launcher_overrides), status=1
    )
    assert (
        out.count("median test loss") == 2
        and "1 of 3 cells failed" in err
        and "relu killed: " in err
    )
    train("-m", "init=he,lsuv", *sweep, "study=local")
    assert len(read_study("remote")) == 2
    for name, cell in read_study("local").items():
        assert read_study("remote")[name].scores["amse"] == pytest.approx(
            cell.scores["amse"], rel=1e-5
        )
    assert sorted(path.name for path in Path().iterdir()) == ["conf", "results"]


def test_long_launcher_error_keeps_its_cause():
    error = RuntimeError("Traceback: " + "frame\n" * 500 + "MemoryError: the cause")
    assert launchers._summarize_error(error).endswith("MemoryError: the cause")


def test_remote_job_does_not_contain_dataset():
    cell = make_cell()
    assert (
        len(pickle.dumps(RemoteJob.from_job(Job(cell, range(2)), Study("results", "s"), {})))
        < 10_000
    )


def test_remote_job_without_shared_disk_returns_record():
    cell = make_cell(*SMALL_MNIST, "networks=2")
    record = RemoteJob.from_job(Job(cell, range(2)), Study("another machine", "s"), {})()
    assert record.network_indices.tolist() == [0, 1] and not list(Path().iterdir())


def test_remote_job_rejects_changed_data_or_code(flowers):
    stds = [0.1]
    Path("t.csv").write_text("\n".join(flowers))
    table_overrides = "dataset=table", "dataset.path=t.csv", "dataset.target=kind", *SHORT_TRAINING
    cell = make_cell(*table_overrides, init__target=lambda t: t.normal_(0, stds[0]))
    task = RemoteJob.from_job(Job(cell, range(2)), Study("results", "s"), {})
    assert task().settings == cell.settings
    stds[0] = 0.2
    assert "has changed" in task().message
    stds[0] = 0.1
    Path("t.csv").write_text("\n".join(flowers[:-1]))
    assert "has changed" in task().message


def test_joblib_starts_one_worker_for_each_gpu(monkeypatch):
    def get_worker_identity():
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    get_worker_identity.config = SimpleNamespace(trainer=SimpleNamespace(accelerator="auto"))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    config = LauncherConfig("JoblibLauncher", {"n_jobs": -1}, None, {})
    workers = {
        identity for _, identity in launchers.launch_with_joblib(config, [get_worker_identity] * 9)
    }
    assert sorted(gpu_id for _, gpu_id in workers) == ["4", "6", "7"]


def test_submitit_local_keeps_gpus_visible_and_has_no_timeout(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr("initlab.runner.slurm.launch_with_submitit", lambda _, tasks: tasks)
    config = parse_request(TRAIN_COMPOSER, ["launcher=submitit_local"], True).launcher
    task = RemoteJob.from_job(Job(make_cell(), range(2)), Study("results", "s"), {})
    tasks = launchers.launch_with_submitit(config, [task] * 3)
    assert [task.environment["CUDA_VISIBLE_DEVICES"] for task in tasks] == ["4", "6", "4"]
    assert config.parameters["timeout_min"] >= 30 * 24 * 60
