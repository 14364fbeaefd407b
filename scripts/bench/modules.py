"""Convolutional and residual networks, against a plain torch loop and JAX."""

import sys
from pathlib import Path

import numpy as np
from bench.timing import (
    RELEASE_COMMIT,
    ROOT,
    extract_release,
    print_measurement,
    run_peer,
    run_sweep,
)
from scipy.stats import mannwhitneyu

from initlab.storage.study import Study

MODELS = {
    "conv1d": ["dataset=mnist1d", "model=cnn"],
    "conv2d": ["dataset=mnist", "model=cnn", "model.hidden=[8,16]"],
    "residual": ["dataset=mnist1d", "model=residual", "model.norm=layer"],
}
SHARED_OVERRIDES = [
    "protocol=paper",
    "loss=cross_entropy",
    "optimizer.lr=0.02",
    "trainer.max_steps=200",
]
SMALL_COUNT = 8
LARGE_COUNT = 108


def measure_marginal_cost(model: list[str], root: Path) -> float:
    """Return the milliseconds for one more network, with the initlab in `root`."""
    small_seconds, large_seconds = (
        run_sweep(*model, *SHARED_OVERRIDES, f"networks={count}", root=root).seconds
        for count in (SMALL_COUNT, LARGE_COUNT)
    )
    return 1000 * (large_seconds - small_seconds) / (LARGE_COUNT - SMALL_COUNT)


def benchmark_modules(repeats: int) -> None:
    release_root = extract_release()
    for name, model in MODELS.items():
        print(f"{name}: one more network, of 200 steps")
        initlab_times, loop_times, jax_times = list[float](), list[float](), list[float]()
        release_times = []
        for _ in range(repeats):
            release_times.append(measure_marginal_cost(model, release_root))
            initlab_times.append(measure_marginal_cost(model, ROOT))
            amse = Study.find_existing("results", None).read_cells()[0].scores["amse"]
            for script, times in (("modules_torch", loop_times), ("modules_jax", jax_times)):
                output = run_peer(script, name).output
                times.append(1000 * output["seconds_per_network"])
                if mannwhitneyu(amse, output["amse"]).pvalue < 0.001:
                    sys.exit(
                        f"our AMSE is {np.median(amse)}, {script}'s {np.median(output['amse'])}"
                    )
        print_measurement("initlab", initlab_times, "ms")
        print_measurement(f"release {RELEASE_COMMIT}", release_times, "ms", initlab_times)
        print_measurement("a plain torch loop, at its best", loop_times, "ms", initlab_times)
        print_measurement("JAX, compiled, at its best", jax_times, "ms", initlab_times)
