"""Initialisers with common mistakes and conventions."""

import numpy as np
import torch
from helper import VARIANCE


def with_import(tensor):
    return tensor.normal_(0, (VARIANCE / tensor.shape[1]) ** 0.5)


def for_modules(m):
    if isinstance(m, torch.nn.Linear):
        torch.nn.init.orthogonal_(m.weight)


def rebinds(tensor):
    tensor = torch.randn_like(tensor) * 0.1


def seeded(tensor):
    torch.manual_seed(42)
    return tensor.normal_(0, (2 / tensor.shape[1]) ** 0.5)


def unseedable(tensor):
    return np.random.default_rng().normal(0, 0.1, tensor.shape)


def with_gain(tensor, gain=2.0):
    return tensor.normal_(0, (gain / tensor.shape[1]) ** 0.5)


def with_variance(tensor, variance):
    return tensor.normal_(0, (variance / tensor.shape[1]) ** 0.5)
