"""Time initlab and its peers as separate processes, alternately, on the same workloads.

Needs the `bench` extra. On a GPU machine, also install JAX's CUDA build. Every program here
selects the GPU automatically.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

from bench import (
    commands,
    convergence,
    dense,
    diagnosis,
    gpu,
    host,
    initialization,
    modules,
    sequential,
    trials,
    user_models,
    user_training,
    verdicts,
)

PARTS: dict[str, Callable[[int], None]] = {
    "grid": dense.benchmark_grid,
    "shapes": dense.benchmark_shapes,
    "torch": dense.benchmark_torch_peers,
    "process": commands.benchmark_garbage_collection,
    "modules": modules.benchmark_modules,
    "user_models": user_models.benchmark_user_models,
    "initialize": initialization.benchmark_initialize,
    "diagnosis": diagnosis.benchmark_diagnosis,
    "diagnosis_speed": diagnosis.benchmark_diagnosis_speed,
    "diagnosis_labels": diagnosis.benchmark_diagnosis_labels,
    "host": host.benchmark_host,
    "verdicts": verdicts.benchmark_verdicts,
    "optuna": verdicts.benchmark_optuna,
    "convolution": verdicts.benchmark_convolution_preset,
    "false_verdicts": trials.benchmark_false_verdicts,
    "convergence": convergence.benchmark_convergence,
    "power": trials.benchmark_power,
    "user_overhead": user_training.benchmark_user_overhead,
    "user_false_verdicts": user_training.benchmark_user_false_verdicts,
    "adastop": sequential.benchmark_adastop,
    "second_call": commands.benchmark_second_call,
    "scaling": commands.benchmark_scaling,
    "table": commands.benchmark_large_tables,
    "commands": commands.benchmark_other_commands,
    "gpu": gpu.benchmark_gpu,
}
QUICK_PARTS: list[Callable[[int], None]] = [
    partial(verdicts.benchmark_verdicts, includes_second_call=False),
    dense.benchmark_small_grid,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cpu_parts = [name for name in PARTS if name not in ("gpu", "diagnosis_labels")]
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=cpu_parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only the headline figures, once")
    arguments = parser.parse_args()
    parts = QUICK_PARTS if arguments.quick else [PARTS[name] for name in arguments.parts]
    repeats = 1 if arguments.quick else arguments.repeats
    print(f"{os.cpu_count()} cores. Medians of {repeats} repetitions (minimum-maximum).")
    for run_part in parts:
        with TemporaryDirectory() as working_directory:
            os.chdir(working_directory)
            run_part(repeats)


if __name__ == "__main__":
    main()
