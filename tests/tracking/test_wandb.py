import errno
import json
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fake_server import MAX_SUMMARY_BYTES, FakeWandbHandler
from subprocesses import start_script, wait_for_exit
from support import (
    RINGS,
    ROOT,
    SHORT_TRAINING,
    SMALL_MNIST,
    make_config,
    make_results,
    read_study,
    serve_http,
)

from initlab.config.validation import MAX_NETWORKS
from initlab.core.config import WandbConfig
from initlab.storage.study import Study
from initlab.tracking.contents import MAX_LOGGED_NETWORKS
from initlab.tracking.summary import serialize_summary
from initlab.tracking.tracker import Tracker

SWEEP = (
    "-m",
    "init=he,nox",
    "optimizer.lr=0.045,1e9",
    "model=standard",
    "model.output=linear",
    *SMALL_MNIST,
    "study=s",
)


@pytest.fixture
def server(monkeypatch):
    with serve_http(FakeWandbHandler) as server:
        vars(server).update(
            runs={}, operations=[], uploads=[], bodies=[], deleted=set(), lists=None, fault=None
        )
        vars(server).update(listing_lag=0, rate_limit=0)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        yield server


def run_analysis(*arguments, status=0):
    """Use a separate process, because the client caches its login."""
    return wait_for_exit(start_script(*arguments, script="scripts/analyze.py"), status)


def test_run_contains_every_network_and_round_trips(server, train, analyze):
    train(*SWEEP, "networks=5", "wandb.project=mine")
    assert (
        f"uploaded to {server.url}/lab/mine/groups/s\n"
        in train(*SWEEP, "networks=40", "wandb.project=mine").out
    )
    assert len(server.runs) == 8
    name = "mnist relu he optimizer.lr=0.045"
    results = read_study("s")[name]
    run = [run for run in server.runs.values() if run["displayName"] == name][-1]
    rows, summary = list(run["rows"].values()), json.loads(run["summaryMetrics"])
    assert (run["groupName"], run["project"], run["state"]) == ("s", "mine", "finished")
    assert json.loads(run["config"])["optimizer"]["value"]["lr"] == 0.045
    assert (
        [row["test/amse"] for row in rows if "network" in row]
        == summary["amse"]
        == results.scores["amse"].tolist()
    )
    assert [
        row["train/loss"] for row in rows if "update" in row
    ] == results.training.train_curve.quartiles[1].tolist()
    assert sum("layers/dead_after" in row for row in rows) == 3 and summary["test/amse"] == summary[
        "median_amse"
    ] == results.compute_median("amse")

    # Add pages of runs from another group, a crashed run, and a duplicate.
    for i in range(120):
        server.runs[f"x{i}"] = run | {
            "id": f"x{i}",
            "name": f"x{i}",
            "groupName": "theirs",
            "summaryMetrics": run["summaryMetrics"].replace("0.045", "0.5"),
        }
    server.runs["c"] = run | {"id": "c", "name": "c", "state": "crashed", "summaryMetrics": "{}"}
    server.runs["r"] = run | {"id": "r", "name": "r"}
    server.operations.clear()
    server.lists = "emptied"
    out = run_analysis(
        "source=wandb", "study=s", "wandb.project=mine", "out=remote", "report=false"
    ).out
    assert "(crashed) is incomplete" in out and len(server.operations) <= 6
    analyze("out=local", "report=false")
    for file in ("networks.csv", "summary.csv", "comparisons.csv"):
        assert Path("remote", file).read_text() == Path("local", file).read_text()
    assert ",inf," in Path("remote/networks.csv").read_text()


@pytest.mark.parametrize("fault", ["unreachable", "slow", 500, 401])
def test_outage_loses_nothing_and_printed_command_uploads_once(server, train, fault, monkeypatch):
    server.fault = fault
    with monkeypatch.context() as patch:
        if fault == "unreachable":
            patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        out = train("-m", "init=he,nox", *SMALL_MNIST, "study=my study", "networks=3").out
    assert "2 of 2 runs not uploaded" in out and len(read_study("my study")) == 2
    server.fault = None
    command = shlex.split(out.partition("To upload: ")[2].splitlines()[0])
    for extra_flags in ([], ["--no-skip-synced"]):
        subprocess.run(command + extra_flags, check=True, capture_output=True)
    assert [
        sum("network" in row for row in run["rows"].values()) for run in server.runs.values()
    ] == [3, 3]


def test_rerun_uploads_only_offline_runs(server, train):
    assert "offline. To upload" in train(*SWEEP, "networks=2", "wandb.mode=offline").out
    assert server.operations == []
    train(*SWEEP, "networks=2")
    server.operations.clear()
    train(*SWEEP, "networks=2")
    assert len(server.runs) == 4 and "UpsertBucket" not in server.operations


@pytest.mark.parametrize(
    ("fault", "message"),
    [(None, "no finished initlab runs"), (401, "cannot read"), (500, "cannot read")],
)
def test_empty_or_rejected_download_raises_error(server, fault, message):
    server.fault = fault
    assert message in run_analysis("source=wandb", "study=s", status=1).err


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_stored_mode_under_wandb_dir_prevents_every_request(server, train, monkeypatch, mode):
    Path("elsewhere/wandb").mkdir(parents=True)
    Path("elsewhere/wandb/settings").write_text(f"[default]\nmode = {mode}\n")
    monkeypatch.setenv("WANDB_DIR", str(Path("elsewhere").absolute()))
    out = train(*SMALL_MNIST, "networks=2").out
    assert ("W&B:     offline" in out) == (mode == "offline") and not server.bodies
    assert bool(list(Path().glob("results/*/wandb/offline-run-*"))) == (mode == "offline")


@pytest.mark.parametrize(
    ("mode", "expected_mode"), [("dryrun", "offline"), ("run", "online"), ("shared", "online")]
)
def test_every_mode_of_the_client_is_accepted(monkeypatch, mode, expected_mode):
    monkeypatch.setenv("WANDB_MODE", mode)
    assert make_config().wandb.mode == expected_mode


def test_metrics_of_a_moved_study_arrive_when_storage_is_full(server, train, analyze):
    sweep = "-m", "init=he,nox", *RINGS, "trainer.max_steps=20", "networks=3", "study=s"
    train(*sweep, "wandb.mode=offline")
    Path("results").rename("moved")
    server.fault = "storage"
    command = [sys.executable, "-m", "wandb", "sync", "moved/s/wandb"]
    subprocess.run(command, capture_output=True, timeout=120)
    assert "CreateArtifact" not in server.operations
    run_analysis("source=wandb", "study=s", "out=remote", "report=false")
    analyze("results_dir=moved", "out=local", "report=false")
    for file in ("networks.csv", "summary.csv", "comparisons.csv"):
        assert Path("remote", file).read_text() == Path("local", file).read_text()


@pytest.mark.parametrize("delay_name", ["listing_lag", "rate_limit"])
def test_slow_server_gets_one_run_for_each_cell(server, train, delay_name):
    setattr(server, delay_name, 20)
    assert "W&B:     uploaded" in train("-m", "init=he,nox", *SMALL_MNIST, "networks=2").out
    assert [run["state"] for run in server.runs.values()] == ["finished"] * 2


def test_summary_of_the_largest_cell_is_within_the_limit(train):
    train(*RINGS, "trainer.max_steps=20", "init.gain=auto", "networks=2", "study=s")
    (cell,) = read_study("s").values()
    values = np.random.default_rng(0).random(MAX_NETWORKS)
    cell = replace(
        cell,
        network_indices=np.arange(MAX_NETWORKS),
        scores=dict.fromkeys(cell.scores, values),
        hyperparameters={k: np.resize(v, MAX_NETWORKS) for k, v in cell.hyperparameters.items()},
        training=replace(cell.training, searches=cell.training.searches * (MAX_NETWORKS // 2)),
    )
    lists = [values[:MAX_LOGGED_NETWORKS].tolist()] * 4
    assert len(json.dumps([serialize_summary(cell), lists])) < MAX_SUMMARY_BYTES


USER_LOGGING_SCRIPT = """
import sys, torch, wandb, initlab
from pytorch_lightning.loggers import WandbLogger

def train_model(model, seed):
    if sys.argv[1] == "outer":
        wandb.log({"own_seed": seed})
    else:
        logger = WandbLogger(name="own", project="own")
        logger.log_metrics({"own_seed": seed})
        logger.experiment.finish()
    return model.weight.std()

if sys.argv[1] == "outer":
    wandb.init(name="own", project="own")
initlab.compare(
    "he", model=lambda: torch.nn.Linear(4, 4), train_fn=train_model, batch=torch.ones(1, 4),
    settings={"networks": 2},
)
wandb.finish()
"""


@pytest.mark.parametrize("scope", ["outer", "inner"])
def test_users_own_runs_keep_working(server, scope):
    Path("script.py").write_text(USER_LOGGING_SCRIPT)
    wait_for_exit(start_script(scope, script=Path("script.py").absolute()))
    own_runs = [run for run in server.runs.values() if run["displayName"] == "own"]
    rows = [row for run in own_runs for row in run["rows"].values()]
    assert sorted(row["own_seed"] for row in rows) == [0, 1]
    assert len(server.runs) == len(own_runs) + 1


def test_download_requires_login():
    assert "wandb login" in run_analysis("source=wandb", "study=s", status=1).err


def test_publish_logs_figures_and_tables(server, train):
    train("-m", "init=he,nox", *SMALL_MNIST, "study=s", "networks=3", "wandb.mode=disabled")
    assert "uploaded" in run_analysis("publish=true").out
    (run,) = server.runs.values()
    assert (run["groupName"], run["jobType"]) == ("s", "analysis")
    uploads = " ".join(server.uploads)
    assert "media/images/boxplots" in uploads and "media/table/comparisons" in uploads
    assert [path.name for path in Path().iterdir()] == ["results"]


def test_run_truncated_by_full_disk_is_removed(train, monkeypatch):
    from initlab.tracking.runs import OfflineRuns

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train(*SMALL_MNIST, "study=s", "networks=2")
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    runs = OfflineRuns(Path("results/s"), WandbConfig("offline", "initlab", None))
    with pytest.raises(OSError, match="No space"):
        runs.write_run(
            runs.create_cell_spec("cell", [str(path) for path in Path("results/s/cells").iterdir()])
        )
    assert not list(Path("results/s/wandb").glob("offline-run-*"))


def test_rejected_rows_are_reported_and_resent(server, train):
    server.fault = "rows"
    out = train(*SMALL_MNIST, "study=s", "networks=2").out
    assert "1 of 1 run not uploaded" in out and "storage quota exceeded" in out
    server.fault = None
    assert "W&B:     uploaded" in train(*SMALL_MNIST, "study=s", "networks=2").out
    (run,) = server.runs.values()
    assert sum("network" in row for row in run["rows"].values()) == 2


@pytest.mark.parametrize("has_sync_marker", [True, False])
def test_deleted_run_is_uploaded_again(server, train, has_sync_marker):
    train(*SMALL_MNIST, "study=s", "networks=2")
    server.deleted.add(server.runs.popitem()[0])
    for marker in [] if has_sync_marker else Path().rglob("*.synced"):
        marker.unlink()
    assert "W&B:     uploaded" in train(*SMALL_MNIST, "study=s", "networks=2").out
    assert len(server.runs) == 1


def test_runs_contain_no_private_data_and_ignore_agent_variables(server, train, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "agents")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    train(
        "-m", "init=he,nox", *RINGS, *SHORT_TRAINING, "networks=2", f"results_dir='{Path.cwd()}/r'"
    )
    assert len(server.runs) == 2 and "agents" not in server.runs
    sent = b" ".join(server.bodies).decode(errors="replace")
    assert "rings.csv" in sent and "validation/loss" in sent
    for secret in (str(ROOT), str(Path.cwd()), f'"{socket.gethostname()}"', "numeric: x", "outer"):
        assert secret not in sent
    results_table = json.loads(
        next(body for body in server.bodies if body.startswith(b'{"columns"'))
    )
    assert (
        results_table["columns"][2:5] == ["init", "network", "amse"]
        and len(results_table["data"]) == 2
    )


def test_cell_is_uploaded_during_sweep(server, train):
    train("-m", "init=he,nox", *SMALL_MNIST, "study=s", "networks=2", "wandb.mode=disabled")
    with Tracker(Path("results/s"), WandbConfig("online", "initlab", None)) as tracker:
        for count, paths in enumerate(Study("results", "s").list_record_paths().values(), 1):
            tracker.log_cell("cell", paths)
            deadline = time.monotonic() + 90  # Prevents a hang if the upload never happens.
            while sum(run["state"] == "finished" for run in list(server.runs.values())) < count:
                assert time.monotonic() < deadline
                time.sleep(0.1)


def add_run(server, name, summary, rows=()):
    run = {
        "id": name,
        "name": name,
        "groupName": "s",
        "state": "finished",
        "rows": dict(enumerate(rows)),
    }
    server.runs[name] = run | {"summaryMetrics": json.dumps(summary)}


def test_large_cell_round_trips_in_chunks_under_1_mb(server):
    amse = np.random.default_rng(0).random(100_000)
    summary = serialize_summary(make_results("he", amse))
    assert max(map(len, summary.values())) < 10**6
    add_run(server, "big", summary)
    run_analysis("source=wandb", "study=s", "out=out", "report=false")
    assert (
        np.loadtxt("out/networks.csv", delimiter=",", skiprows=1, usecols=4).tolist()
        == amse.tolist()
    )


@pytest.mark.parametrize("lists", [None, "wrapped", "emptied"])
def test_format_1_runs_are_readable(server, lists):
    server.lists = lists
    settings = {"dataset": "mnist", "activation": "relu", "init": "he"}
    header = json.dumps({"format": 1, "settings": settings, "details": {}})
    scores = {"networks": [0, 1], "amse": [0.5, "Infinity"], "accuracy": [0.9, 0]}
    rows = [
        {"_step": n, "network": n, "test/amse": a, "test/accuracy": b}
        for n, a, b in zip(*scores.values(), strict=True)
    ]
    add_run(server, "old", scores | {"initlab": header}, rows)
    run_analysis("source=wandb", "study=s", "out=out", "report=false")
    assert Path("out/networks.csv").read_text().splitlines()[1:] == [
        "mnist,relu,he,0,0.5,0.9,False,0.5",
        "mnist,relu,he,1,inf,0.0,True,inf",
    ]
