"""Models with normalisation, pooling or dropout, against a plain torch loop on every core."""

from functools import partial
from typing import Any

import torch
from bench.gpu_models import ModuleWorkload, build_batch_norm_cnn, build_dropout_mlp
from bench.timing import print_measurement, time_functions
from bench.user_training import run_on_every_core
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import initlab
from initlab.core.resources import get_worker_count

LR = 0.01
TRAIN_ROWS, TEST_ROWS = 2_000, 200


def build_wide_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, fan_out in ((3, 64), (64, 64)):
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))


# Each with its number of steps.
WORKLOADS = {
    "an MLP with dropout": (ModuleWorkload(build_dropout_mlp, 100, (64,)), 1_000),
    "a CNN with batch norm": (ModuleWorkload(build_batch_norm_cnn, 20, (1, 28, 28)), 100),
    "a wide CNN with pooling": (ModuleWorkload(build_wide_cnn, 20, (3, 16, 16)), 200),
}


def benchmark_user_models(repeats: int) -> None:
    small_count, large_count = 2 * get_worker_count(), 10 * get_worker_count()
    print(f"A user's model, after the imports: {small_count} and {large_count} networks")
    torch.set_num_threads(1)  # The plain loop forks one process for each core.
    for name, (workload, step_count) in WORKLOADS.items():
        x, y = workload.create_data(TRAIN_ROWS + TEST_ROWS)
        _run_initlab(workload, x, y, 1, small_count)
        run_initlab = partial(_run_initlab, workload, x, y, step_count)
        run_loops = partial(_run_plain_loops, workload, x, y, step_count, large_count)
        peers = {"a plain loop": run_loops}
        if x.ndim == 4:
            peers["with channels-last"] = partial(run_loops, layout=torch.channels_last)
        sweeps = {str(count): partial(run_initlab, count) for count in (small_count, large_count)}
        small_seconds, large_seconds, *peer_seconds = time_functions(
            sweeps | peers, repeats
        ).values()

        pairs = zip(small_seconds, large_seconds, strict=True)
        costs = [1000 * (large - small) / (large_count - small_count) for small, large in pairs]
        print_measurement(f"{name}: one more network", costs, "ms")
        for label, seconds in zip(peers, peer_seconds, strict=True):
            peer_costs = [1000 * value / large_count for value in seconds]
            print_measurement(f"  {label}, on every core", peer_costs, "ms", costs)
        for count, seconds in ((small_count, small_seconds), (large_count, large_seconds)):
            loop_seconds = [value * count / large_count for value in peer_seconds[0]]
            print_measurement(
                f"  a plain loop of {count}, against the call", loop_seconds, "s", seconds
            )


def _run_initlab(
    workload: ModuleWorkload, x: Tensor, y: Tensor, step_count: int, network_count: int
) -> None:
    settings = {
        "networks": network_count,
        "optimizer.lr": LR,
        "trainer.max_steps": step_count,
        "trainer.select": "last",
        "dataset.batch_size": workload.batch_size,
        "wandb.mode": "disabled",
    }
    data = x[:TRAIN_ROWS], y[:TRAIN_ROWS], x[TRAIN_ROWS:], y[TRAIN_ROWS:]
    initlab.compare("default", data, model=workload.build_model, settings=settings)


def _run_plain_loops(
    workload: ModuleWorkload,
    x: Tensor,
    y: Tensor,
    step_count: int,
    network_count: int,
    layout: Any = torch.preserve_format,
) -> None:
    def train_network(seed: int) -> None:
        torch.manual_seed(seed)
        model = workload.build_model().to(memory_format=layout)
        optimizer = torch.optim.SGD(model.parameters(), LR, fused=True)
        for rows in torch.randint(TRAIN_ROWS, (step_count, workload.batch_size)):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            cross_entropy(model.eval()(x[TRAIN_ROWS:]), y[TRAIN_ROWS:])

    run_on_every_core(train_network, network_count)
