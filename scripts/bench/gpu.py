"""The GPU workloads, warm, beside JAX and a plain loop. Without a GPU, a tiny dry run."""

import os
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from bench import dense, gpu_models
from bench.timing import PAPER_INITIALIZERS, print_measurement, run_peer, time_functions
from sklearn.datasets import load_digits
from torch.nn import functional

import initlab
from initlab.backends.device import select_device

IS_DRY_RUN = not torch.cuda.is_available()
NETWORK_COUNT, STEP_COUNT = (2, 2) if IS_DRY_RUN else (32, 2_000)
LR = 0.001


def benchmark_gpu(repeats: int) -> None:
    print(f"  {platform.platform()}, Python {platform.python_version()}, CUDA {torch.version.cuda}")
    print("  " + ", ".join(f"{n} {version(n)}" for n in ("initlab", "torch", "pytorch-lightning")))
    print(f"  {'No GPU: this is a dry run' if IS_DRY_RUN else select_device('gpu').description}")
    _time_paper_networks(repeats)
    _time_verdict(repeats)
    for name, workload in gpu_models.WORKLOADS.items():
        _time_module(name, workload, repeats)


def _compare(
    initializers: Any, data: Any = None, target: Any = None, model: Any = None, **settings: Any
) -> Any:
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return initlab.compare(initializers, data, target, model, settings | {"wandb.mode": "disabled"})


def _time_paper_networks(repeats: int) -> None:
    counts = (1, 2) if IS_DRY_RUN else (2_000, 12_000)
    functions = {str(count): partial(_compare, "he", networks=count) for count in counts}
    functions[str(counts[0])]()
    small, large = time_functions(functions, repeats).values()
    costs = [1e6 * (b - a) / (counts[1] - counts[0]) for a, b in zip(small, large, strict=True)]
    print_measurement("one more of the paper's networks", costs, "µs")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    workload = replace(dense.GRID, inits=["he"], activations=["relu"], network_count=2 * counts[0])
    jax_cost = min(
        1000 * dense.get_milliseconds_per_network(run_peer("with_jax", chunked), chunked)
        for chunk_size in ([1] if IS_DRY_RUN else [1_000, 4_000])
        for chunked in [replace(workload, chunk_size=chunk_size)]
    )
    print_measurement("  JAX, compiled", [jax_cost] * repeats, "µs", costs)


def _time_verdict(repeats: int) -> None:
    settings = {"networks": 2, "trainer__max_steps": 2} if IS_DRY_RUN else {}
    frame = load_digits(as_frame=True).frame
    compare_arms = partial(_compare, PAPER_INITIALIZERS, frame, "target", **settings)
    trial_count = len(compare_arms().networks)
    (seconds,) = time_functions({"": compare_arms}, repeats).values()
    print_measurement(f"a default verdict on digits, {trial_count} trials", seconds, "s")


def _time_module(name: str, workload: gpu_models.ModuleWorkload, repeats: int) -> None:
    x, y = workload.create_data(100 if IS_DRY_RUN else 5_000)
    compare_arms = partial(
        _compare,
        "default",
        (x, y),
        None,
        workload.build_model,
        optimizer="adamw",
        optimizer__lr=LR,
        dataset__batch_size=workload.batch_size,
    )
    if not IS_DRY_RUN:
        compare_arms(networks=2, trainer__max_steps=10)
    function: Callable[[], Any] = partial(
        compare_arms, networks=NETWORK_COUNT, trainer__max_steps=STEP_COUNT
    )
    (seconds,) = time_functions({"": function}, repeats).values()
    print_measurement(f"{NETWORK_COUNT} networks of {name}, {STEP_COUNT} steps", seconds, "s")
    loop_seconds = [NETWORK_COUNT * _time_plain_loop(workload, x, y) for _ in range(repeats)]
    print_measurement("  a plain loop, scaled from one network", loop_seconds, "s", seconds)


def _time_plain_loop(workload: gpu_models.ModuleWorkload, x: Any, y: Any) -> float:
    """Only the training steps are timed, without validation, testing or a study."""
    device = select_device("auto").device
    x, y, model = x.to(device), y.to(device), workload.build_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    batches = torch.randint(len(x), (STEP_COUNT, workload.batch_size), device=device)
    with torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=False):
        for timed_batches in (batches[:10], batches):
            start_time = time.perf_counter()
            for rows in timed_batches:
                optimizer.zero_grad()
                loss = functional.cross_entropy(model(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
            loss.item()
    return time.perf_counter() - start_time
