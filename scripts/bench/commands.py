"""Benchmarks of start-up, many small cells, large reports and large tables."""

import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from bench.timing import print_measurement, print_runs, run_python, run_sweep

SECOND_CALL_SCRIPT = """
import time, initlab
from sklearn.datasets import load_wine
wine = load_wine(as_frame=True).frame
settings = {"optimizer.lr": 0.1, "trainer.max_steps": 1, "wandb.mode": "disabled"}
for names in (["he", "nox"], ["xavier", "lsuv", lambda weight: weight.normal_(0, 0.1)]):
    start = time.perf_counter()
    str(initlab.compare(names, wine, "target", settings=settings))
print(time.perf_counter() - start)
"""
LOAD_TABLE_SCRIPT = """
import sys
from initlab.config.composer import Composer
from initlab.config.grid import expand_grid
from initlab.runner.planning import plan_cells
composer = Composer("train")
configs = expand_grid(composer, list(map(composer.parse_override, sys.argv[1:])))
print(len(plan_cells(configs, {}).cells))
"""


def benchmark_second_call(repeats: int) -> None:
    print("A second initlab.compare in one process: three new arms, of one step each")
    print_measurement(
        "the whole call",
        [float(run_python("-c", SECOND_CALL_SCRIPT).output) for _ in range(repeats)],
        "s",
    )


def benchmark_scaling(_: int) -> None:
    print("Ten times the work, once, as whole commands")
    rng = np.random.default_rng(0)
    for row_count in (100_000, 1_000_000):
        columns = {f"c{index}": rng.normal(size=row_count).round(4) for index in range(20)}
        pyarrow.csv.write_csv(pa.table(columns | {"y": columns["c0"] > 0}), f"{row_count}.csv")
    table = ["dataset=table", "dataset.target=y", "networks=2", "trainer.max_steps=500"]
    workloads = {
        "networks": (100, lambda size: [f"networks={size}"]),
        "cells": (50, lambda size: ["networks=1", f"seed=range({size})"]),
        "rows": (100_000, lambda size: [*table, f"dataset.path={size}.csv"]),
    }
    for unit, (small_size, list_overrides) in workloads.items():
        for size in (small_size, 10 * small_size):
            run = run_sweep(*list_overrides(size), measures_memory=True)
            print_runs(f"{size:,} {unit}", [run])


def benchmark_large_tables(repeats: int) -> None:
    print("Reading, splitting and scaling 1,000,000 rows of 50 columns, as a whole process")
    rng = np.random.default_rng(0)
    for name, digits in (("short.csv", 4), ("long.csv", 16), ("t.parquet", 16)):
        columns = {f"c{index}": rng.normal(size=10**6).round(digits) for index in range(45)}
        columns |= {f"t{index}": rng.choice(list("abcdefgh"), 10**6) for index in range(5)}
        write_table = pyarrow.csv.write_csv if name.endswith("csv") else pyarrow.parquet.write_table
        write_table(pa.table(columns), name)
        time.sleep(2)  # Let the kernel finish writing the file.
        overrides = "dataset=table", f"dataset.path={name}", "dataset.target=t0"
        runs = [run_python("-c", LOAD_TABLE_SCRIPT, *overrides) for _ in range(repeats)]
        print_runs(f"{name}, {Path(name).stat().st_size / 1e6:.0f} MB on disk", runs)


def benchmark_other_commands(repeats: int) -> None:
    print("Other commands; the analysis is of the paper's grid")
    run_sweep("experiment=paper")
    for command in (
        "train.py --help",
        "train.py -m optimizer.rl=1",
        "scripts/analyze.py report=false",
        "scripts/analyze.py",
    ):
        runs = [
            run_python(*command.split(), expected_status=int(".rl" in command))
            for _ in range(repeats)
        ]
        print_measurement(command, [run.seconds for run in runs], "s")


def benchmark_garbage_collection(repeats: int) -> None:
    print("The grid, without pausing the garbage collector during imports")
    patch = "main.pause_garbage_collection = contextlib.nullcontext"
    code = f"import contextlib; from initlab.cli import main; {patch}; main.run_training()"
    rounds = [
        (run_sweep("experiment=paper").seconds, run_python("-c", code, "experiment=paper").seconds)
        for _ in range(repeats)
    ]
    print_measurement(
        "without",
        [unpaused_seconds for _, unpaused_seconds in rounds],
        "s",
        [default_seconds for default_seconds, _ in rounds],
    )
