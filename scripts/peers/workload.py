"""The workload of the dense peers: the paper's protocol on a grid, given as JSON in $WORKLOAD."""

import gzip
import json
import os
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

import initlab

LR, BATCH_SIZE = 0.045, 100
TRAIN_ROWS, VALIDATION_ROWS, TEST_ROWS = (
    slice(0, 25_000),
    slice(25_000, 30_000),
    slice(50_000, 60_000),
)


@dataclass
class Workload:
    path: str  # A directory of IDX files
    hidden: list[int]
    model: str
    inits: list[str]
    activations: list[str]
    network_count: int
    chunk_size: int = 20  # The number of networks that a peer trains at a time.
    validates: bool = False  # cross-entropy, a linear output, and the best of ten validations

    @classmethod
    def from_environment(cls) -> "Workload":
        return cls(**json.loads(os.environ["WORKLOAD"]))

    def load_arrays(self, held_out: slice = TEST_ROWS) -> list[np.ndarray]:
        """Return the training inputs and targets in batches, then the held-out ones."""
        x, y = read_images(self.path)
        batches = [
            a.reshape(-1, BATCH_SIZE, a.shape[1])
            for a in (x[TRAIN_ROWS] / np.float32(255), y[TRAIN_ROWS])
        ]
        return [*batches, x[held_out] / np.float32(255), y[held_out]]

    def sample_weights(
        self, inits: list[str], data: list[np.ndarray], seed: int
    ) -> list[np.ndarray]:
        """Each layer's [networks, fan_in, fan_out] weights, a network for each name in `inits`."""
        rng = np.random.default_rng(seed)

        def sample_layer(name: str, fan_in: int, fan_out: int) -> np.ndarray:
            formula = getattr(initlab, f"{name}_")
            if formula.distribution == "normal":
                return rng.standard_normal((fan_in, fan_out), np.float32) * formula.compute_std(
                    fan_in, fan_out
                )
            return (rng.random((fan_in, fan_out), np.float32) - 0.5) * (
                12**0.5 * formula.compute_std(fan_in, fan_out)
            )

        sizes = [data[0].shape[-1], *self.hidden, data[1].shape[-1]]
        return [
            np.stack([sample_layer(name, fan_in, fan_out) for name in inits])
            for fan_in, fan_out in pairwise(sizes)
        ]

    def list_chunks(self) -> list[list[str]]:
        names = [name for name in self.inits for _ in range(self.network_count)]
        return [
            names[index : index + self.chunk_size]
            for index in range(0, len(names), self.chunk_size)
        ]

    def create_biases(self, weights: list[np.ndarray]) -> list[np.ndarray]:
        shapes = [(len(w), 1 if self.model == "paper" else w.shape[2]) for w in weights]
        return [np.zeros(shape, np.float32) for shape in shapes]


@cache
def read_images(directory: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (gzip.decompress(f.read_bytes()) for f in sorted(Path(directory).glob("*.gz")))
    one_hot = np.eye(10, dtype=np.float32)[np.frombuffer(labels, np.uint8, offset=8)]
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784), one_hot


def print_result(amse: dict[str, list[float]], **seconds: float) -> None:
    """One line of JSON for the benchmark. `amse` is keyed by "activation init"."""
    print(json.dumps({"amse": amse, **seconds}))
