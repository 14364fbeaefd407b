"""The data of the module peers, and the selection of their fastest variant."""

import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from workload import BATCH_SIZE, TEST_ROWS, TRAIN_ROWS, read_images

import initlab

MODEL_NAME, LR, STEP_COUNT = json.loads(os.environ["WORKLOAD"]), 0.02, 200
DATA_DIRECTORY = Path(initlab.__file__).parent / "data"


def load_arrays() -> list[np.ndarray]:
    """Each update's inputs and one-hot targets, then the test rows'. Channels come first."""
    if MODEL_NAME == "conv2d":
        images, one_hot = read_images(str(DATA_DIRECTORY / "mnist"))
        x, x_test = (
            images[rows].reshape(-1, 1, 28, 28) / np.float32(255)
            for rows in (TRAIN_ROWS, TEST_ROWS)
        )
        y, y_test = one_hot[TRAIN_ROWS], one_hot[TEST_ROWS]
    else:
        file = np.load(DATA_DIRECTORY / "mnist1d" / "mnist1d.npz")
        x, x_test = file["x"][:, None], file["x_test"][:, None]
        y, y_test = (np.eye(10, dtype=np.float32)[file[name]] for name in ("y", "y_test"))
    orders = [np.random.default_rng([0, epoch + 1]).permutation(len(x)) for epoch in range(5)]
    rows = np.concatenate(orders)[: STEP_COUNT * BATCH_SIZE].reshape(STEP_COUNT, BATCH_SIZE)
    return [x[rows], y[rows], x_test, y_test]


def print_fastest_result(variants: Iterable[Callable[[], list[float]]]) -> None:
    """Each variant trains some networks and returns their AMSEs. Its first call is not timed."""
    timings = []
    for run_variant in variants:
        run_variant()
        start, amse = time.perf_counter(), list[float]()
        while len(amse) < 8:
            amse += run_variant()
        timings.append(((time.perf_counter() - start) / len(amse), amse))
    print(json.dumps(dict(zip(("seconds_per_network", "amse"), min(timings), strict=True))))
