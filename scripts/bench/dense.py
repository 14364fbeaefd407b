"""Fully connected networks, against JAX, vmap and a Lightning run for each network."""

import gzip
import shutil
import sys
import timeit
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from bench.timing import PAPER_INITIALIZERS, Run, print_measurement, print_runs, run_peer, run_sweep
from peers.workload import Workload
from scipy.stats import mannwhitneyu

import initlab
from initlab.core.settings import format_value
from initlab.storage.study import Study

MNIST = Path(initlab.__file__).parent / "data" / "mnist"
GRID = Workload(
    str(MNIST), [40, 40], "paper", PAPER_INITIALIZERS, ["relu", "swish", "tanh"], network_count=20
)


def list_overrides(workload: Workload) -> list[str]:
    dataset = "mnist" if workload.path == GRID.path else "fashion_mnist"
    return [
        *(f"init={','.join(workload.inits)}", f"activation={','.join(workload.activations)}"),
        f"dataset={dataset}",
        *(
            f"model={workload.model}",
            f"model.hidden={format_value(workload.hidden)}",
            f"networks={workload.network_count}",
        ),
        *([] if workload.path == GRID.path else [f"dataset.path='{workload.path}'"]),
        *(["loss=cross_entropy", "trainer.select=best"] if workload.validates else []),
    ]


def run_initlab(workload: Workload) -> Run:
    run, cells = (
        run_sweep(*list_overrides(workload)),
        Study.find_existing("results", None).read_cells(),
    )
    amse = {f"{c.settings['activation']} {c.settings['init']}": c.scores["amse"] for c in cells}
    return replace(run, output={"amse": amse})


def count_networks(workload: Workload) -> int:
    return len(workload.inits) * len(workload.activations) * workload.network_count


def get_milliseconds_per_network(run: Run, workload: Workload) -> float:
    """Return a peer's time for one network, without start-up, compilation or weight sampling."""
    return 1000 * run.output["running"] / count_networks(workload)


def count_dense_flops(workload: Workload) -> int:
    """Count the products of 25,000 training and 10,000 test rows. Layer 1 has no input gradient."""
    sizes = [fan_in * fan_out for fan_in, fan_out in pairwise([784, *workload.hidden, 10])]
    return 2 * (25_000 * (3 * sum(sizes) - sizes[0]) + 10_000 * sum(sizes))


def measure_gemm_throughput() -> float:
    """Return the GFLOP/s of a large float32 product on all cores."""
    matrix = np.ones((2_000, 2_000), np.float32)
    return 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1)) / 1e9


def select_chunk_size(workload: Workload, chunk_sizes: list[int]) -> Workload:
    if len(chunk_sizes) == 1:
        return replace(workload, chunk_size=chunk_sizes[0])
    candidates = [
        replace(workload, inits=["he"], network_count=max(chunk_sizes), chunk_size=chunk_size)
        for chunk_size in chunk_sizes
    ]
    candidates *= 2  # Time each size twice, so that noise does not select a slow one.
    return replace(
        workload,
        chunk_size=min(
            candidates, key=lambda w: get_milliseconds_per_network(run_peer("with_jax", w), w)
        ).chunk_size,
    )


def check_equal_distributions(initlab_run: Run, peer_run: Run) -> None:
    """Exit if any cell's AMSEs differ, at alpha 0.001 with Bonferroni's correction."""
    for cell, amse in initlab_run.output["amse"].items():
        peer_amse = np.nan_to_num(peer_run.output["amse"][cell], nan=np.inf, posinf=np.inf)
        if mannwhitneyu(amse, peer_amse).pvalue * len(initlab_run.output["amse"]) < 0.001:
            sys.exit(
                f"{cell}: our median AMSE is {np.median(amse)}, a peer's {np.median(peer_amse)}"
            )


def compare_with_jax(
    title: str, workload: Workload, large_count: int, chunk_sizes: list[int], repeats: int
) -> None:
    """initlab's marginal cost is the time with `large_count` networks less the default's."""
    workload, large_workload = (
        select_chunk_size(workload, chunk_sizes),
        replace(workload, network_count=large_count),
    )
    print(
        f"{title}: {count_networks(workload)} and {count_networks(large_workload)} networks; JAX "
        f"is best at {workload.chunk_size} a call"
    )
    rounds = [
        (run_initlab(workload), run_peer("with_jax", workload), run_initlab(large_workload))
        for _ in range(repeats)
    ]
    small_runs, jax_runs, large_runs = map(list, zip(*rounds, strict=True))
    check_equal_distributions(large_runs[0], jax_runs[0])
    extra_network_count = count_networks(large_workload) - count_networks(workload)
    cost = [
        1000 * (b.seconds - a.seconds) / extra_network_count
        for a, b in zip(small_runs, large_runs, strict=True)
    ]
    print_measurement("one more network: initlab", cost, "ms")
    print_measurement(
        "one more network: JAX, compiled",
        [get_milliseconds_per_network(run, workload) for run in jax_runs],
        "ms",
        cost,
    )
    if workload.path != GRID.path or workload.hidden != GRID.hidden:
        gigaflops = [count_dense_flops(workload) / milliseconds / 1e6 for milliseconds in cost]
        print_measurement("  as dense products, GFLOP/s", gigaflops, "")
    print_runs("whole: initlab", small_runs)
    print_runs("whole: JAX", jax_runs, small_runs)


def benchmark_grid(repeats: int) -> None:
    compare_with_jax("The MNIST grid", GRID, 120, [10, 20, 50, 100], repeats)


def benchmark_small_grid(repeats: int) -> None:
    compare_with_jax("The MNIST grid", GRID, 60, [20], repeats)


def benchmark_shapes(repeats: int) -> None:
    """The dense inputs are MNIST with each zero pixel set to 1/255. They serve only for timing."""
    print(f"One large matrix product: {measure_gemm_throughput():.0f} GFLOP/s")
    images, labels = sorted(MNIST.glob("*.gz"))
    raw = gzip.decompress(images.read_bytes())
    Path("dense").mkdir()
    dense_images = raw[:16] + raw[16:].replace(b"\0", b"\1")
    Path("dense", images.name).write_bytes(gzip.compress(dense_images, 1))
    shutil.copy(labels, "dense")
    base = replace(GRID, inits=["he"])
    validated = replace(base, model="standard", validates=True)
    compare_with_jax("Cross-entropy and validation", validated, 160, [5, 10, 20], repeats)
    compare_with_jax("Dense inputs", replace(base, path="dense"), 160, [5, 10, 20], repeats)
    compare_with_jax(
        "Hidden [256,256]", replace(base, hidden=[256, 256], network_count=10), 40, [1, 5], repeats
    )


def benchmark_torch_peers(_: int) -> None:
    print("The grid in torch, once")
    initlab_run = run_initlab(GRID)
    for name, label in (("with_vmap", "vmap"), ("with_lightning", "a Lightning run for each")):
        check_equal_distributions(initlab_run, peer_run := run_peer(name, GRID))
        print_runs(label, [peer_run], [initlab_run])
