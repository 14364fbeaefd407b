"""Time a function, or a program as a separate process, and print the measurements."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from threading import Thread
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
RELEASE_COMMIT = "04395ef"
PAPER_INITIALIZERS = ["he", "nox", "xavier", "plutonian", "self_root"]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_megabytes: float  # The proportional set size of the process and its children, or 0.
    output: Any
    first_line_seconds: float


def run_python(
    script: str,
    *arguments: str,
    workload: object = None,
    expected_status: int = 0,
    measures_memory: bool = False,
    source_directory: Path = ROOT / "src",
) -> Run:
    """`script` is relative to the repository, or "-c". Measuring memory slows the run down."""
    environment = os.environ | {
        "WORKLOAD": json.dumps(workload, default=vars),
        "WANDB_MODE": "offline",
        "PYTHONPATH": str(source_directory),
    }
    command = [sys.executable, script if script == "-c" else str(ROOT / script), *arguments]
    peak_bytes = 0

    def sample_memory() -> None:
        nonlocal peak_bytes
        while measures_memory and process.returncode is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(p.memory_full_info().pss for p in processes))
            time.sleep(1)

    with TemporaryFile("w+") as error_file:
        start_time = time.perf_counter()
        process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=error_file)
        Thread(target=sample_memory).start()
        output = process.stdout.readline()
        first_line_seconds = time.perf_counter() - start_time
        output += process.stdout.read()
        process.wait()
        seconds = time.perf_counter() - start_time
        if process.returncode != expected_status:
            error_file.seek(0)
            sys.exit(f"{script} failed:\n{error_file.read()[-2000:]}")
    return Run(seconds, peak_bytes / 1e6, output.decode(), first_line_seconds)


def extract_release() -> Path:
    """Return a directory with the files of RELEASE_COMMIT."""
    archive_path = Path("release.tar").absolute()
    subprocess.run(["git", "-C", ROOT, "archive", "-o", archive_path, RELEASE_COMMIT], check=True)
    with tarfile.open(archive_path) as archive:
        archive.extractall("release", filter="data")
    return Path("release").absolute()


def run_sweep(*overrides: str, measures_memory: bool = False, root: Path = ROOT) -> Run:
    shutil.rmtree("results", ignore_errors=True)  # The working directory is temporary.
    return run_python(
        str(root / "train.py"),
        "-m",
        *overrides,
        measures_memory=measures_memory,
        source_directory=root / "src",
    )


def run_peer(name: str, workload: object) -> Run:
    run = run_python(f"scripts/peers/{name}.py", workload=workload)
    return replace(run, output=json.loads(run.output.splitlines()[-1]))


def time_functions(
    functions: Mapping[str, Callable[[], object]], repeats: int
) -> dict[str, list[float]]:
    """Return the seconds of each call, by label. The calls are interleaved to spread any drift."""
    seconds: dict[str, list[float]] = {label: [] for label in functions}
    for _ in range(repeats):
        for label, function in functions.items():
            start_time = time.perf_counter()
            function()
            seconds[label].append(time.perf_counter() - start_time)
    return seconds


def print_measurement(
    label: str, values: list[float], unit: str, initlab_values: list[float] | None = None
) -> None:
    speedup = ""
    if initlab_values:
        ratios = [value / base for value, base in zip(values, initlab_values, strict=True)]
        speedup = (
            f"  initlab is {median(ratios):.2f}x as fast ({min(ratios):.2f}-{max(ratios):.2f})"
        )
    value_range = f"({min(values):.2f}-{max(values):.2f})"
    print(f"  {label:46}{median(values):8.2f} {unit:3}{value_range:16}{speedup}", flush=True)


def print_runs(label: str, runs: list[Run], initlab_runs: list[Run] | None = None) -> None:
    if megabytes := max(run.peak_megabytes for run in runs):
        label += f", {megabytes:.0f} MB"
    initlab_seconds = [run.seconds for run in initlab_runs or []]
    print_measurement(label, [run.seconds for run in runs], "s", initlab_seconds)
