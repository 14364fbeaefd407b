"""A user's training code: a LightningModule with its data, and a training function."""

import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()


def record_fit(seed):
    """If FIT_LOG is set, append the seed to that file, and wait while the file `pause` exists."""
    if path := os.environ.get("FIT_LOG"):
        with Path(path).open("a") as file:
            file.write(f"{seed}\n")
        while seed >= 2 and Path("pause").exists():
            time.sleep(0.05)


def build_mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))


def train_mlp(model, lr=0.03, seed=0):
    record_fit(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for rows in torch.randint(64, (8, 16)):
        optimizer.zero_grad()
        functional.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    losses = functional.cross_entropy(model.eval()(X), Y, reduction="none")
    return {"val_loss": losses[64:80].mean(), "test_loss": losses[80:].mean(), "history": [1, 2]}


class Classifier(pl.LightningModule):
    """Has no `forward`, two parameter groups and a scheduler."""

    def __init__(self, lr=0.03):
        super().__init__()
        self.mlp, self.lr = build_mlp(), lr

    def compute_loss(self, batch):
        return functional.cross_entropy(self.mlp(batch[0]), batch[1])

    def on_train_end(self):
        record_fit(torch.initial_seed())

    def training_step(self, batch, batch_index):
        loss = self.compute_loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(batch))

    def test_step(self, batch):
        self.log("test_loss", self.compute_loss(batch))
        self.log("margin", self.mlp(batch[0]).diff().abs().mean())

    def configure_optimizers(self):
        first_group = {"params": self.mlp[0].parameters()}
        second_group = {"params": self.mlp[3].parameters(), "lr": self.lr / 3}
        optimizer = torch.optim.Adam([first_group, second_group], self.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ManualClassifier(Classifier):
    def __init__(self, lr=0.03):
        super().__init__(lr)
        self.automatic_optimization = False

    def training_step(self, batch, batch_index):
        optimizers = self.optimizers()
        self.manual_backward(self.compute_loss(batch))
        optimizers[batch_index % 2].step()
        for optimizer in optimizers:
            optimizer.zero_grad()

    def configure_optimizers(self):
        first_optimizer = torch.optim.Adam(self.mlp[0].parameters(), self.lr)
        return first_optimizer, torch.optim.SGD(self.mlp[3].parameters(), 2 * self.lr)


def create_loaders(batch_size=16):
    parts = zip(X.split([64, 16, 16]), Y.split([64, 16, 16]), (True, False, False), strict=True)
    return tuple(DataLoader(TensorDataset(x, y), batch_size, shuffle) for x, y, shuffle in parts)


class ClassifierData(pl.LightningDataModule):
    def __init__(self, batch_size=16):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.loaders = create_loaders(self.batch_size)

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]

    def test_dataloader(self):
        return self.loaders[2]
