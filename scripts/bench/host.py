"""The host's work for each dense network, which limits a GPU's throughput."""

import shutil
from functools import partial

import torch
from bench.timing import print_measurement, time_functions

from initlab.backends.context import DeviceContext
from initlab.backends.stacked_weights import sample_weights
from initlab.config.composer import Composer
from initlab.config.grid import expand_grid
from initlab.core.resources import get_worker_count
from initlab.core.results import TrialResult
from initlab.core.specs import FitSpec
from initlab.runner.jobs import Job
from initlab.runner.planning import plan_cells
from initlab.runner.records import build_record
from initlab.runner.trials import TrialId, TrialRunner, create_trial
from initlab.storage.record import Record
from initlab.storage.study import Study

NETWORK_COUNT = 2_000


def benchmark_host(repeats: int) -> None:
    print("Host time for one of the paper's networks: sampling, stacking and storing")
    (cell,) = plan_cells(expand_grid(Composer("train"), []), {}).cells
    runner = TrialRunner([cell], DeviceContext(torch.device("cpu")))
    (trained,) = runner.run_trials([TrialId(cell.key, 0)])
    assert isinstance(trained, TrialResult)
    indices = range(NETWORK_COUNT)

    def run_host_work(uses_threads: bool) -> None:
        sample_weights([FitSpec(create_trial(cell, i), 0.045, None) for i in indices], uses_threads)
        results = [TrialResult(index, trained.fit, None) for index in indices]
        record = build_record(Job(cell, indices), results, "CPU")
        assert isinstance(record, Record)
        Study("results", "host").save_record(record)
        shutil.rmtree("results")

    element_count = NETWORK_COUNT * cell.traits.size.parameter_count
    functions = {
        "normal_ for as many values": lambda: torch.empty(element_count).normal_(),
        "one thread": partial(run_host_work, False),
        f"{get_worker_count()} threads": partial(run_host_work, True),
    }
    for label, seconds in time_functions(functions, max(3, repeats)).items():
        print_measurement(label, [1e6 * value / NETWORK_COUNT for value in seconds], "µs")
