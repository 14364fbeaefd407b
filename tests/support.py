import csv
import os
import signal
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import numpy as np

from initlab.analysis.grouping import build_tables
from initlab.config.composer import Composer
from initlab.config.grid import compose_analysis_config, expand_grid
from initlab.core.labels import get_cell_labels
from initlab.core.metrics import resolve_metric
from initlab.core.results import Failure
from initlab.runner.jobs import Job
from initlab.runner.local import create_local_executor
from initlab.runner.planning import get_network_limit, plan_cells
from initlab.runner.reporter import ProgressReporter
from initlab.storage.cell_results import CellResults
from initlab.storage.study import Study

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"
SMALL_MNIST = ("dataset.train_rows=[0,1000]", "dataset.test_rows=[1000,1300]")
RINGS = ("dataset=table", f"dataset.path='{CASES}/tables/rings.csv'", "dataset.target=ring")
SHORT_TRAINING = ("optimizer.lr=0.2", "trainer.max_steps=60", "dataset.folds=1")
TRAIN_COMPOSER = Composer("train")
ANALYSIS_COMPOSER = Composer("analyze")


class CommandOutput(NamedTuple):
    out: str
    err: str


def make_config(*overrides, **objects):
    """In `objects`, `init__target` is the key `init._target_`."""
    objects = {
        key.replace("__target", "._target_").replace("__", "."): value
        for key, value in objects.items()
    }
    parsed_overrides = [TRAIN_COMPOSER.parse_override(override) for override in overrides]
    (config,) = expand_grid(TRAIN_COMPOSER, parsed_overrides, objects)
    return config


def make_cell(*overrides, **objects):
    planned = plan_cells([make_config(*overrides, **objects)], {})
    assert not planned.failed_cells, planned.failed_cells[0].failure.message
    return planned.cells[0]


def make_analysis_config(*overrides):
    parsed_overrides = [ANALYSIS_COMPOSER.parse_override(override) for override in overrides]
    return compose_analysis_config(ANALYSIS_COMPOSER, parsed_overrides)


def train_cells(*cells, indices=None):
    """Return one record for each cell."""
    jobs = [Job(cell, indices or range(get_network_limit(cell))) for cell in cells]
    with create_local_executor(cells, ProgressReporter(disable_bar=True)) as executor:
        outcomes = dict(executor.run_jobs(jobs))
    assert not any(isinstance(outcome, Failure) for outcome in outcomes.values()), outcomes
    return [outcomes[job] for job in jobs]


def make_results(init, amse, activation="relu", settings=None, **fields):
    amse = np.array(amse, float)
    settings = {"dataset": "mnist", "activation": activation, "init": init} | (settings or {})
    scores = {"amse": amse, "accuracy": np.full(len(amse), np.nan), "test_loss": amse}
    return CellResults.from_scores(settings, np.arange(len(amse)), scores, **fields)


def make_tables(cells, *overrides):
    config = make_analysis_config(*overrides)
    metric = resolve_metric(config.metric or "amse")
    return build_tables(cells, config, metric, config.compare or "init")


def read_study(study, results_dir="results"):
    """Return a study's cells by label."""
    cells = Study(results_dir, study).read_cells()
    return dict(zip(get_cell_labels([cell.settings for cell in cells]), cells, strict=True))


def unwrap_text(value):
    """Return `str(value)` with its line breaks and indentation collapsed."""
    return " ".join(str(value).split())


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 128  # `wandb sync` opens many connections at once.


@contextmanager
def serve_http(handler):
    with LoopbackServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield server
        finally:
            server.shutdown()


def create_command_runner(main, name, monkeypatch, capfd):
    """Return a function that runs a command in this process, which avoids importing torch again."""

    def run_command(*arguments, fails=False):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        status = 0
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [name, *map(str, arguments)])
            patch.setattr(sys, "path", list(sys.path))
            patch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
            try:
                main()
            except SystemExit as exit:
                status = exit.code
        for number, handler in handlers.items():
            signal.signal(number, handler)
        out, err = capfd.readouterr()
        assert bool(status) == fails, (status, out, err)
        return CommandOutput(out, err + (status if isinstance(status, str) else ""))

    return run_command
