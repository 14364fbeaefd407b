"""Seed the global random number generators of torch, NumPy and Python."""

import random
from enum import IntEnum

import numpy as np
import torch

NUMPY_SEED_MASK = 0x9E3779B9  # With torch's seed, NumPy would generate the same bit stream.


class RandomStream(IntEnum):
    """Each value is XORed into the seed, which gives each use an independent stream."""

    MODEL_CONSTRUCTION = 0x85EBCA6B
    INITIALIZATION = 0
    TRAINING = 0xC2B2AE35


def derive_seed(seed: int, stream: RandomStream) -> int:
    return (seed % 2**32) ^ stream  # torch's CPU generator uses only the low 32 bits.


def seed_generators(seed: int, stream: RandomStream) -> None:
    seed = derive_seed(seed, stream)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ NUMPY_SEED_MASK)
    random.seed(seed)
    if stream is RandomStream.TRAINING and torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
