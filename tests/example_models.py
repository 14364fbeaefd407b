"""Minimal models that are easy to initialise or train incorrectly."""

import copy
import itertools
import random

import torch
from torch import nn
from torch.nn.utils import prune, spectral_norm
from torch.nn.utils.parametrizations import weight_norm


class TransposedLinear(nn.Module):
    """Stores its weight as [in_features, out_features], like GPT-2's `Conv1D`."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight = nn.Parameter(torch.full((in_features, out_features), 0.01))

    def forward(self, x):
        return x @ self.weight


def build_transposed_mlp():
    return nn.Sequential(
        TransposedLinear(8, 200),
        nn.ReLU(),
        TransposedLinear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 2),
    )


def build_transformer_encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 3)


def build_weight_norm_conv():
    return nn.Sequential(weight_norm(nn.Conv1d(16, 64, 4)), nn.ReLU())


def build_reparametrized_mlp():
    pruned = prune.random_unstructured(nn.Linear(200, 200), "weight", 0.5)
    return nn.Sequential(
        spectral_norm(nn.Linear(50, 200)), nn.ReLU(), pruned, nn.ReLU(), nn.Linear(200, 2)
    )


def build_lstm():
    return nn.LSTM(50, 200, batch_first=True)


def build_complex_linear():
    return nn.Linear(200, 200, dtype=torch.complex64)


def build_tied_embedding():
    embedding, head = nn.Embedding(100, 16, padding_idx=0), nn.Linear(16, 100, bias=False)
    head.weight = embedding.weight
    return nn.Sequential(embedding, head)


def build_meta_mlp():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


def build_protected_bias_mlp():
    """State-space models mark a bias that encodes a time scale with `_no_reinit`."""
    model = nn.Sequential(nn.Linear(8, 32), nn.Softplus(), nn.Linear(32, 2))
    nn.init.uniform_(model[0].bias, -7, -2)
    model[0].bias._no_reinit = True
    return model


def build_batch_norm_dropout_mlp():
    return nn.Sequential(
        nn.Linear(50, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Dropout(0.5), nn.Linear(200, 200)
    )


class MixtureOfExperts(nn.Module):
    """One stacked expert weight, and a list of experts of which only the first is routed to."""

    def __init__(self):
        super().__init__()
        self.stacked = nn.Parameter(torch.full((4, 50, 200), 0.01))
        self.routed = nn.ModuleList(nn.Linear(200, 100) for _ in range(2))

    def forward(self, x):
        return self.routed[0](torch.einsum("bi,eio->bo", x, self.stacked).relu())


class LoraLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(200, 200).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(200, 8, bias=False), nn.Linear(8, 200, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


class StudentTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(50, 50)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return self.student(x) - self.teacher(x)


class TwoInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(8, 64), nn.Linear(64, 16)

    def forward(self, features, mask):
        return {"logits": self.head(self.hidden(features * mask).relu())}


class SharedActivation(nn.Module):
    """Definition order differs from execution order, and one activation module is unused."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 400), nn.Linear(400, 400), nn.Linear(400, 2)
        self.sigmoid, self.relu = nn.Sigmoid(), nn.ReLU()

    def forward(self, x):
        return self.fc3(self.relu(self.fc2(self.relu(self.fc1(x)))))


class PositionalOffset(nn.Module):
    """Adds a parameter to an activation, which is not a residual connection."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 2)
        self.position = nn.Parameter(torch.zeros(32))

    def forward(self, x):
        return self.fc3(self.fc2((self.fc1(x) + self.position).relu()).relu())


class TaggedParameterMlp(nn.Module):
    """Stores an attribute on a parameter, as the `mup` package does."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 32), nn.Linear(32, 2)
        self.fc2.weight.width_multiplier = 2.0

    def forward(self, x):
        return self.fc2(self.fc1(x).relu() / self.fc2.weight.width_multiplier)


class LayerDrop(nn.Module):
    def __init__(self, drop_rate=0.5):
        super().__init__()
        self.stem, self.head, self.drop_rate = nn.Linear(8, 32), nn.Linear(32, 2), drop_rate
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        hidden = self.stem(x)
        for block in self.blocks:
            if not self.training or random.random() > self.drop_rate:
                hidden = hidden + block(hidden).relu()
        return self.head(hidden)


class ActNormMlp(nn.Module):
    """Sets `scale` from the first training batch, and records that in a plain attribute."""

    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 32), nn.Linear(32, 2)
        self.scale, self.is_initialized = nn.Parameter(torch.ones(32)), False

    def forward(self, x):
        hidden = self.fc1(x) / 10_000
        if self.training and not self.is_initialized:
            with torch.no_grad():
                self.scale.copy_(1 / hidden.std(0))
            self.is_initialized = True
        return self.fc2((hidden * self.scale).relu())


def build_gradient_hook_mlp():
    """Its hooks zero every gradient after five steps."""
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    for parameter in model.parameters():
        counter = itertools.count()
        parameter.register_hook(lambda gradient, counter=counter: gradient * (next(counter) < 5))
    return model


def build_softmax_mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2), nn.Softmax(1))
