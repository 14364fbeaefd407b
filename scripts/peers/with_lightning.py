"""A Hydra job, a Trainer, a DataLoader and an offline W&B run for each network."""

import sys
import zlib
from collections import defaultdict

import hydra
import pytorch_lightning as pl
import torch
import wandb
from omegaconf import DictConfig
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from with_vmap import compute_loss
from workload import BATCH_SIZE, LR, Workload, print_result

workload = Workload.from_environment()
arrays = workload.load_arrays()
amse: dict[str, list[float]] = defaultdict(list)


class Network(pl.LightningModule):
    def __init__(self, config: DictConfig) -> None:
        super().__init__()
        weights = workload.sample_weights(
            [config.init], arrays, seed=zlib.crc32(str(config).encode())
        )
        initial_parameters = [
            torch.tensor(array[0]) for array in weights + workload.create_biases(weights)
        ]
        self.weights = torch.nn.ParameterList(initial_parameters)
        self.activation = config.activation

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return compute_loss(self.activation, workload.model == "paper", list(self.weights), *batch)

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("amse", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), lr=LR)


@hydra.main(version_base="1.3")
def run_job(config: DictConfig) -> None:
    rows = [torch.from_numpy(array).flatten(0, -2) for array in arrays]
    logger = pl.loggers.WandbLogger(offline=True)
    trainer = pl.Trainer(
        devices=1,
        max_epochs=1,
        logger=logger,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    network = Network(config)
    trainer.fit(network, DataLoader(TensorDataset(*rows[:2]), BATCH_SIZE))
    scores = trainer.test(network, DataLoader(TensorDataset(*rows[2:]), BATCH_SIZE), verbose=False)
    amse[f"{config.activation} {config.init}"].append(scores[0]["amse"])
    wandb.finish()


if __name__ == "__main__":
    grid = [f"+init={','.join(workload.inits)}", f"+activation={','.join(workload.activations)}"]
    sys.argv[1:] = ["-m", *grid, f"+network=range({workload.network_count})"]
    run_job()
    print_result(amse)
