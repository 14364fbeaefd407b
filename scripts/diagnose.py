"""Check the initial weights of a model, without training it."""

from initlab.cli.diagnose import run_diagnosis

if __name__ == "__main__":
    run_diagnosis()
