"""Train a cell, or a grid of them with -m. See `python train.py --help`."""

from initlab.cli.main import run_training

if __name__ == "__main__":
    run_training()
